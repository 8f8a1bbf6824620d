defaults: mlagents
env_settings:
  num_envs: 8
default_settings:
  trainer_type: ppo
  max_steps: 100_000
  time_horizon: 64
  summary_freq: 2500
  hyperparameters:
    batch_size: 256
    buffer_size: 256
    num_epoch: 20
    learning_rate: 1e-3
    lambd: 0.8
    beta: 0
    clip_value_loss: false
    max_gradient_norm: 0.5
    ratio: total
    entropy: total
  network_settings:
    hidden_units: 64
    activation: tanh
  reward_signals:
    extrinsic:
      gamma: 0.98
