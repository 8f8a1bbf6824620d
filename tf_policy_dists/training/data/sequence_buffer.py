"""The replay buffer of a recurrent policy, which gives back consecutive steps of an episode."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tf_policy_dists.training.data.replay_buffer import ReplayBuffer
from tf_policy_dists.training.data.trajectory import Trajectory, places_in_runs
from tf_policy_dists.training.envs.environment import take_rows

_NO_ROW = -1


class SequenceBuffer(ReplayBuffer):
    """Cuts each episode into segments of up to `length` steps, counted from the episode's start.

    Agents take turns to add steps, so each row is linked to the next row of its segment. The links
    follow from the steps alone, and a checkpoint needn't hold them.

    Args:
        capacity: How many steps to keep.
        length: The steps in a sampled sequence.
        state_names: The policy's inputs that are recurrent state.
    """

    def __init__(self, capacity: int, length: int, state_names: Iterable[str]) -> None:
        super().__init__(capacity)
        self._length, self._state_names = length, list(state_names)
        self._next_row = np.empty(capacity, np.int64)
        self._starts_segment = np.zeros(capacity, bool)
        self._place_in_segment = np.empty(capacity, np.int32)
        # The newest step of each unfinished episode, as its number among all steps ever added.
        self._unfinished = np.empty(0, np.int64)

    def add(self, trajectory: Trajectory) -> None:
        first = self._added
        super().add(trajectory)
        new = np.arange(first, self._added)
        # Where the oldest steps are overwritten, the rest of their segments stays in use.
        overwritten = new[new >= self._capacity] - self._capacity
        following = self._next_row[overwritten[overwritten < first] % self._capacity]
        self._starts_segment[following[following != _NO_ROW]] = True
        self._next_row[new % self._capacity] = _NO_ROW
        unfinished = self._unfinished[self._unfinished >= self._added - self._capacity]
        self._link(np.concatenate([unfinished, new]), first)

    def sample_sequences(
        self, count: int, random: np.random.Generator
    ) -> tuple[Trajectory, np.ndarray]:
        """`count` sequences, each filled with random segments end to end, so there is no padding.

        Returns:
            The `count * length` steps, one sequence after another, and for each step whether it
            continues the row before it.
        """
        size = count * self._length
        segments = np.flatnonzero(self._starts_segment[: len(self)])
        rows = segments[random.integers(len(segments), size=size)]
        continues = np.zeros(size, bool)
        by_time, continues_by_time = (x.reshape(count, -1).T for x in (rows, continues))
        for time in range(1, self._length):
            following = self._next_row[by_time[time - 1]]
            continues_by_time[time] = following != _NO_ROW
            np.copyto(by_time[time], following, where=continues_by_time[time])
        return take_rows(self._steps, rows), continues

    def clear(self) -> None:
        super().clear()
        self._unfinished = self._unfinished[:0]

    def _link(self, numbers: np.ndarray, first_new: int) -> None:
        """Links each of the stored steps `numbers` to the next of its episode among them."""
        steps = self._steps
        assert steps is not None
        numbers = numbers[steps.agent_ids[numbers % self._capacity].argsort(kind="stable")]
        rows, is_new = numbers % self._capacity, numbers >= first_new
        agents, goes_on = steps.agent_ids[rows], ~steps.ends_episode[rows]
        is_latest = np.append(agents[1:] != agents[:-1], True)
        is_followed = goes_on & ~is_latest
        # After a resume, an agent's id may come back in a new episode, with a new state.
        for name in self._state_names:
            is_same = steps.next_inputs[name][rows[:-1]] == steps.inputs[name][rows[1:]]
            is_followed[:-1] &= is_same.all(axis=tuple(range(1, is_same.ndim)))

        # Each run of linked steps starts with an earlier step, or else starts a segment.
        places = places_in_runs(~is_followed)
        first_places = np.where(is_new, 0, self._place_in_segment[rows])
        places = (places + first_places[np.arange(len(rows)) - places]) % self._length
        self._place_in_segment[rows] = places
        self._starts_segment[rows[is_new]] = places[is_new] == 0
        linked = np.flatnonzero(is_followed[:-1] & (places[1:] > 0))
        self._next_row[rows[linked]] = rows[linked + 1]
        self._unfinished = numbers[goes_on & is_latest]
