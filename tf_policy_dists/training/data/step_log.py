"""Holds what a collector has seen and done, and makes a `Trajectory` of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_policy_dists.training.data.groups import Groups, Report
from tf_policy_dists.training.data.trajectory import NO_SIGHTING, Trajectory, places_in_runs


class StepLog:
    """A row for each of a `Collector`'s sightings: the inputs, the step to it, and the decision.

    Args:
        input_names: The policy's inputs, in the order that `add` gets them.
        decision_layout: Nests a decision's arrays as (actions, raw actions, log-probs).
    """

    def __init__(self, input_names: list[str], decision_layout: Any) -> None:
        self._input_names, self._decision_layout = input_names, decision_layout
        self._inputs, self._steps, self._decisions = _Columns(), _Columns(), _Columns()
        self._endings: list[tuple[np.ndarray, Any]] = []
        self._count = 0

    def number(self, size: int) -> np.ndarray:
        """The numbers of a new batch of sightings."""
        self._count += size
        return np.arange(self._count - size, self._count)

    def add(self, report: Report, inputs: Sequence[np.ndarray], rewards: np.ndarray) -> None:
        """Stores the latest batch of sightings."""
        start = self._count - len(rewards)
        self._inputs.write(start, inputs)
        self._steps.write(start, (report.previous, rewards, report.episodes))

    def add_endings(self, sightings: np.ndarray, terminated: Any) -> None:
        self._endings.append((sightings, terminated))

    def add_decisions(self, arrays: Sequence[np.ndarray]) -> None:
        """Stores what was decided at the latest batch of sightings."""
        self._decisions.write(self._count - len(arrays[0]), arrays)

    def drain(
        self, time_horizon: int, pending: np.ndarray, groups: Groups | None
    ) -> tuple[Trajectory, np.ndarray]:
        """Takes out every step. There must be at least one.

        Args:
            time_horizon: After how many steps of an episode the trajectory is truncated.
            pending: The sightings at which steps have begun that are yet to be completed.
            groups: Gives the trajectory its `group`.

        Returns:
            The trajectory, and for each sighting that is still needed its new number.
        """
        is_ending, is_terminal, is_needed = np.zeros((3, self._count), bool)
        for sightings, terminated in self._endings:
            is_ending[sightings], is_terminal[sightings] = True, terminated
        self._endings.clear()

        previous, _, episodes = self._steps.arrays
        ends = np.flatnonzero(previous[: self._count] != NO_SIGHTING)
        ends = ends[episodes[ends].argsort(kind="stable")]
        starts, rewards, episodes = self._steps.take(ends)
        is_cut = np.ones(len(starts), bool)
        is_cut[:-1] = episodes[1:] != episodes[:-1]
        if len(starts) > time_horizon:
            is_cut |= places_in_runs(is_cut) % time_horizon == time_horizon - 1
        terminated = is_terminal[ends]
        trajectory = Trajectory(
            episodes,
            self._inputs_at(starts),
            *self._decisions_at(starts),
            rewards=rewards,
            next_inputs=self._inputs_at(ends),
            terminated=terminated,
            truncated=is_cut & ~terminated,
            ends_episode=is_ending[ends],
        )

        is_needed[pending] = True
        if groups is not None:
            group = groups.drain(starts, self._inputs_at, self._decisions_at, is_needed)
            trajectory = trajectory._replace(group=group)
        needed, renumbered = np.flatnonzero(is_needed), is_needed.cumsum() - 1
        for columns in (self._inputs, self._decisions):
            columns.write(0, columns.take(needed))
        previous[: len(needed)], self._count = NO_SIGHTING, len(needed)
        if groups is not None:
            groups.renumber(renumbered)
        return trajectory, renumbered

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
        # The latest sightings may have no decision yet, and then any row stands in.
        return [array.take(rows, axis=0, mode="clip") for array in self.arrays]
