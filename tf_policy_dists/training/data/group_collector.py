"""Collects each agent's experience together with its group's, for a critic that sees the group."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_policy_dists.training.data.collector import Collector, Episode, Row, _Agent, _columns
from tf_policy_dists.training.data.trajectory import GroupSteps, Members, Trajectory, take_rows
from tf_policy_dists.training.envs.environment import Agents, Steps


@dataclasses.dataclass(slots=True, eq=False)
class _View:
    """What a member saw, and then decided. The steps of all its mates refer to this one object."""

    inputs: Row
    decision: Row = ()


@dataclasses.dataclass(slots=True)
class _Step:
    """One row of `GroupSteps`. `views` includes the agent's `own`."""

    own: _View
    views: Sequence[_View]
    next_views: Sequence[_View] = ()
    reward: float = 0.0
    terminated: bool = False


@dataclasses.dataclass(slots=True, eq=False)
class _Member:
    """An agent's latest step, and its group's two sums of rewards when that step began."""

    episode: int
    began_at: int
    group: _Group
    step: _Step
    own_rewards: float
    group_rewards: float

    def end_step(self, next_views: Sequence[_View], terminated: bool = False) -> None:
        own_rewards = self.group.own_rewards - self.own_rewards
        self.step.reward = own_rewards + (self.group.group_rewards - self.group_rewards)
        self.step.next_views, self.step.terminated = next_views, terminated


@dataclasses.dataclass(slots=True, eq=False)
class _Group:
    """One episode of a group, which lasts for as long as the group has a member.

    Attributes:
        views: The latest view of each member, by agent id.
        own_rewards, group_rewards: The sums so far of all members' rewards, and of the group's.
        leavers: Former members whose last step goes on until a mate has answered it: until a mate
            completes a step that began no earlier. In a turn-based game, that is a whole round.
    """

    number: int
    views: dict[int, _View] = dataclasses.field(default_factory=dict)
    own_rewards: float = 0.0
    group_rewards: float = 0.0
    leavers: list[_Member] = dataclasses.field(default_factory=list)

    def read_total(self, step: Agents, row: int) -> None:
        """Takes the environment's sum of the members' rewards, which is complete, if it has one."""
        if step.group_totals is not None and self.number > 0:
            self.own_rewards = float(step.group_totals[row])


@dataclasses.dataclass(slots=True)
class _Reports:
    """The members of one group that completed a step, each with its id or its final view."""

    deciding: dict[_Member, int] = dataclasses.field(default_factory=dict)
    terminated: dict[_Member, _View] = dataclasses.field(default_factory=dict)
    truncated: dict[_Member, _View] = dataclasses.field(default_factory=dict)


