"""PPO and SAC, from an environment to an exported policy."""
