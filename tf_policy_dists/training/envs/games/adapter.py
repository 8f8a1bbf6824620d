"""Presents copies of a PettingZoo environment as behaviours, with teams and groups."""

from __future__ import annotations

import dataclasses
import itertools
import logging
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tf_policy_dists.spaces.observation_checks import IndexCheck
from tf_policy_dists.training.envs.action_masks import MaskBatcher
from tf_policy_dists.training.envs.copies import Copier, Copies, CopiesEnvironment
from tf_policy_dists.training.envs.environment import (
    Agents,
    Behavior,
    Environment,
    GameResult,
    Steps,
    compare_returns,
)
from tf_policy_dists.training.envs.games.agent_mapping import AgentMapping, Role
from tf_policy_dists.training.envs.games.api import Agent, Event, Exit, Rewards, Turn
from tf_policy_dists.training.envs.gymnasium_api import ActionWriter, check_render_mode, stack
from tf_policy_dists.training.settings.schema import Settings

logger = logging.getLogger(__name__)

# If a group's returns cancel out in this many games, and no group earns anything, they are rivals.
_MOST_CANCELLED_GAMES = 100


@dataclasses.dataclass(slots=True)
class _Group:
    """A group in one game: the sum of its rewards, and how many members have acted and play on."""

    number: int
    total: float = 0.0
    playing: int = 0


@dataclasses.dataclass(slots=True)
class _Player:
    """One episode of an agent. `reward` is what it has earned since its last reported step."""

    id: int
    copy: int
    game: int
    agent: Agent
    role: Role
    group: _Group | None
    reward: float = 0.0
    has_acted: bool = False


@dataclasses.dataclass(slots=True)
class _Game:
    """The game that one copy is playing.

    Attributes:
        returns: The sum of the rewards of every agent that has been in the game.
        held_exits: The ends of episodes that aren't reported yet, as they may still earn more.
        last_exits: For each team, the last step at which an agent left, and whether a time limit
            made one leave then.
    """

    number: int
    copy: int
    players: dict[Agent, _Player] = dataclasses.field(default_factory=dict)
    groups: dict[Hashable, _Group] = dataclasses.field(default_factory=dict)
    returns: dict[Agent, float] = dataclasses.field(default_factory=dict)
    held_exits: dict[Agent, tuple[_Player, Exit]] = dataclasses.field(default_factory=dict)
    last_exits: dict[int, tuple[int, bool]] = dataclasses.field(default_factory=dict)


# One row of `Agents`: the player, its turn or exit, and its reward.
_Row = tuple[_Player, Any, float]


