"""Experience as named arrays."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

# In place of a sighting's number: see `collector.py`.
NO_SIGHTING = -1


class Members(NamedTuple):
    """A group of agents at each of T steps, padded to M places with copies of its first member.

    Attributes:
        inputs: Arrays [T, M, ...]: what each member saw last, by the policy's input names.
        is_present: Bool [T, M]: False for the padding.
        actions: Arrays [T, M, ...]: the action that each member then took, or () if none is known.
    """

    inputs: dict[str, np.ndarray]
    is_present: np.ndarray
    actions: Any = ()


class GroupSteps(NamedTuple):
    """The part of T steps that concerns the agent's group. An agent in no group is a group of one.

    Attributes:
        members: The group once the agent had decided, with that agent first.
        next_members: The group that the step led to, without those whose episode terminated. If
            the group's did, these are its last members, with their final observations.
        rewards: What the group earned: every member's own reward, and once the group reward.
        terminated: True if the episodes of the agent and of all other members have terminated.
    """

    members: Members
    next_members: Members
    rewards: np.ndarray
    terminated: np.ndarray


class Trajectory(NamedTuple):
    """T steps of one behaviour. Every array has one row per step.

    From a collector, each agent's steps are consecutive and in order, and the agents follow one
    another. From a replay buffer, the steps are independent.

    Attributes:
        agent_ids: A number for the agent that took each step, which is new in each episode.
        inputs: What the policy saw, by input name: observations, action masks and recurrent state.
        actions: The heads' samples, nested like the action space.
        raw_actions: The same before squashing or clipping, which a distribution scores exactly.
        log_probs: [T, D], for each dimension or branch, under the policy that acted. None if the
            algorithm is off-policy.
        rewards: The environment's rewards, unscaled.
        next_inputs: What each step led to. After an episode's last step, its final observation.
        terminated: True if the episode ended and nothing follows, so the next value is 0.
        truncated: True if the return must be bootstrapped from `next_inputs`: at a time limit, at
            `time_horizon`, and at an agent's latest step.
        ends_episode: True at an episode's last step, unless a reset abandoned the episode.
        group: The agent's group at each step, if the algorithm `needs_groups`.
    """

    agent_ids: np.ndarray
    inputs: dict[str, np.ndarray]
    actions: Any
    raw_actions: Any
    log_probs: np.ndarray | None
    rewards: np.ndarray
    next_inputs: dict[str, np.ndarray]
    terminated: np.ndarray
    truncated: np.ndarray
    ends_episode: np.ndarray
    group: GroupSteps | None = None

    @property
    def size(self) -> int:
        """The number of steps, T."""
        return len(self.rewards)


def sequences(is_last: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Cuts runs of rows, such as episodes, into sequences that train recurrent state.

    As in ML-Agents, a sequence never spans two runs, and a short one still takes `length` places
    in a minibatch. Packing short episodes together would be cheaper, but the same settings would
    then make many times fewer gradient steps.

    Args:
        is_last: Bool [T]: marks the row that ends each run.
        length: L.

    Returns:
        The rows [S, L] of each sequence, and bools [S, L] that are False for the padding. That
        repeats the sequence's last row, so that the networks never see an impossible input.
    """
    starts = np.flatnonzero(places_in_runs(is_last) % length == 0)
    rows, last_rows = starts[:, None] + np.arange(length), np.append(starts[1:], len(is_last)) - 1
    return np.minimum(rows, last_rows[:, None]), rows <= last_rows[:, None]


def places_in_runs(is_last: np.ndarray) -> np.ndarray:
    """Each row's place, from 0, in its run of rows. `is_last` marks the row that ends each run."""
    rows, first_rows = np.arange(len(is_last)), np.zeros(len(is_last), np.intp)
    first_rows[1:] = rows[1:] * is_last[:-1]
    return rows - np.maximum.accumulate(first_rows)
