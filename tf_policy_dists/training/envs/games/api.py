"""The one place that plays a PettingZoo environment, whether turn-based (AEC) or parallel.

Both interfaces become one: `reset` and `step` return what happened, as a list of events in order.
The list ends with the turns of the agents that must act next. If there are none, the game is over.
"""

from __future__ import annotations

import abc
import logging
import math
import reprlib
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from gymnasium import Space, spaces

from tf_policy_dists.training.envs import gymnasium_api as api
from tf_policy_dists.training.envs.action_masks import MASK_KEY, copy_of_mask

logger = logging.getLogger(__name__)

Agent = Hashable


class Turn(NamedTuple):
    """An agent must act."""

    agent: Agent
    observation: Any
    mask: Any


class Exit(NamedTuple):
    """An agent's episode has ended. The observation is None if the agent never had one."""

    agent: Agent
    observation: Any
    mask: Any
    truncated: bool
    info: dict[str, Any]


class Rewards(NamedTuple):
    """The rewards of one move. At least one isn't 0.

    Attributes:
        by_agent: For every agent that is in the game.
        for_leavers: For those agents that have left the game and are paid all the same.
    """

    by_agent: dict[Agent, float]
    for_leavers: dict[Agent, float]


Event = Turn | Exit | Rewards
ObservationReader = Callable[[Agent, Any], Any]


def is_game(env: Any) -> bool:
    """Whether `env` is a PettingZoo environment. PettingZoo isn't imported to find that out."""
    pettingzoo = sys.modules.get("pettingzoo")
    return pettingzoo is not None and isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv)


def wraps_other_interface(wrapper: Any, env: Any) -> bool:
    """Whether a turn-based wrapper is around a parallel `env`, or the other way round."""
    from pettingzoo import AECEnv
    from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

    misfit = BaseParallelWrapper if isinstance(env, AECEnv) else BaseWrapper
    return isinstance(wrapper, misfit) and wrapper.env is env


def open_game(env: Any, read: ObservationReader) -> Game:
    """Returns `env` as a Game, whose events hold `read(agent, observation)`."""
    from pettingzoo import AECEnv

    if _converts_turns(env):
        env = env.aec_env
    return (_TurnBasedGame if isinstance(env, AECEnv) else _ParallelGame)(env, read)


def _converts_turns(env: Any) -> bool:
    """Whether `env` comes from `turn_based_aec_to_parallel`, which plays one action a step."""
    from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper

    return isinstance(env, turn_based_aec_to_parallel_wrapper)


def _converted_game(env: Any) -> Any:
    """The game inside a `turn_based_aec_to_parallel` that other wrappers hide, or None."""
    layers, seen = [env], set()
    while layers:
        if _converts_turns(layer := layers.pop()):
            return layer.aec_env
        seen.add(id(layer))
        layers += [x for x in vars(layer).values() if is_game(x) and id(x) not in seen]
    return None


class Game(abc.ABC):
    """One PettingZoo environment.

    Attributes:
        name: The name in its metadata, or else that of its class.
        possible_agents: Every agent, or None if the game makes them up as it goes.
    """

    def __init__(self, env: Any, read: ObservationReader) -> None:
        self.env, self._read = env, read
        self.metadata = getattr(env, "metadata", None) or {}
        self.name = str(self.metadata.get("name") or type(env.unwrapped).__name__)
        agents = getattr(env, "possible_agents", None)
        self.possible_agents: list[Agent] | None = None if agents is None else list(agents)
        # The agents in the game, each with its latest observation.
        self._present: dict[Agent, Any] = {}
        self._leavers: set[Agent] = set()
        self._converted = _converted_game(env)
        self._has_dropped_reward = False

    @abc.abstractmethod
    def reset(self, seed: int) -> list[Event]:
        """Starts a game."""

    @abc.abstractmethod
    def step(self, actions: Mapping[Agent, Any]) -> list[Event]:
        """Plays an action for each agent whose turn it is."""

    def _is_waiting(self, agent: Agent) -> bool:
        """Whether the game asks for an action of `agent` out of turn, only to ignore it."""
        if self._converted is None:
            return False
        if (mover := self._converted.agent_selection) not in self.env.agents:
            raise ValueError(
                f"It is the turn of {mover!r} in {self.name}, but the wrappers around "
                f"turn_based_aec_to_parallel have the agents {self.env.agents}. Give the "
                "turn-based game without that conversion."
            )
        return agent != mover

    def _turn(self, agent: Agent, observation: Any, info: Any) -> Turn:
        self._present[agent] = read = self._read(agent, observation)
        return Turn(agent, read, _mask(observation, info))

    def _exit(self, agent: Agent, observation: Any, truncated: bool, info: Any) -> Exit:
        latest = self._present.pop(agent, None)
        self._leavers.add(agent)
        if observation is None and truncated:
            raise ValueError(
                f"{self.name} truncated the episode of {agent!r} without a last observation. The "
                "value is bootstrapped from it, so give one with the step that truncates."
            )
        # Nothing is bootstrapped after termination, so there any observation will do.
        read = latest if observation is None else self._read(agent, observation)
        return Exit(agent, read, _mask(observation, info), truncated, api.copy_of_info(info or {}))

    def _rewards(self, given: Mapping[Agent, Any], agents: Iterable[Agent]) -> list[Rewards]:
        """The event for one move's rewards, if there are any. `agents` are in the game after it."""
        earned = {agent: api.read_number(reward, "reward") for agent, reward in given.items()}
        if not any(earned.values()):
            return []
        by_agent = {agent: earned.pop(agent, 0.0) for agent in self._present}
        by_agent |= {agent: earned.pop(agent) for agent in agents if earned.get(agent)}
        paid = [agent for agent, reward in earned.items() if reward and agent in self._leavers]
        for_leavers = {agent: earned.pop(agent) for agent in paid}
        if any(earned.values()) and not self._has_dropped_reward:
            self._has_dropped_reward = True
            logger.warning(
                "%s gave rewards to agents that have not joined, and they are not counted: %s.",
                *(self.name, {agent: reward for agent, reward in earned.items() if reward}),
            )
        return [Rewards(by_agent, for_leavers)] if for_leavers or any(by_agent.values()) else []


