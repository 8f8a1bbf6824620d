"""Holds what a collector has seen and done, and makes a `Trajectory` of it.

A sighting is one observation of one agent, known by its number. See `collector.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_policy_dists.training.data.groups import Groups
from tf_policy_dists.training.data.trajectory import NO_SIGHTING, Trajectory, places_in_runs

_FEWEST_TO_COMPACT = 64


class StepLog:
    """A row for each sighting: the inputs, the step that led to it, and the decision.

    Args:
        input_names: The policy's inputs, in the order that `add_inputs` gets them.
        decision_layout: Nests a decision's arrays as (actions, raw actions, log-probs).
        groups: Gives trajectories their `group`.

    Attributes:
        count: The number of the next sighting. The collector advances it.
    """

    def __init__(self, input_names: list[str], decision_layout: Any, groups: Groups | None) -> None:
        self._groups = groups
        self._input_names, self._decision_layout = input_names, decision_layout
        self._inputs, self._steps, self._decisions = _Columns(), _Columns(), _Columns()
        self._endings: list[tuple[np.ndarray, Any]] = []
        # How many sightings there are, were at the last drain, and were kept by `compact`.
        self.count = self._drained = self._kept = 0

    def add_inputs(self, inputs: Sequence[np.ndarray]) -> None:
        """Stores what was seen at the latest batch of sightings."""
        self._inputs.write(self.count - len(inputs[0]), inputs)

    def add_steps(self, previous: np.ndarray, rewards: np.ndarray, episodes: np.ndarray) -> None:
        """Stores the steps that led to the latest sightings, each from a `previous` one."""
        self._steps.write(self.count - len(rewards), (previous, rewards, episodes))

    def add_endings(self, sightings: np.ndarray, terminated: Any) -> None:
        self._endings.append((sightings, terminated))

    def add_decisions(self, arrays: Sequence[np.ndarray]) -> None:
        """Stores what was decided at the latest batch of sightings."""
        self._decisions.write(self.count - len(arrays[0]), arrays)

    def drain(self, time_horizon: int) -> Trajectory:
        """Takes out every step, and truncates each episode after every `time_horizon` of them."""
        first, self._drained = self._drained, self.count
        is_ending, is_terminal = np.zeros((2, self.count - first), bool)
        for sightings, terminated in self._endings:
            is_ending[sightings - first], is_terminal[sightings - first] = True, terminated
        self._endings.clear()

        previous, _, episodes = self._steps.arrays
        ends = first + np.flatnonzero(previous[first : self.count] != NO_SIGHTING)
        ends = ends[episodes[ends].argsort(kind="stable")]
        starts, rewards, episodes = self._steps.take(ends)
        is_cut = np.ones(len(starts), bool)
        is_cut[:-1] = episodes[1:] != episodes[:-1]
        if len(starts) > time_horizon:
            is_cut |= places_in_runs(is_cut) % time_horizon == time_horizon - 1
        terminated, groups = is_terminal[ends - first], self._groups
        return Trajectory(
            episodes,
            self._inputs_at(starts),
            *self._decisions_at(starts),
            rewards=rewards,
            next_inputs=self._inputs_at(ends),
            terminated=terminated,
            truncated=is_cut & ~terminated,
            ends_episode=is_ending[ends - first],
            group=groups.drain(starts, self._inputs_at, self._decisions_at) if groups else None,
        )

    def compact(self, latest: np.ndarray) -> None:
        """After a drain, drops the sightings that no step needs, once they are most of the log.

        Args:
            latest: Each agent's latest sighting, or `NO_SIGHTING`. It gets the new numbers.
        """
        if self.count < 2 * self._kept + _FEWEST_TO_COMPACT:
            return
        in_use = [latest, *(self._groups.sightings_in_use() if self._groups else ())]
        needed = np.unique(np.concatenate([numbers[numbers != NO_SIGHTING] for numbers in in_use]))
        for columns in (self._inputs, self._decisions):
            columns.write(0, columns.take(needed))
        for numbers in in_use:
            numbers[...] = np.where(numbers == NO_SIGHTING, numbers, needed.searchsorted(numbers))
        self.count = self._drained = self._kept = len(needed)

    def _inputs_at(self, sightings: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self._input_names, self._inputs.take(sightings), strict=True))

    def _decisions_at(self, sightings: np.ndarray) -> tuple[Any, Any, Any]:
        return self._decision_layout.unflatten(self._decisions.take(sightings))


class _Columns:
    """Arrays with the same number of rows, which grow as they are written to."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self._capacity = 0

    def write(self, start: int, batch: Sequence[np.ndarray]) -> None:
        end = start + len(batch[0])
        if end > self._capacity:
            # The spare rows take no memory until they are written to.
            grown = [np.empty((2 * end, *x.shape[1:]), x.dtype) for x in batch]
            for new, old in zip(grown, self.arrays, strict=False):
                new[: min(start, len(old))] = old[:start]
            self.arrays, self._capacity = grown, 2 * end
        for column, array in zip(self.arrays, batch, strict=True):
            column[start:end] = array

    def take(self, rows: np.ndarray) -> list[np.ndarray]:
        # "clip", because the newest sightings have no decision yet. Their rows are written later.
        return [array.take(rows, axis=0, mode="clip") for array in self.arrays]
