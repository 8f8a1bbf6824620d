default_settings:
  trainer_type: ppo
  max_steps: 5e5
  network_settings:
    normalize: true

behaviors:
  Crawler: &crawler
    hyperparameters:
      batch_size: 2048
      buffer_size: 20480
      learning_rate: 3e-4
      beta: 0.005
      learning_rate_schedule: constant
    network_settings:
      hidden_units: 512
      num_layers: 3
      vis_encode_type: simple
    reward_signals:
      extrinsic:
        gamma: 0.995
        strength: 1.0
    time_horizon: 1000.0
    threaded: true
  Walker:
    <<: *crawler
    max_steps: 3.0e7
  Ball:
    trainer_type: sac
    hyperparameters:
      steps_per_update: 10.0
      init_entcoef: 0.5
      save_replay_buffer: false

env_settings:
  num_envs: 2
  seed: 7
