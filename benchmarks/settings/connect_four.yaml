defaults: mlagents
env_settings:
  num_envs: 128
default_settings:
  trainer_type: ppo
  max_steps: 400_000
  time_horizon: 64
  checkpoint_interval: 100_000
  summary_freq: 20_000
  hyperparameters:
    batch_size: 256
    buffer_size: 2048
    num_epoch: 4
    learning_rate: 2e-3
    # Varied play. With 0.05, the players narrow to a few openings and get worse against others.
    beta: 0.3
    beta_schedule: constant
    lambd: 0.8
    clip_value_loss: false
    max_gradient_norm: 0.5
    ratio: total
    entropy: total
    normalize_rewards: false
  network_settings:
    hidden_units: 128
    activation: relu
    normalize: false
    vis_encode_type: fully_connected
  self_play:
    save_steps: 10_000
    team_change: 20_000
    swap_steps: 2000
    window: 30
    play_against_latest_model_ratio: 0.2
