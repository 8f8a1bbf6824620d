"""Holds what a collector has seen and done, and makes a `Trajectory` of it."""

from __future__ import annotations

from typing import Any

import numpy as np

from tf_policy_dists.training.data.groups import Groups
from tf_policy_dists.training.data.trajectory import Trajectory, places_in_runs

Batches = list[tuple[np.ndarray, ...]]


class StepLog:
    """Lists of batches, which are only joined for an update. Sightings are a `Collector`'s.

    Args:
        input_names: The policy's inputs, in the order that `see` gets them.
        decision_layout: Nests a decision's arrays as (actions, raw actions, log-probs).

    Attributes:
        decisions: Batches of (sightings, *the arrays of the decision made at each).
        steps: Batches of (first sightings, next sightings, rewards, episode numbers).
        endings: Batches of (the sightings that ended an episode, whether each terminated).
    """

    def __init__(self, input_names: list[str], decision_layout: Any) -> None:
        self._input_names, self._decision_layout = input_names, decision_layout
        self._inputs: Batches = []
        self._count = 0
        self.decisions: Batches = []
        self.steps: Batches = []
        self.endings: Batches = []

    def see(self, inputs: list[np.ndarray], keep: bool) -> np.ndarray:
        """Numbers a batch of sightings, and stores its `inputs` if `keep` is set."""
        if keep:
            self._inputs.append(tuple(inputs))
        first, self._count = self._count, self._count + len(inputs[0])
        return np.arange(first, self._count)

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
        inputs = dict(zip(self._input_names, _joined(self._inputs), strict=True))
        decided, *decisions = _joined(self.decisions)
        decision_at = np.empty(self._count, np.intp)
        decision_at[decided] = np.arange(len(decided))
        is_ending, is_terminal = np.zeros((2, self._count), bool)
        for sightings, terminated in self.endings:
            is_ending[sightings], is_terminal[sightings] = True, terminated
        self.endings.clear()

        def inputs_at(sightings: np.ndarray) -> dict[str, np.ndarray]:
            return {name: array.take(sightings, axis=0) for name, array in inputs.items()}

        def decisions_at(sightings: np.ndarray) -> tuple[Any, Any, Any]:
            rows = decision_at[sightings]
            return self._decision_layout.unflatten([x.take(rows, axis=0) for x in decisions])

        steps = _joined(self.steps)
        by_episode = steps[-1].argsort(kind="stable")
        starts, ends, rewards, episodes = (column[by_episode] for column in steps)
        is_cut = np.ones(len(starts), bool)
        is_cut[:-1] = episodes[1:] != episodes[:-1]
        is_cut |= places_in_runs(is_cut) % time_horizon == time_horizon - 1
        terminated = is_terminal[ends]
        trajectory = Trajectory(
            episodes,
            inputs_at(starts),
            *decisions_at(starts),
            rewards=rewards,
            next_inputs=inputs_at(ends),
            terminated=terminated,
            truncated=is_cut & ~terminated,
            ends_episode=is_ending[ends],
        )

        is_needed = np.zeros(self._count, bool)
        is_needed[pending] = True
        if groups is not None:
            group = groups.drain(starts, inputs_at, lambda x: decisions_at(x)[0], is_needed)
            trajectory = trajectory._replace(group=group)
        needed, renumbered = np.flatnonzero(is_needed), is_needed.cumsum() - 1
        self._inputs.append(tuple(inputs_at(needed).values()))
        if len(rows := np.flatnonzero(is_needed[decided])):
            self.decisions.append((renumbered[decided[rows]], *(x[rows] for x in decisions)))
        if groups is not None:
            groups.renumber(renumbered)
        self._count = len(needed)
        return trajectory, renumbered


def _joined(batches: Batches) -> list[np.ndarray]:
    """The columns of `batches`, which is emptied so that the steps aren't in memory twice."""
    columns = [np.concatenate(column) for column in zip(*batches, strict=True)]
    batches.clear()
    return columns
