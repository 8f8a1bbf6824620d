"""The adapter for PettingZoo's games, turn-based or parallel."""
