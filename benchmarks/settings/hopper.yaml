defaults: mlagents
env_settings:
  num_envs: 4
default_settings:
  trainer_type: ppo
  max_steps: 1e6
  time_horizon: 1024
  summary_freq: 20_000
  hyperparameters:
    batch_size: 64
    buffer_size: 2048
    num_epoch: 10
    learning_rate: 3e-4
    lambd: 0.95
    beta: 0
    clip_value_loss: false
    max_gradient_norm: 0.5
    ratio: total
    entropy: total
    normalize_rewards: true
  network_settings:
    normalize: true
    hidden_units: 64
    activation: tanh
    head:
      family: clipped_gaussian
  reward_signals:
    extrinsic:
      gamma: 0.99
