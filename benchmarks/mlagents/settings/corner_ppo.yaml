behaviors:
  Task:
    trainer_type: ppo
    max_steps: 20000
    hyperparameters:
      batch_size: 64
      buffer_size: 1024
      learning_rate: 1.0e-3
      learning_rate_schedule: constant
    network_settings:
      hidden_units: 32
      num_layers: 1
