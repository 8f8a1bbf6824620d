"""A ring of the most recent transitions."""

from __future__ import annotations

import numpy as np


class ReplayBuffer:
    """Holds up to `capacity` records of `width` bytes. Memory is only touched as it fills."""

    def __init__(self, capacity: int, width: int) -> None:
        self._records = np.empty((capacity, width), np.uint8)
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, len(self._records))

    def add(self, records: np.ndarray) -> None:
        """Stores `records` [n, width] in place of the oldest."""
        records = records[-len(self._records) :]
        self._records[(self._added + np.arange(len(records))) % len(self._records)] = records
        self._added += len(records)

    def sample(self, count: int, random: np.random.Generator) -> np.ndarray:
        """`count` records, drawn with replacement."""
        return self._records.take(random.integers(len(self), size=count), axis=0)

    def oldest_first(self) -> np.ndarray:
        """A copy of every record."""
        return np.roll(self._records[: len(self)], -self._added, axis=0)
