"""Follows the agents that win or lose together, in an environment that doesn't report its games.

Unity is one: it tells an agent's team and group, but not which other agents it plays with.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping

from tf_policy_dists.training.envs.environment import Agents, Steps


@dataclasses.dataclass(eq=False)
class Side:
    """One episode of a group, or of an agent without a group. It ends with its last member's.

    Attributes:
        started_at: The `Sides.time` of its first decision.
        playing: How many members are still in their episodes.
        group_return: The sum of the group's rewards so far.
        last_rewards: The own last reward of each member that has ended.
        last_group_reward: The group reward that came with the latest of those.
        cut_short_at: The latest time at which a member's episode was truncated.
    """

    key: Hashable
    team: int
    started_at: int
    playing: int = 0
    group_return: float = 0.0
    last_rewards: list[float] = dataclasses.field(default_factory=list)
    last_group_reward: float = 0.0
    cut_short_at: int | None = None

    @property
    def final_reward(self) -> float:
        """What the side's result is read from, once it has ended."""
        return sum(self.last_rewards) / len(self.last_rewards) + self.last_group_reward


@dataclasses.dataclass(eq=False)
class Member:
    """One episode of an agent.

    Attributes:
        group_return_before: The side's `group_return` when the agent joined.
        own_return, group_return: The sums of the rewards that the agent has reported.
    """

    behavior: str
    id: int
    side: Side
    group_return_before: float
    own_return: float = 0.0
    group_return: float = 0.0
    has_ended: bool = False

    @property
    def earned(self) -> float:
        """Its own return and its group's, which goes on after the agent has left."""
        return self.own_return + self.side.group_return - self.group_return_before


class Sides:
    """Sorts agents into sides. A group may have members of several behaviours.

    Args:
        team_of: Gives a behaviour's team.

    Attributes:
        time: How many steps have been received.
        playing: The sides that haven't ended, oldest first.
    """

    def __init__(self, team_of: Callable[[str], int]) -> None:
        self._team_of, self.time = team_of, 0
        self.playing: dict[Hashable, Side] = {}
        self._members: dict[tuple[str, int], Member] = {}

    def receive(self, all_steps: Mapping[str, Steps]) -> tuple[list[Member], list[Side]]:
        """Returns the episodes that start at this step, and the sides that end."""
        self.time += 1
        ended_sides = []
        for name, (_, ended) in all_steps.items():
            for row, id_ in enumerate(ended.ids if ended else ()):
                if ended and (member := self._members.pop((name, id_), None)):
                    self._end(member, ended, row)
                    if not member.side.playing:
                        ended_sides.append(self.playing.pop(member.side.key))
        newcomers = []
        for name, (deciding, _) in all_steps.items():
            for row, id_ in enumerate(deciding.ids if deciding else ()):
                assert deciding is not None
                if member := self._members.get((name, id_)):
                    _add_rewards(member, deciding, row)
                else:
                    group = 0 if deciding.groups is None else int(deciding.groups[row])
                    newcomers.append((name, id_, group))
        return [self._start(*each) for each in newcomers], ended_sides

    def _start(self, behavior: str, id_: int, group: int) -> Member:
        team = self._team_of(behavior)
        key = (team, group) if group > 0 else (behavior, id_)
        if (side := self.playing.get(key)) is None:
            side = self.playing[key] = Side(key, team, self.time)
        side.playing += 1
        member = self._members[behavior, id_] = Member(behavior, id_, side, side.group_return)
        return member

    def _end(self, member: Member, ended: Agents, row: int) -> None:
        side = member.side
        reward, side.last_group_reward = _add_rewards(member, ended, row)
        side.last_rewards.append(reward)
        side.playing -= 1
        member.has_ended = True
        if ended.truncated is not None and ended.truncated[row]:
            side.cut_short_at = self.time


def _add_rewards(member: Member, agents: Agents, row: int) -> tuple[float, float]:
    """Counts and returns the member's own reward and its group's, since its last decision."""
    reward = float(agents.rewards[row])
    group_reward = 0.0 if agents.group_rewards is None else float(agents.group_rewards[row])
    member.own_return += reward
    member.group_return += group_reward
    member.side.group_return = member.group_return_before + member.group_return
    return reward, group_reward
