defaults: mlagents
env_settings:
  num_envs: 8
default_settings:
  trainer_type: ppo
  max_steps: 300_000
  time_horizon: 256
  summary_freq: 10_000
  hyperparameters:
    batch_size: 256
    buffer_size: 2048
    num_epoch: 10
    learning_rate: 2e-3
    lambd: 0.7
    beta: 0.05
    clip_value_loss: false
    max_gradient_norm: 0.5
    ratio: total
    entropy: total
    normalize_rewards: true
  network_settings:
    hidden_units: 64
    activation: tanh
