"""Finished episodes, and sums along episodes that span several trajectories."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Episode(NamedTuple):
    """A finished episode.

    Attributes:
        reward: The return: the sum of the environment's rewards, undiscounted.
        length: The number of steps.
        info: The `info` of the last step.
    """

    reward: float
    length: int
    info: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Episodes:
    """The n episodes that ended in one step. Iterating gives an `Episode` for each.

    Attributes:
        rewards: Floats [n]: the returns.
        lengths: Integers [n]: the numbers of steps.
        infos: The `info` of each last step, or None if the environment has none.
        numbers: Integers [n]: how many episodes of this behaviour had started before each.
        group_rewards: Floats [n]: the sum of the group's rewards, or NaN if none were given.
        left_early: Bools [n]: whether the rest of the group played on. Only POCA tracks that.
    """

    rewards: np.ndarray
    lengths: np.ndarray
    infos: Sequence[Mapping[str, Any]] | None
    numbers: np.ndarray
    group_rewards: np.ndarray
    left_early: np.ndarray

    def __len__(self) -> int:
        return len(self.rewards)

    def __iter__(self) -> Iterator[Episode]:
        infos = [{}] * len(self) if self.infos is None else self.infos
        return map(Episode, self.rewards.tolist(), self.lengths.tolist(), map(dict, infos))


NO_EPISODES = Episodes(
    np.empty(0), np.empty(0, int), None, np.empty(0, int), np.empty(0), np.empty(0, bool)
)


class EpisodeSums:
    """Each episode's running sum, S[t] = gamma * S[t - 1] + values[t], across trajectories."""

    def __init__(self, gamma: float = 1.0) -> None:
        self._gamma = gamma
        self._unfinished, self._sums = np.empty(0, np.int64), np.empty(0)

    def add(self, values: np.ndarray, episodes: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The sums [T] after each of T new steps.

        Args:
            values: Floats [T].
            episodes, ends: A `Trajectory`'s `agent_ids` and `ends_episode`.
        """
        # Each unfinished episode's sum so far goes in front of its new steps, like one more step.
        carried = len(self._sums)
        episodes = np.concatenate([self._unfinished, episodes])
        order = episodes.argsort(kind="stable")
        episodes, sums = episodes[order], np.concatenate([self._sums, values])[order]
        ends = np.concatenate([np.zeros(carried, bool), ends])[order]
        is_last = ends | np.append(episodes[1:] != episodes[:-1], True)

        # Each pass doubles how far back the sums reach.
        reaches, shift = ~is_last[:-1], 1
        while reaches.any():
            sums[shift:] += np.where(reaches, self._gamma**shift * sums[:-shift], 0.0)
            reaches, shift = reaches[shift:] & reaches[:-shift], 2 * shift

        goes_on = is_last & ~ends
        self._unfinished, self._sums = episodes[goes_on], sums[goes_on]
        in_given_order = np.empty_like(sums)
        in_given_order[order] = sums
        return in_given_order[carried:]
