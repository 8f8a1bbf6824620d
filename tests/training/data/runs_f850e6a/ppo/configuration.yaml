behaviors: {}
checkpoint_settings:
  results_dir: results
  run_id: null
default_settings:
  checkpoint_interval: 500000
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
    value_coefficient: 0.5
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
      strength: 1.0
  summary_freq: 48
  time_horizon: 64
  trainer_type: ppo
env_settings:
  num_envs: 2
  seed: 0
