defaults: mlagents
env_settings:
  num_envs: 8
default_settings:
  trainer_type: ppo
  max_steps: 20_000
  time_horizon: 1000
  summary_freq: 2000
  hyperparameters:
    batch_size: 200
    buffer_size: 2000
    num_epoch: 10
    learning_rate: 1.0e-3
    learning_rate_schedule: constant
    beta: 0.0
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
      family: state_dependent
      log_sigma_initializer: zeros
    seed_hold_steps: 50
