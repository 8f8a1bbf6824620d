agents: {}
behaviors: {}
checkpoint_settings:
  inference: false
  initialize_from: null
  results_dir: results
  run_id: null
default_settings:
  behavioral_cloning: null
  checkpoint_interval: 500000
  evaluation: null
  even_checkpoints: false
  hyperparameters:
    batch_size: 16
    buffer_init_steps: 0
    buffer_size: 500
    init_entcoef: 1.0
    learning_rate: 0.0003
    learning_rate_schedule: constant
    reward_signal_steps_per_update: null
    save_replay_buffer: true
    steps_per_update: 16.0
    tau: 0.005
  init_path: null
  jit_compile: false
  keep_checkpoints: 5
  max_steps: 96
  network_settings:
    activation: swish
    deterministic: false
    goal_conditioning_type: hyper
    goal_observations: []
    head: {}
    hidden_units: 4
    memory: null
    normalize: true
    num_layers: 1
    seed_hold_steps: 1
    variable_length_observations: []
    vis_encode_type: simple
  reward_signals:
    extrinsic:
      gamma: 0.99
      strength: 0.5
  self_play: null
  summary_freq: 48
  time_horizon: 64
  trainer_type: sac
engine_settings:
  capture_frame_rate: 60
  height: 84
  no_graphics: false
  no_graphics_monitor: false
  quality_level: 5
  target_frame_rate: -1
  time_scale: 20.0
  width: 84
env_settings:
  base_port: 5005
  env_args: []
  num_areas: 1
  num_envs: 2
  seed: 0
  subprocesses: false
  timeout_wait: 60.0
environment_parameters: {}
