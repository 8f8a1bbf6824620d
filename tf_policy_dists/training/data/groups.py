"""Follows the groups of a collector's agents, for a critic that sees the whole group.

A sighting is one observation of one agent, known by its number. See `collector.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tf_policy_dists.training.data.trajectory import NO_SIGHTING, GroupSteps, Members
from tf_policy_dists.training.envs.environment import Agents

# A step of one member that may still earn more.
_OPEN_STEP = np.dtype(
    [
        ("start", np.int64),  # The sighting at which the member decided.
        ("time", np.int64),  # When that was.
        ("group", np.int64),
        ("own_rewards", np.float64),  # The sum of all members' own rewards since then,
        ("group_rewards", np.float64),  # and of the group's.
        ("total_before", np.float64),  # The environment's `group_totals` then.
        ("has_left", bool),
    ]
)


class Report(NamedTuple):
    """The agents that decide at one step, or those that end.

    Attributes:
        agents: As the environment gave them.
        previous: Each agent's sighting before this one, or -1 at the start of its episode.
        sightings: The numbers of the new sightings.
        episodes: The number of each agent's episode.
    """

    agents: Agents
    previous: np.ndarray
    sightings: np.ndarray
    episodes: np.ndarray


class Groups:
    """Finds who was in each agent's group at each step, and what the group earned.

    A member counts from its first decision until its episode ends. Members may decide at different
    steps: each is seen with its latest observation and action, and a step earns whatever the group
    earned from that decision until the agent's next. The last step of a member that leaves early
    stays open until a mate completes a step that began no earlier. In a turn-based game, that is a
    whole round.

    A *roster* lists the sightings of a group's members in one row, padded with -1.
    """

    def __init__(self) -> None:
        self._open = np.empty(0, _OPEN_STEP)  # In the order of "start".
        self._time, self._slots = 0, 1
        # Batches of (starts, rosters), and of (starts, next rosters, rewards, terminated).
        self._members: list[tuple[np.ndarray, ...]] = []
        self._outcomes: list[tuple[np.ndarray, ...]] = []

    def receive(self, ended: Report | None, deciding: Report | None, keep: bool) -> np.ndarray:
        """Takes one step of the environment. Returns whether each ended agent's group plays on."""
        self._time += 1
        begun = self._begin_steps(deciding)
        rows = self._rows_of_groups([ended, deciding], begun["group"])
        steps = self._open.take(rows)
        # Numbers these groups from 0, so that a value for each fits in a short array.
        _, group_of = np.unique(steps["group"], return_inverse=True)
        left, stayed = (_add_rewards(steps, group_of, report) for report in (ended, deciding))
        steps["has_left"][left] = True
        stays_open = ~steps["has_left"]
        stays_open[stayed] = False

        members = np.concatenate([steps[stays_open], begun], dtype=_OPEN_STEP)
        if keep and deciding is not None:
            rosters = _rosters(begun["group"], members["group"], members["start"])
            self._members.append((begun["start"], rosters))
            self._close(steps[stayed], rosters[deciding.previous != NO_SIGHTING], terminated=False)

        plays_on = np.zeros(len(steps), bool)
        if steps["has_left"].any():
            # Without `group_totals`, a group that loses all its members is over, though newcomers
            # may use its number again at once.
            if ended is not None and ended.agents.group_totals is None:
                members = members[np.isin(members["group"], steps["group"][~steps["has_left"]])]
            plays_on = np.isin(steps["group"], members["group"])
            if keep:
                has_news = np.isin(group_of, group_of[np.concatenate([left, stayed])])
                leavers = steps[steps["has_left"] & has_news]
                self._close_leavers(leavers, members, steps["group"][left], ended)
            is_waiting = steps["has_left"] & plays_on & ~_is_answered(steps, group_of, stayed)
            is_waiting[left[_is_truncated(ended)]] = False
            stays_open |= is_waiting

        is_open = np.ones(len(self._open), bool)
        self._open[rows], is_open[rows] = steps, stays_open
        self._open = np.concatenate([self._open.compress(is_open), begun], dtype=_OPEN_STEP)
        return plays_on[left]

    def drain(
        self,
        starts: np.ndarray,
        inputs_at: Callable[[np.ndarray], dict[str, np.ndarray]],
        decisions_at: Callable[[np.ndarray], Any],
    ) -> GroupSteps:
        """The groups of the steps that began at the sightings `starts`.

        Args:
            inputs_at, decisions_at: Look up an array of sightings, as `StepLog` does.
        """
        self._open = self._open[~self._open["has_left"]]
        (rosters,), (pending,) = (_look_up(self._members, x) for x in (starts, self._open["start"]))
        next_rosters, rewards, terminated = _look_up(self._outcomes, starts)
        self._members, self._outcomes = [(self._open["start"].copy(), pending)], []

        own_first = np.argsort(rosters != starts[:, None], axis=1, kind="stable")
        rosters = np.take_along_axis(rosters, own_first, axis=1)
        # Each new number of slots is compiled, so it never shrinks, and grows by half or more.
        if (largest := max(rosters.shape[1], next_rosters.shape[1])) > self._slots:
            self._slots = max(largest, self._slots * 3 // 2)
        (seen, is_present), (next_seen, is_next) = map(self._padded, (rosters, next_rosters))
        return GroupSteps(
            Members(inputs_at(seen), is_present, decisions_at(seen)[0]),
            Members(inputs_at(next_seen), is_next),
            rewards,
            terminated,
        )

    def sightings_in_use(self) -> list[np.ndarray]:
        """After a drain, the arrays that hold sightings' numbers. The log may renumber them."""
        return [self._open["start"], *self._members[0]]

    def abandon_episodes(self) -> None:
        self._open = self._open[:0]

    def _rows_of_groups(self, reports: list[Report | None], joined: np.ndarray) -> np.ndarray:
        """The open steps of the groups that report or are `joined`. The rest needn't be touched."""
        groups = self._open["group"]
        reporting = [groups[_rows_of(self._open, report)] for report in reports]
        return np.flatnonzero(np.isin(groups, np.concatenate([joined, *reporting])))

    def _begin_steps(self, deciding: Report | None) -> np.ndarray:
        """The deciding agents' new steps, whose groups needn't be those of their last."""
        if deciding is None:
            return self._open[:0]
        agents, begun = deciding.agents, np.zeros(len(deciding.sightings), _OPEN_STEP)
        begun["start"], begun["time"] = deciding.sightings, self._time
        groups = np.asarray(0 if agents.groups is None else agents.groups)
        begun["group"] = np.where(groups > 0, groups, -deciding.episodes)  # Alone, a group of one.
        if agents.group_totals is not None:
            begun["total_before"] = agents.group_totals
        return begun

    def _close_leavers(
        self, leavers: np.ndarray, members: np.ndarray, groups: np.ndarray, ended: Report | None
    ) -> None:
        """Leads each leaver's step to those who go on, or else to its group's final sightings.

        Args:
            leavers, members: Open steps.
            groups: The group of each agent in `ended`.
        """
        finals = np.empty(0, np.int64) if ended is None else ended.sightings
        is_cut = _is_truncated(ended)
        going_on = np.concatenate([members["group"], groups[is_cut]])
        is_shown = is_cut | ~np.isin(groups, going_on)
        rosters = _rosters(
            leavers["group"],
            np.concatenate([members["group"], groups[is_shown]]),
            np.concatenate([members["start"], finals[is_shown]]),
        )
        # A roster is empty only if the last members have moved to another group.
        is_found = rosters[:, 0] != NO_SIGHTING
        leavers = leavers[is_found]
        self._close(leavers, rosters[is_found], ~np.isin(leavers["group"], going_on))

    def _close(self, steps: np.ndarray, next_rosters: np.ndarray, terminated: Any) -> None:
        rewards = steps["own_rewards"] + steps["group_rewards"]
        terminated = np.broadcast_to(terminated, len(steps))
        self._outcomes.append((steps["start"], next_rosters, rewards, terminated))

    def _padded(self, rosters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sighting in each of `_slots` slots, and whether a member is there."""
        table = _widened(rosters, self._slots)
        is_present = table != NO_SIGHTING
        # The padding repeats a member, so that the networks never see an impossible input.
        return np.where(is_present, table, table[:, :1]), is_present


def _rows_of(steps: np.ndarray, report: Report | None) -> np.ndarray:
    """Where, among the open `steps`, those are that `report` completes."""
    if report is None:
        return np.empty(0, np.intp)
    return steps["start"].searchsorted(report.previous[report.previous != NO_SIGHTING])


def _add_rewards(steps: np.ndarray, group_of: np.ndarray, report: Report | None) -> np.ndarray:
    """Credits the rewards in `report` to every open step of their groups. Returns `_rows_of`."""
    rows = _rows_of(steps, report)
    if report is None:
        return rows
    agents, acted, groups = report.agents, report.previous != NO_SIGHTING, group_of[rows]
    steps["own_rewards"] += np.bincount(groups, agents.rewards[acted], len(steps))[group_of]
    if agents.group_totals is not None:
        # The environment's sum is complete: it covers members that have yet to report.
        totals = np.full(len(steps), np.nan)
        totals[groups] = agents.group_totals[acted]
        is_told = ~np.isnan(totals[group_of]) & (steps["group"] > 0)
        steps["own_rewards"][is_told] = (totals[group_of] - steps["total_before"])[is_told]
    if agents.group_rewards is not None:
        # A member reports the group's reward since its own decision. Take each group's last report
        # (NumPy's last write wins), and credit what it adds to all the group's steps.
        reported, added, decided_at = agents.group_rewards[acted], *np.zeros((2, len(steps)))
        added[groups] = reported - steps["group_rewards"][rows]
        decided_at[groups] = steps["time"][rows]
        steps["group_rewards"] += added[group_of]
        # Some of that may date from before another member decided, so that member's report counts.
        is_apart = steps["time"][rows] != decided_at[groups]
        steps["group_rewards"][rows[is_apart]] = reported[is_apart]
    return rows


def _is_answered(steps: np.ndarray, group_of: np.ndarray, completed: np.ndarray) -> np.ndarray:
    """Whether one of the `completed` steps, in each step's group, began no earlier than it."""
    latest = np.zeros(len(steps), np.int64)
    np.maximum.at(latest, group_of[completed], steps["time"][completed])
    return steps["time"] <= latest[group_of]


def _is_truncated(ended: Report | None) -> np.ndarray:
    if ended is None or ended.agents.truncated is None:
        return np.zeros(0 if ended is None else len(ended.sightings), bool)
    return np.asarray(ended.agents.truncated, bool)


def _look_up(batches: list[tuple[np.ndarray, ...]], starts: np.ndarray) -> list[np.ndarray]:
    """The latest entry for each of `starts`, in batches of (starts, rosters, other columns)."""
    keys, rosters, *others = zip(*batches, strict=True)
    order = np.concatenate(keys).argsort(kind="stable")
    rows = order[np.concatenate(keys)[order].searchsorted(starts, "right") - 1]
    width = max(each.shape[1] for each in rosters)
    found = np.concatenate([_widened(each, width) for each in rosters])[rows]
    found = found[:, : (found != NO_SIGHTING).sum(axis=1).max(initial=1)]
    return [found, *(np.concatenate(column)[rows] for column in others)]


def _widened(rosters: np.ndarray, width: int) -> np.ndarray:
    wide = np.full((len(rosters), width), NO_SIGHTING)
    wide[:, : rosters.shape[1]] = rosters
    return wide


def _rosters(wanted: np.ndarray, groups: np.ndarray, sightings: np.ndarray) -> np.ndarray:
    """The roster of each `wanted` group, given the group and the sighting of every member."""
    order = groups.argsort(kind="stable")
    first, end = (groups[order].searchsorted(wanted, side) for side in ("left", "right"))
    places = first[:, None] + np.arange((end - first).max(initial=1))
    return np.append(sightings[order], NO_SIGHTING)[np.where(places < end[:, None], places, -1)]
