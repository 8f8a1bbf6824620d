# Stable-Baselines3's default PPO settings.
defaults: mlagents
env_settings:
  num_envs: 1
default_settings:
  trainer_type: ppo
  max_steps: 100_352
  time_horizon: 2048
  hyperparameters:
    batch_size: 64
    buffer_size: 2048
    num_epoch: 10
    learning_rate: 3e-4
    learning_rate_schedule: constant
    beta: 0
    clip_value_loss: false
    max_gradient_norm: 0.5
    ratio: total
    entropy: total
  network_settings:
    hidden_units: 64
    activation: tanh
