"""The buffer of an off-policy algorithm."""

from __future__ import annotations

import numpy as np
import optree

from tf_policy_dists.specs.numbers import positive_int
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.envs.environment import take_rows


class ReplayBuffer:
    """Holds the latest `capacity` steps, and `len` counts them. Memory is only used as it fills.

    Checkpoints hold the one that an `Algorithm` has as its `replay_buffer`.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = positive_int(capacity, "capacity")
        self._steps: Trajectory | None = None
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def add(self, trajectory: Trajectory) -> None:
        """Stores the steps of `trajectory`, in place of the oldest if the buffer is full."""
        if self._steps is None:
            self._steps = optree.tree_map(self._storage_for, trajectory)  # type: ignore[arg-type,assignment]
        count = min(trajectory.size, self._capacity)
        rows = (self._added + np.arange(count)) % self._capacity

        def store(storage: np.ndarray, new: np.ndarray) -> None:
            storage[rows] = new[len(new) - count :]

        optree.tree_map(store, self._steps, trajectory)  # type: ignore[arg-type]
        self._added += count

    def sample(self, count: int, random: np.random.Generator) -> Trajectory:
        """`count` steps, drawn with replacement."""
        if not len(self):
            raise ValueError("The replay buffer is empty. Call `add` before `sample`.")
        return take_rows(self._steps, random.integers(len(self), size=count))

    def oldest_first(self) -> Trajectory:
        """A copy of every step. The buffer must not be empty."""
        return take_rows(self._steps, np.roll(np.arange(len(self)), -self._added))

    def clear(self) -> None:
        self._added = 0

    def _storage_for(self, array: np.ndarray) -> np.ndarray:
        return np.empty((self._capacity, *array.shape[1:]), array.dtype)
