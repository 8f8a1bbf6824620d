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
    batch_size: 8
    beta: 0.0
    beta_schedule: null
    buffer_size: 16
    clip_value_loss: true
    entropy: per_dimension
    epsilon: 0.2
    epsilon_schedule: null
    lambd: 0.95
    learning_rate: 0.05
    learning_rate_schedule: linear
    max_gradient_norm: null
    normalize_rewards: false
    num_epoch: 1
    ratio: per_dimension
    shared_critic: false
    target_kl: null
    value_coefficient: 0.5
  init_path: null
  jit_compile: false
  keep_checkpoints: 5
  max_steps: 44
  network_settings:
    activation: swish
    deterministic: false
    goal_conditioning_type: hyper
    goal_observations: []
    head: {}
    hidden_units: 4
    memory: null
    normalize: false
    num_layers: 1
    points_at: null
    seed_hold_steps: 1
    variable_length_observations: []
    vis_encode_type: simple
  reward_signals:
    extrinsic:
      gamma: 0.5
      strength: 1.0
  self_play:
    initial_elo: 1200.0
    play_against_latest_model_ratio: 0.5
    save_steps: 16
    swap_steps: 6
    team_change: 64
    window: 2
  summary_freq: 50000
  time_horizon: 64
  trainer_type: poca
defaults: mlagents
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
  num_envs: 1
  seed: 0
  subprocesses: false
  timeout_wait: 60.0
environment_parameters: {}
