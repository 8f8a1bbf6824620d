"""Follows the episodes of agents, and sorts the agents that win or lose together into sides.

Unity tells an agent's team and group, but not which other agents it plays with.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping

import numpy as np

from tf_policy_dists.training.envs.environment import Agents, Steps

# An agent in an episode: its side's number, its own return, and its group's as it last heard.
_ROW = np.dtype([("id", np.int64), ("side", np.int64), ("own", float), ("group", float)])
# Ends every table, so that a search for any id lands on a row.
_LAST_ROW = (np.iinfo(np.int64).max, 0, 0.0, 0.0)


@dataclasses.dataclass(eq=False)
class Side:
    """One episode of a group, or of an agent without a group. It ends with its last member's.

    Attributes:
        started_at: The `Sides.time` of its first decision.
        playing: How many members are still in their episodes.
        group_return: The sum of the group's rewards, once the side has ended.
        last_rewards: The own last reward of each member that has ended.
        last_group_reward: The group reward that came with the latest of those.
        cut_short_at: The latest time at which a member's episode was truncated.
    """

    number: int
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
        game: The game that it is in, if the environment says.
        group_return_before: What its group had earned when the agent joined.
        own_return: The sum of its own rewards. None until the episode has ended.
    """

    behavior: str
    id: int
    side: Side
    game: int | None
    group_return_before: float
    own_return: float | None = None


class Sides:
    """Reports the episodes that start and end. Agents that just play on cost no Python.

    Args:
        team_of: Gives a behaviour's team. A group may have members of several behaviours.

    Attributes:
        time: How many steps have been received.
        playing: For each team, the sides that haven't ended, oldest first.
    """

    def __init__(self, team_of: Callable[[str], int]) -> None:
        self._team_of, self.time, self._numbers = team_of, 0, itertools.count()
        self.playing: dict[int, dict[Hashable, Side]] = collections.defaultdict(dict)
        self._members: dict[tuple[str, int], Member] = {}
        self._group_returns: dict[int, float] = {}
        # For each behaviour, a `_ROW` for each agent, in the order of their ids.
        self._tables = collections.defaultdict[str, np.ndarray](lambda: np.array([_LAST_ROW], _ROW))

    def receive(self, all_steps: Mapping[str, Steps]) -> tuple[list[Member], list[Member]]:
        """Returns the episodes that start at this step, and those that end."""
        self.time += 1
        started, ended, newcomers = [], [], []
        for name, (_, agents) in all_steps.items():
            if agents is not None and len(agents.ids):
                ended += self._end(name, agents)
        for name, (agents, _) in all_steps.items():
            if agents is not None and len(agents.ids):
                rows, _ = self._add_rewards(name, agents)
                if len(rows) < len(agents.ids):
                    newcomers.append((name, agents, np.delete(np.arange(len(agents.ids)), rows)))
        for name, agents, rows in newcomers:
            started += self._start(name, agents, rows)
        return started, ended

    def earned(self, member: Member) -> float:
        """A member's own return so far and its group's, which goes on after the member has left."""
        if (own := member.own_return) is None:
            table = self._tables[member.behavior]
            own = float(table["own"][table["id"].searchsorted(member.id)])
        group = self._group_returns.get(member.side.number, member.side.group_return)
        return own + (group - member.group_return_before)

    def _add_rewards(self, name: str, agents: Agents) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows of `agents` that were in an episode, and their places in the table."""
        table, ids = self._tables[name], np.asarray(agents.ids)
        places = table["id"].searchsorted(ids)
        (rows,) = (table["id"][places] == ids).nonzero()
        places = places[rows]
        table["own"][places] += agents.rewards[rows]
        if agents.group_rewards is not None:
            table["group"][places] += agents.group_rewards[rows]
            sides, returns = table["side"][places].tolist(), table["group"][places].tolist()
            self._group_returns.update(zip(sides, returns, strict=True))
        return rows, places

    def _start(self, name: str, agents: Agents, rows: np.ndarray) -> list[Member]:
        team, members = self._team_of(name), []
        for row in rows.tolist():
            id_, group = (
                int(agents.ids[row]),
                0 if agents.groups is None else int(agents.groups[row]),
            )
            key = group if group > 0 else (name, id_)
            if (side := self.playing[team].get(key)) is None:
                side = self.playing[team][key] = Side(next(self._numbers), key, team, self.time)
            side.playing += 1
            game = None if agents.games is None else int(agents.games[row])
            members.append(Member(name, id_, side, game, self._group_returns.get(side.number, 0.0)))
            self._members[name, id_] = members[-1]
        new = np.array([(x.id, x.side.number, 0.0, x.group_return_before) for x in members], _ROW)
        table = np.concatenate([self._tables[name], new])
        self._tables[name] = table.take(table["id"].argsort(kind="stable"))
        return members

    def _end(self, name: str, agents: Agents) -> list[Member]:
        rows, places = self._add_rewards(name, agents)
        table, members = self._tables[name], []
        for row, (id_, _, own_return, _) in zip(rows.tolist(), table[places].tolist(), strict=True):
            members.append(member := self._members.pop((name, id_)))
            member.own_return, side = own_return, member.side
            side.last_rewards.append(float(agents.rewards[row]))
            if agents.group_rewards is not None:
                side.last_group_reward = float(agents.group_rewards[row])
            if agents.truncated is not None and agents.truncated[row]:
                side.cut_short_at = self.time
            side.playing -= 1
            if not side.playing:
                side.group_return = self._group_returns.pop(side.number, 0.0)
                del self.playing[side.team][side.key]
        self._tables[name] = np.delete(table, places)
        return members
