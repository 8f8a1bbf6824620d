defaults: mlagents
default_settings:
  trainer_type: sac
  max_steps: 20_000
  summary_freq: 1000
  hyperparameters:
    batch_size: 128
    buffer_size: 20_000
    learning_rate: 1e-3
  network_settings:
    hidden_units: 64
    activation: relu