class GroupCollector(Collector):
    """A `Collector` whose trajectories have a `group`.

    A member counts from its first decision until its episode ends. Members may decide at different
    steps: each is seen with its latest observation and action, and a step earns whatever the group
    earned from that decision until the agent's next.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._groups: dict[int, _Group] = {}
        self._members: dict[int, _Member] = {}
        self._steps_by_episode: dict[int, list[_Step]] = collections.defaultdict(list)
        self._places, self._time = 1, 0

    def receive(self, steps: Steps) -> list[Episode]:
        ended = [self._live.get(id_) for id_ in steps.ended.ids] if steps.ended else []
        episodes = super().receive(steps)
        self._time += 1
        reports: dict[_Group, _Reports] = {}
        if steps.ended:
            self._complete_steps(ended, steps.ended, reports)
            if steps.ended.group_totals is None:
                # A group without members is over, even if its number is used again at once.
                for group in reports:
                    if not group.views:
                        del self._groups[group.number]
        if steps.deciding and self._deciding:
            self._complete_steps(self._deciding, steps.deciding, reports)
            self._begin_steps(steps.deciding)
        left_early = set()
        for group, reported in reports.items():
            self._record_outcomes(group, reported)
            if group.views:
                left_early |= {x.episode for x in (*reported.terminated, *reported.truncated)}
        return [x._replace(left_early=x.number in left_early) for x in episodes]

    def act(self, *args: Any, **kwargs: Any) -> Any:
        actions = super().act(*args, **kwargs)
        for agent in self._deciding:
            self._members[agent.id].step.own.decision = agent.decision
        return actions

    def drain(self) -> Trajectory:
        numbers = [agent.episode_number for agent in self._agents_with_steps()]
        steps = [step for number in numbers for step in self._steps_by_episode[number]]
        self._steps_by_episode.clear()
        groups = [[x.own, *(view for view in x.views if view is not x.own)] for x in steps]
        next_groups = [step.next_views for step in steps]
        # Each new number of places is compiled, so it never shrinks, and grows by half or more.
        if (largest := max(map(len, [*groups, *next_groups]))) > self._places:
            self._places = max(largest, self._places * 3 // 2)
        group = GroupSteps(
            self._as_members(groups, with_actions=True),
            self._as_members(next_groups, with_actions=False),
            np.array([step.reward for step in steps]),
            np.array([step.terminated for step in steps]),
        )
        return super().drain()._replace(group=group)

    def abandon_episodes(self) -> None:
        super().abandon_episodes()
        self._groups.clear()
        self._members.clear()
        self._deciding = []

    def _complete_steps(
        self, agents: Sequence[_Agent | None], step: Agents, reports: dict[_Group, _Reports]
    ) -> None:
        """Adds the rewards of `agents` to their groups, and takes out those that have ended."""
        for row, agent in enumerate(agents):
            if agent is None or (member := self._members.pop(agent.id, None)) is None:
                continue
            group = member.group
            if group not in reports:
                reports[group] = _Reports()
                if step.group_rewards is not None:
                    # Each member reports the group's reward since its own decision.
                    group.group_rewards = member.group_rewards + float(step.group_rewards[row])
            group.own_rewards += float(step.rewards[row])
            group.read_total(step, row)
            del group.views[agent.id]
            if self.keeps_steps and agent.decision:
                self._steps_by_episode[member.episode].append(member.step)
            if self._live.get(agent.id) is agent:
                reports[group].deciding[member] = agent.id
            elif agent.terminated:
                reports[group].terminated[member] = _View(agent.inputs)
            else:
                reports[group].truncated[member] = _View(agent.inputs)

    def _begin_steps(self, step: Agents) -> None:
        """Puts the deciding agents into their groups, which needn't be those of their last step."""
        joined = []
        for row, agent in enumerate(self._deciding):
            number = 0 if step.groups is None else int(step.groups[row])
            if number <= 0:
                number = -agent.episode_number
            if (group := self._groups.get(number)) is None:
                group = self._groups[number] = _Group(number)
            group.views[agent.id] = _View(agent.inputs)
            group.read_total(step, row)
            joined.append(group)
        views = {group: tuple(group.views.values()) for group in set(joined)}
        for agent, group in zip(self._deciding, joined, strict=True):
            begun = _Step(group.views[agent.id], views[group])
            self._members[agent.id] = _Member(
                agent.episode_number,
                self._time,
                group,
                begun,
                group.own_rewards,
                group.group_rewards,
            )

    def _record_outcomes(self, group: _Group, reports: _Reports) -> None:
        """Gives each step that has just ended its reward, and the group that it led to."""
        for member, id_ in reports.deciding.items():
            member.end_step(self._members[id_].step.views)
        going_on = (*group.views.values(), *reports.truncated.values())
        leavers = [*group.leavers, *reports.terminated]
        # There are no next views only if the last members have moved to another group.
        if next_views := going_on or tuple(reports.terminated.values()):
            for member in (*reports.truncated, *leavers):
                member.end_step(next_views, terminated=not going_on)
        answered = max((member.began_at for member in reports.deciding), default=0)
        group.leavers = [member for member in leavers if member.began_at > answered]
        if not group.views and self._groups.get(group.number) is group:
            del self._groups[group.number]

    def _as_members(self, groups: Sequence[Sequence[_View]], with_actions: bool) -> Members:
        numbers: dict[_View, int] = {}
        table = np.full((len(groups), self._places), -1)
        for row, views in zip(table, groups, strict=True):
            row[: len(views)] = [numbers.setdefault(view, len(numbers)) for view in views]
        is_present = table >= 0
        # The padding repeats a member, so that the networks never see an impossible input.
        table = np.where(is_present, table, table[:, :1])
        inputs = dict(zip(self._formats, _columns(view.inputs for view in numbers), strict=True))
        actions = ()
        if with_actions:
            decisions: Any = self._actor.layout.unflatten(_columns(x.decision for x in numbers))
            actions = take_rows(decisions.actions, table)
        return Members(take_rows(inputs, table), is_present, actions)
