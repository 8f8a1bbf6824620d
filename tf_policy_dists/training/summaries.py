"""TensorBoard events and console lines, under ML-Agents' tags."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf

RETURN = "Environment/Cumulative Reward"


class Summaries:
    """Gathers values, and writes the mean of each since the last time."""

    def __init__(self, folder: Path, reward_strength: float) -> None:
        self._writer = tf.summary.create_file_writer(str(folder))
        self._reward_strength = reward_strength
        self._values: dict[str, list[float]] = collections.defaultdict(list)

    def add(self, values: Mapping[str, float]) -> None:
        for tag, value in values.items():
            self._values[tag].append(value)

    def add_episode(self, total_reward: float, length: int) -> None:
        self.add(
            {
                RETURN: total_reward,
                "Policy/Extrinsic Reward": total_reward * self._reward_strength,
                # ML-Agents leaves out the last step.
                "Environment/Episode Length": length - 1,
            }
        )

    def write(self, step: int) -> str:
        """Writes the events, and returns a line about the episodes that they cover."""
        returns = self._values.get(RETURN)
        with self._writer.as_default(step):
            for tag, values in self._values.items():
                tf.summary.scalar(tag, statistics.fmean(values))
            if returns:
                tf.summary.histogram(f"{RETURN}_hist", returns)
        self._writer.flush()
        self._values.clear()
        if not returns:
            return "no episode ended"
        return f"mean return {statistics.fmean(returns):.2f} over {len(returns)} episodes"

    def close(self) -> None:
        self._writer.close()