class PettingZooEnvironment(CopiesEnvironment):
    """The adapter for PettingZoo's turn-based and parallel environments.

    The step that ends a game reports every agent that was still in it as ended, and the first turn
    of the next game. An agent that leaves and rejoins has two episodes. A reward that comes before
    an agent's first turn is added to the reward of its first action, so its return is the game's.

    The end of an episode is reported late if its last action may earn more. The last playing member
    of a group waits for a mate's first turn, or for the end of the game. Once the environment has
    paid an agent that had left, every leaver waits for the end of its game.

    Each episode of an agent has a new id, and each game gives its groups new numbers. All rewards
    are the agents' own: PettingZoo has no group reward.
    """

    def __init__(self, copies: Copies, copier: Copier | None = None) -> None:
        super().__init__(copies, copier)
        self._possible_agents, *others = copies.ask("possible_agents")
        if self._possible_agents == [] or any(each != self._possible_agents for each in others):
            raise ValueError(
                f"Every copy of {self.name} must have the same possible_agents, and at least one. "
                f"Received: {[self._possible_agents, *others]}."
            )
        self.has_fixed_behaviors = self._possible_agents is not None
        self.behaviors: dict[str, Behavior] = {}
        self._settings: Settings | None = None
        self._ids, self._group_numbers = itertools.count(), itertools.count(1)
        self._time = self._cancelled_games = 0
        self._pays_leavers = self._has_paid_a_group = False

    def first_game(self) -> Any:
        """PettingZoo's own environment, of the first copy."""
        return self._copies.ask_one(0, "env")

    def map_agents(self, settings: Settings) -> None:
        self._settings = settings
        self._mapping = AgentMapping(settings, self._possible_agents, self.name)
        self.behaviors = {}
        self._roles: dict[Agent, Role] = {}
        self._writers: dict[str, ActionWriter] = {}
        self._masks: dict[str, MaskBatcher] = {}
        self._checks: dict[str, IndexCheck] = {}
        for agent in self._possible_agents or ():
            self._add_role(agent, self._copies.ask("spaces", agent))

    def reset(self, seed: int) -> Mapping[str, Steps]:
        if self._settings is None:
            self.map_agents(Settings())
        self._games: dict[int, _Game] = {}
        self._game_numbers = itertools.count()
        return self._steps(self._copies.start(seed))

    def step(self, actions: Mapping[str, Any]) -> Mapping[str, Steps]:
        by_copy: list[dict[Agent, Any]] = [{} for _ in range(self._count)]
        for name, rows in self._deciding.items():
            members = self._writers[name].members(actions[name], len(rows))
            for index, (player, _, _) in enumerate(rows):
                by_copy[player.copy][player.agent] = members[index]
        return self._steps(self._copies.advance(by_copy))

    def new_copy(self) -> Environment | None:
        copy = super().new_copy()
        if copy is not None and self._settings is not None:
            copy.map_agents(self._settings)
        return copy

    def render(self) -> np.ndarray:
        check_render_mode(getattr(game := self.first_game(), "render_mode", None))
        return game.render()

    def _steps(self, results: Sequence[Any]) -> dict[str, Steps]:
        deciding: dict[str, list[_Row]] = defaultdict(list)
        ended: dict[str, list[_Row]] = defaultdict(list)
        self._deciding, self._ended, self._time = deciding, ended, self._time + 1
        self.finished_games = finished = list[GameResult]()
        for copy, games in enumerate(results):
            for index, events in enumerate(games):
                if index:
                    if copy in self._games:
                        finished.append(self._finish(self._games[copy]))
                    self._games[copy] = _Game(next(self._game_numbers), copy)
                for event in events:
                    self._read_event(self._games[copy], event)
        return {
            name: Steps(
                self._deciding_agents(name, deciding[name]) if name in deciding else None,
                self._ended_agents(name, ended[name]) if name in ended else None,
            )
            for name in self.behaviors
            if name in deciding or name in ended
        }

    def _read_event(self, game: _Game, event: Event) -> None:
        if isinstance(event, Turn):
            self._read_turn(game, event)
        elif isinstance(event, Exit):
            self._read_exit(game, event)
        else:
            self._read_rewards(game, event)

    def _read_turn(self, game: _Game, turn: Turn) -> None:
        player, reward = self._player(game, turn.agent), 0.0
        if player.has_acted:
            reward, player.reward = player.reward, 0.0
        else:
            self._begin_episode(game, player)
        self._deciding[player.role.behavior].append((player, turn, reward))

    def _begin_episode(self, game: _Game, player: _Player) -> None:
        """At a first turn, reports the held exits of this agent and of its group's last member."""
        player.has_acted, group = True, player.group
        if player.agent in game.held_exits:
            self._report_exits(game, [player.agent])
        if group is not None:
            if not (group.playing or self._pays_leavers):
                held = game.held_exits.values()
                self._report_exits(game, [mate.agent for mate, _ in held if mate.group is group])
            group.playing += 1

    def _read_exit(self, game: _Game, exit_: Exit) -> None:
        player = self._player(game, exit_.agent)
        del game.players[exit_.agent]
        team, latest = player.role.team, (self._time, exit_.truncated)
        game.last_exits[team] = max(game.last_exits.get(team, latest), latest)
        if not player.has_acted:
            return
        game.held_exits[exit_.agent] = player, exit_
        if player.group is not None:
            player.group.playing -= 1
        if not self._pays_leavers and (player.group is None or player.group.playing):
            self._report_exits(game, [exit_.agent])

    def _report_exits(self, game: _Game, agents: list[Agent]) -> None:
        for player, exit_ in map(game.held_exits.pop, agents):
            self._ended[player.role.behavior].append((player, exit_, player.reward))

    def _read_rewards(self, game: _Game, rewards: Rewards) -> None:
        for agent, reward in rewards.by_agent.items():
            self._player(game, agent).reward += reward
        for agent, reward in rewards.for_leavers.items():
            self._pays_leavers = True
            if agent in game.held_exits:
                game.held_exits[agent][0].reward += reward
        for agent, reward in (rewards.by_agent | rewards.for_leavers).items():
            game.returns[agent] += reward
            if (group := self._roles[agent].group) is not None:
                game.groups[group].total += reward

    def _check_cooperation(self, game: _Game) -> None:
        """A group learns from the sum of its rewards, so opponents in one group learn nothing."""
        self._has_paid_a_group |= any(compare_returns(x.total, 0) for x in game.groups.values())
        if self._has_paid_a_group:
            return
        returns = {
            agent: total
            for agent, total in game.returns.items()
            if total and self._roles[agent].group is not None
        }
        if not returns:
            return
        self._cancelled_games += 1
        fault = (
            f"In {self.name}, the returns of one group cancel out: {returns}. If these agents are "
            "opponents, add self_play, or put them on two teams with the setting `agents`."
        )
        if self._cancelled_games == 1:
            logger.warning("%s", fault)
        elif self._cancelled_games == _MOST_CANCELLED_GAMES:
            raise ValueError(f"POCA has had no reward to learn from. {fault}")

    def _finish(self, game: _Game) -> GameResult:
        self._report_exits(game, list(game.held_exits))
        self._check_cooperation(game)
        by_behavior, by_team = defaultdict(list), defaultdict(list)
        for agent, total in game.returns.items():
            by_behavior[self._roles[agent].behavior].append(total)
            by_team[self._roles[agent].team].append(total)
        return GameResult(
            game.number,
            {name: sum(returns) / len(returns) for name, returns in by_behavior.items()},
            {team: sum(returns) / len(returns) for team, returns in by_team.items()},
            is_cut_short=sum(truncated for _, truncated in game.last_exits.values()) > 1,
        )

    def _player(self, game: _Game, agent: Agent) -> _Player:
        """The agent's present episode. If it has none, it joins the game."""
        if agent in game.players:
            return game.players[agent]
        if agent not in self._roles:
            if self._possible_agents is not None:
                raise ValueError(
                    f"{self.name} has the agent {agent!r}, which is not among its "
                    f"possible_agents, {self._possible_agents}."
                )
            self._add_role(agent, [self._copies.ask_one(game.copy, "spaces", agent)])
        role = self._roles[agent]
        if role.group is not None and role.group not in game.groups:
            game.groups[role.group] = _Group(next(self._group_numbers))
        game.returns.setdefault(agent, 0.0)
        group = game.groups.get(role.group)
        game.players[agent] = _Player(next(self._ids), game.copy, game.number, agent, role, group)
        return game.players[agent]

    def _add_role(self, agent: Agent, spaces_by_copy: Sequence[Any]) -> None:
        role = self._roles[agent] = self._mapping.role(agent)
        if (name := role.behavior) not in self.behaviors:
            observation_space, action_space = spaces_by_copy[0]
            self.behaviors[name] = Behavior(observation_space, action_space, team=role.team)
            self._writers[name] = ActionWriter(action_space)
            self._masks[name] = MaskBatcher(action_space, f"{name} in {self.name}")
            self._checks[name] = IndexCheck(observation_space, f"{name} in {self.name}")
        shared = role.policy
        first = next(other for other, its in self._roles.items() if its.policy == shared)
        behavior = self.behaviors[self._roles[first].behavior]
        for spaces in spaces_by_copy:
            expected = (behavior.observation_space, behavior.action_space)
            for kind, own, other in zip(("observation", "action"), spaces, expected, strict=True):
                if own != other:
                    raise ValueError(self._two_spaces(shared, kind, (first, other), (agent, own)))

    def _two_spaces(self, behavior: str, kind: str, first: Any, second: Any) -> str:
        if first[0] == second[0]:
            return (
                f"All copies of {self.name} must give {first[0]!r} the same {kind} space, but one "
                f"has {first[1]} and another {second[1]}."
            )
        return (
            f"The agents {first[0]!r} and {second[0]!r} share the behaviour {behavior!r}, but have "
            f"different {kind} spaces: {first[1]} and {second[1]}. Give one a behaviour of its own "
            f"in the settings, as in `agents: {{{second[0]}: {{behavior: other}}}}`."
        )

    def _deciding_agents(self, name: str, rows: list[_Row]) -> Agents:
        turns: list[Turn] = [row[1] for row in rows]
        masks, mask = [turn.mask for turn in turns], None
        if any(each is not None for each in masks):
            mask = self._masks[name].for_deciding(masks, [turn.agent for turn in turns])
        agents = _agents(rows, mask)
        self._checks[name](agents.observations)
        return agents

    def _ended_agents(self, name: str, rows: list[_Row]) -> Agents:
        exits: list[Exit] = [row[1] for row in rows]
        agents = _agents(rows, self._masks[name].for_ended([each.mask for each in exits]))
        truncated = np.array([each.truncated for each in exits])
        self._checks[name](agents.observations, terminated=~truncated)
        return agents._replace(truncated=truncated, infos=[each.info for each in exits])


def _agents(rows: list[_Row], mask: Any) -> Agents:
    players, events, rewards = zip(*rows, strict=True)
    agents = Agents(
        [player.id for player in players],
        stack([event.observation for event in events]),
        np.array(rewards, float),
        mask,
        games=[player.game for player in players],
    )
    if not any(player.group for player in players):
        return agents
    groups = [player.group or _Group(0) for player in players]
    return agents._replace(
        groups=[group.number for group in groups],
        group_totals=np.array([group.total for group in groups]),
    )
