defaults: mlagents
env_settings:
  num_envs: 16
default_settings:
  trainer_type: ppo
  max_steps: 1e6
  time_horizon: 1024
  summary_freq: 20_000
  hyperparameters:
    batch_size: 256
    buffer_size: 4096
    num_epoch: 8
    learning_rate: 1e-3
    lambd: 0.98
    beta: 0.01
    clip_value_loss: false
    max_gradient_norm: 0.5
    ratio: total
    entropy: total
    normalize_rewards: true
  network_settings:
    normalize: true
    hidden_units: 64
    activation: tanh
  reward_signals:
    extrinsic:
      gamma: 0.999
