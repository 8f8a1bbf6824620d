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
    beta: 0.005
    beta_schedule: null
    buffer_size: 32
    clip_value_loss: true
    epsilon: 0.2
    epsilon_schedule: null
    lambd: 0.95
    learning_rate: 0.0003
    learning_rate_schedule: linear
    max_gradient_norm: null
    normalize_rewards: false
    num_epoch: 1
    ratio: total
    shared_critic: false
    target_kl: null
    value_coefficient: 0.5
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
      strength: 1.0
  self_play:
    initial_elo: 1200.0
    play_against_latest_model_ratio: 0.5
    save_steps: 32
    swap_steps: 16
    team_change: 48
    window: 2
  summary_freq: 48
  time_horizon: 64
  trainer_type: ppo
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
