"""Follows the groups of a collector's agents, for a critic that sees the whole group."""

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
        self._time, self._places = 0, 1
        # Batches of (starts, rosters), and of (starts, next rosters, rewards, terminated).
        self._members: list[tuple[np.ndarray, ...]] = []
        self._outcomes: list[tuple[np.ndarray, ...]] = []

    def receive(self, ended: Report | None, deciding: Report | None, keep: bool) -> np.ndarray:
        """Takes one step of the environment. Returns whether each ended agent's group plays on."""
        self._time += 1
        steps = self._open
        # Numbers the groups from 0, so that a value for each fits in a short array.
        numbers, group_of = np.unique(steps["group"], return_inverse=True)
        left, stayed = (self._add_rewards(x, group_of, len(numbers)) for x in (ended, deciding))
        steps["has_left"][left] = True

        # A group without members is over, even if its number is used again at once.
        is_over = np.bincount(group_of[~steps["has_left"]], minlength=len(numbers)) == 0
        is_over &= ended is not None and ended.agents.group_totals is None
        is_member = ~steps["has_left"]
        is_member[stayed] = False
        begun = self._begin_steps(deciding)
        members = np.concatenate([steps[is_member], begun], dtype=_OPEN_STEP)
        if keep and deciding is not None:
            rosters = _rosters(begun["group"], members["group"], members["start"])
            self._members.append((begun["start"], rosters))
            self._close(steps[stayed], rosters[deciding.previous != NO_SIGHTING], terminated=False)

        is_waiting = steps["has_left"].copy()
        has_members = np.zeros(len(numbers), bool)
        if is_waiting.any():
            has_members = np.isin(numbers, members["group"]) & ~is_over
            members = members[np.isin(members["group"], numbers[has_members])]
            is_due = is_waiting & np.isin(group_of, group_of[np.concatenate([left, stayed])])
            is_cut = np.zeros(len(left), bool)
            if ended is not None and ended.agents.truncated is not None:
                is_cut[:] = ended.agents.truncated
            if keep:
                finals = np.empty(0, np.int64) if ended is None else ended.sightings
                self._close_leavers(steps[is_due], members, steps["group"][left], finals, is_cut)
            answered = np.zeros(len(numbers), np.int64)
            np.maximum.at(answered, group_of[stayed], steps["time"][stayed])
            is_waiting &= has_members[group_of] & (steps["time"] > answered[group_of])
            is_waiting[left[is_cut]] = False
        self._open = np.concatenate([steps[is_member | is_waiting], begun], dtype=_OPEN_STEP)
        return has_members[group_of[left]]

    def drain(
        self,
        starts: np.ndarray,
        inputs_at: Callable[[np.ndarray], dict[str, np.ndarray]],
        decisions_at: Callable[[np.ndarray], Any],
        is_needed: np.ndarray,
    ) -> GroupSteps:
        """The groups of the steps that began at the sightings `starts`.

        Args:
            inputs_at, decisions_at: Look up an array of sightings, as `StepLog` does.
            is_needed: Bools by sighting. The mates of the steps that go on are marked in it.
        """
        width = max(batch[1].shape[1] for batch in (*self._members, *self._outcomes))
        rosters, next_rosters = np.full((2, len(is_needed), width), NO_SIGHTING)
        rewards, terminated = np.zeros(len(is_needed)), np.zeros(len(is_needed), bool)
        for begun, roster in self._members:
            rosters[begun, : roster.shape[1]] = roster
        for closed, roster, earned, is_over in self._outcomes:  # A leaver's latest outcome counts.
            next_rosters[closed] = NO_SIGHTING
            next_rosters[closed, : roster.shape[1]] = roster
            rewards[closed], terminated[closed] = earned, is_over

        self._open = self._open[~self._open["has_left"]]
        pending = rosters[self._open["start"]]
        pending = pending[:, : (pending != NO_SIGHTING).sum(axis=1).max(initial=1)]
        is_needed[pending[pending != NO_SIGHTING]] = True
        self._members, self._outcomes = [(self._open["start"].copy(), pending)], []

        rosters, next_rosters = rosters[starts], next_rosters[starts]
        own_first = np.argsort(rosters != starts[:, None], axis=1, kind="stable")
        rosters = np.take_along_axis(rosters, own_first, axis=1)
        # Each new number of places is compiled, so it never shrinks, and grows by half or more.
        largest = max((x != NO_SIGHTING).sum(axis=1).max() for x in (rosters, next_rosters))
        if largest > self._places:
            self._places = int(max(largest, self._places * 3 // 2))
        (seen, is_present), (next_seen, is_next) = map(self._padded, (rosters, next_rosters))
        return GroupSteps(
            Members(inputs_at(seen), is_present, decisions_at(seen)[0]),
            Members(inputs_at(next_seen), is_next),
            rewards[starts],
            terminated[starts],
        )

    def renumber(self, renumbered: np.ndarray) -> None:
        """After a drain, takes the new number of each sighting."""
        self._open["start"] = renumbered[self._open["start"]]
        ((_, rosters),) = self._members
        rosters = np.where(rosters == NO_SIGHTING, NO_SIGHTING, renumbered[rosters])
        self._members = [(self._open["start"].copy(), rosters)]

    def abandon_episodes(self) -> None:
        self._open = self._open[:0]

    def _add_rewards(self, report: Report | None, group_of: np.ndarray, count: int) -> np.ndarray:
        """Credits what `report` tells to each open step of its groups. Returns its own steps."""
        if report is None:
            return np.empty(0, np.intp)
        steps, agents, acted = self._open, report.agents, report.previous != NO_SIGHTING
        rows = steps["start"].searchsorted(report.previous[acted])
        groups = group_of[rows]
        steps["own_rewards"] += np.bincount(groups, agents.rewards[acted], count)[group_of]
        if agents.group_totals is not None:
            # The environment's sum is complete: it covers members that have yet to report.
            totals = np.full(count, np.nan)
            totals[groups] = agents.group_totals[acted]
            is_told = ~np.isnan(totals[group_of]) & (steps["group"] > 0)
            steps["own_rewards"][is_told] = (totals[group_of] - steps["total_before"])[is_told]
        if agents.group_rewards is not None:
            # Each member reports the group's reward since its own decision. A group's last
            # reporter knows the most, so what is new in its report goes to every member.
            reported, news, told_at = agents.group_rewards[acted], *np.zeros((2, count))
            news[groups] = reported - steps["group_rewards"][rows]
            told_at[groups] = steps["time"][rows]
            steps["group_rewards"] += news[group_of]
            # That news may date from before a member joined, so its own report is the better one.
            decided_apart = steps["time"][rows] != told_at[groups]
            steps["group_rewards"][rows[decided_apart]] = reported[decided_apart]
        return rows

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
        self,
        leavers: np.ndarray,
        members: np.ndarray,
        groups: np.ndarray,
        finals: np.ndarray,
        is_cut: np.ndarray,
    ) -> None:
        """Leads each leaver's step to those who go on, or else to its group's final sightings.

        Args:
            leavers, members: Open steps.
            groups, finals, is_cut: The group, last sighting and truncation of the agents that end.
        """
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
        self._outcomes.append((steps["start"], next_rosters, rewards, terminated))

    def _padded(self, rosters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sighting in each of `_places` places, and whether a member is there."""
        table = np.full((len(rosters), self._places), NO_SIGHTING)
        table[:, : rosters.shape[1]] = rosters[:, : self._places]
        is_present = table != NO_SIGHTING
        # The padding repeats a member, so that the networks never see an impossible input.
        return np.where(is_present, table, table[:, :1]), is_present


def _rosters(wanted: np.ndarray, groups: np.ndarray, sightings: np.ndarray) -> np.ndarray:
    """The roster of each `wanted` group, given the group and the sighting of every member."""
    order = groups.argsort(kind="stable")
    first, end = (groups[order].searchsorted(wanted, side) for side in ("left", "right"))
    places = first[:, None] + np.arange((end - first).max(initial=1))
    return np.append(sightings[order], NO_SIGHTING)[np.where(places < end[:, None], places, -1)]
