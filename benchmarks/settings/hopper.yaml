env_settings:
  num_envs: 8
default_settings:
  trainer_type: ppo
  max_steps: 1e6
  time_horizon: 1024
  summary_freq: 20_000
  hyperparameters:
    batch_size: 256
    buffer_size: 4096
    num_epoch: 10
    learning_rate: 6e-4
    lambd: 0.95
    beta: 0
    clip_value_loss: false
    max_gradient_norm: 0.5
    normalize_rewards: true
  network_settings:
    normalize: true
    hidden_units: 64
    activation: tanh
    head:
      log_sigma_initializer: {class_name: Constant, config: {value: -0.5}}
  reward_signals:
    extrinsic:
      gamma: 0.995
