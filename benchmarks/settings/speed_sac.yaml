# Stable-Baselines3's default SAC settings, except that learning starts with the first full batch.
defaults: mlagents
env_settings:
  num_envs: 1
default_settings:
  trainer_type: sac
  max_steps: 5000
  hyperparameters:
    batch_size: 256
    buffer_size: 1e6
    buffer_init_steps: 256
    learning_rate: 3e-4
  network_settings:
    hidden_units: 256
    activation: relu
