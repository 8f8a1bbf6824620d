"""Advantages and value targets."""

import numpy as np


def generalized_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    continues: np.ndarray,
    gamma: float,
    lambd: float,
) -> np.ndarray:
    """GAE (Schulman et al. 2016). All arrays are [T].

        delta[t] = rewards[t] + gamma * (0 if terminated[t] else next_values[t]) - values[t]
        A[t] = delta[t] + gamma * lambd * (A[t + 1] if continues[t] else 0)

    `continues[t]` says that t + 1 is the same agent's next decision, within the time horizon.
    """
    deltas = rewards + gamma * np.where(terminated, 0.0, next_values) - values
    decays = gamma * lambd * continues
    advantages, advantage = [], 0.0
    for delta, decay in zip(deltas[::-1].tolist(), decays[::-1].tolist(), strict=True):
        advantage = delta + decay * advantage
        advantages.append(advantage)
    return np.array(advantages[::-1])
