agents: {}
behaviors: {}
checkpoint_settings:
  inference: false
  initialize_from: null
  results_dir: results
  run_id: null
default_settings:
  behavioral_cloning: null
  checkpoint_interval: 20000
  evaluation: null
  even_checkpoints: false
  hyperparameters:
    batch_size: 16
    beta: 0.001
    beta_schedule: null
    buffer_size: 16
    clip_value_loss: false
    entropy: total
    epsilon: 0.2
    epsilon_schedule: null
    lambd: 0.95
    learning_rate: 0.05
    learning_rate_schedule: constant
    max_gradient_norm: 0.5
    normalize_rewards: true
    num_epoch: 1
    ratio: total
    shared_critic: false
    target_kl: null
    value_coefficient: 0.5
  init_path: null
  jit_compile: false
  keep_checkpoints: 5
  max_steps: 40
  network_settings:
    activation: tanh
    deterministic: false
    goal_conditioning_type: hyper
    goal_observations: []
    head: {}
    hidden_units: 2
    memory: null
    normalize: true
    num_layers: 1
    points_at: null
    seed_hold_steps: 1
    variable_length_observations: []
    vis_encode_type: simple
  reward_signals:
    gail:
      demo_path: expert-v0
      gamma: 0.99
      learning_rate: 0.0003
      network_settings:
        activation: swish
        deterministic: false
        goal_conditioning_type: hyper
        goal_observations: []
        head: {}
        hidden_units: 2
        memory: null
        normalize: false
        num_layers: 1
        points_at: null
        seed_hold_steps: 1
        variable_length_observations: []
        vis_encode_type: simple
      strength: 1.0
      use_actions: false
      use_vail: false
  self_play: null
  summary_freq: 5000
  time_horizon: 1024
  trainer_type: ppo
defaults: gymnasium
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