class _TurnBasedGame(Game):
    def reset(self, seed: int) -> list[Event]:
        self.env.reset(seed=seed)
        self._present, self._leavers = dict.fromkeys(self.env.agents), set()
        self._since_turn: dict[Agent, float] = {}
        return self._until_next_turn()

    def step(self, actions: Mapping[Agent, Any]) -> list[Event]:
        (action,) = actions.values()
        self.env.step(action)
        return self._until_next_turn()

    def _until_next_turn(self) -> list[Event]:
        """Collects the move's rewards, and takes the empty last step of each finished agent."""
        env = self.env
        events: list[Event] = []
        while True:
            agents = env.agents
            for rewards in self._rewards(env.rewards, agents):
                events.append(rewards)
                for agent, reward in rewards.by_agent.items():
                    self._since_turn[agent] = self._since_turn.get(agent, 0.0) + reward
            if self._present.keys() != set(agents):
                for agent in [each for each in self._present if each not in agents]:
                    self._since_turn.pop(agent, None)
                    events.append(self._exit(agent, None, False, {}))
                self._present = dict.fromkeys(agents) | self._present
            if not agents:
                return events

            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            self._check_reward(agent, api.read_number(reward, "reward"))
            if not (terminated or truncated):
                if not self._is_waiting(agent):
                    return [*events, self._turn(agent, observation, info)]
                env.step(env.action_space(agent).sample())
                continue
            events.append(self._exit(agent, observation, not terminated, info))
            env.step(None)
            if agent in env.agents and (env.terminations[agent] or env.truncations[agent]):
                raise ValueError(
                    f"{self.name} keeps the finished agent {agent!r} in `agents` after its "
                    "step(None). For a finished agent, `step` must call self._was_dead_step."
                )

    def _check_reward(self, agent: Agent, reported: float) -> None:
        """A game states each reward twice. If the two differ, there's no telling which is meant."""
        added_up = self._since_turn.pop(agent, 0.0)
        if math.isfinite(added_up) and not math.isclose(
            reported, added_up, rel_tol=1e-3, abs_tol=1e-3
        ):
            raise ValueError(
                f"In {self.name}, last() gives {agent!r} the reward {reported:g}, but its "
                f"`rewards` since its previous turn add up to {added_up:g}. `step` must set the "
                "mover's _cumulative_rewards to 0, set `rewards` anew, and call "
                "_accumulate_rewards(). pettingzoo.test.api_test checks this."
            )


class _ParallelGame(Game):
    def reset(self, seed: int) -> list[Event]:
        observations, infos = api.read_reset(self.env.reset(seed=seed))
        self._present, self._leavers = {}, set()
        return self._turns(self.env.agents, observations, infos)

    def step(self, actions: Mapping[Agent, Any]) -> list[Event]:
        # A game may read the actions by position, so they come in the order of its agents.
        ordered = {agent: actions[agent] for agent in self.env.agents if agent in actions}
        if self._converted is not None:
            # A wrapper may expect an action of every agent, though only the mover's is played.
            unused = {agent: self.env.action_space(agent).sample() for agent in self.env.agents}
            ordered = unused | ordered
        result = api.read_step(self.env.step(ordered))
        if not all(isinstance(part, Mapping) for part in result):
            raise ValueError(
                f"The `step` of {self.name} must return five dicts by agent, but returned "
                f"{reprlib.repr(result)}."
            )
        observations, rewards, terminations, truncations, infos = result
        staying = dict.fromkeys(
            agent
            for agent in self.env.agents
            if not (terminations.get(agent) or truncations.get(agent))
        )
        events: list[Event] = [*self._rewards(rewards, staying)]
        for agent in [each for each in self._present if each not in staying]:
            truncated = bool(truncations.get(agent) and not terminations.get(agent))
            events.append(self._exit(agent, observations.get(agent), truncated, infos.get(agent)))
        return events + self._turns(staying, observations, infos)

    def _turns(self, agents: Iterable[Agent], observations: Any, infos: Any) -> list[Event]:
        if lacking := [agent for agent in agents if agent not in observations]:
            raise ValueError(
                f"{self.name} has {lacking} in `agents`, but gave them no observation. Give one to "
                "every agent in the game, at each step and reset."
            )
        turns = [self._turn(agent, observations[agent], infos.get(agent)) for agent in agents]
        return [turn for turn in turns if not self._is_waiting(turn.agent)]


def declared_part(observation: Any, space: Space) -> Any:
    """PettingZoo's tutorial gives {"observation", "action_mask"}, and declares only the first."""
    if type(observation) is dict and not isinstance(space, spaces.Dict):
        return observation.get("observation", observation)
    return observation


def _mask(observation: Any, info: Any) -> Any:
    """An agent's mask, from its observation or else from its info. None if it has none."""
    is_observed = isinstance(observation, Mapping) and MASK_KEY in observation
    return copy_of_mask((observation if is_observed else info or {}).get(MASK_KEY))
