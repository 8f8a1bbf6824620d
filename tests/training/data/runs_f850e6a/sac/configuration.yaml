behaviors: {}
checkpoint_settings:
  results_dir: results
  run_id: null
default_settings:
  checkpoint_interval: 500000
  even_checkpoints: false
  hyperparameters:
    batch_size: 16
    buffer_init_steps: 0
    buffer_size: 500
    init_entcoef: 1.0
    learning_rate: 0.0003
    learning_rate_schedule: constant
    save_replay_buffer: true
    steps_per_update: 16.0
    tau: 0.005
  jit_compile: false
  keep_checkpoints: 5
  max_steps: 96
  network_settings:
    activation: swish
    goal_conditioning_type: hyper
    head: {}
    hidden_units: 4
    memory: null
    normalize: true
    num_layers: 1
    seed_hold_steps: 1
    vis_encode_type: simple
  reward_signals:
    extrinsic:
      gamma: 0.99
      strength: 0.5
  summary_freq: 48
  time_horizon: 64
  trainer_type: sac
env_settings:
  num_envs: 2
  seed: 0
