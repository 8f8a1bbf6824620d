"""Plays whole episodes without learning: for evaluations during a run, `evaluate` and matches."""

from __future__ import annotations

import collections
import itertools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tf_policy_dists.training.envs.environment import Environment, Steps
from tf_policy_dists.training.sides import Member, Sides

logger = logging.getLogger(__name__)

# After this many steps without the end of an episode, the user is told what the wait is for.
LONG_EPISODE = 10_000

# Given a behaviour's name and its step, returns the deciding agents' actions, or None for no agent.
Act = Callable[[str, Steps], Any]


def play_episodes(
    environment: Environment,
    act: Act,
    behavior: str,
    episodes: int,
    seed: int,
    max_steps: int | None = None,
    watch: Callable[[], object] = lambda: None,
) -> np.ndarray:
    """Resets `environment`, and returns what `behavior` earns in the episodes that start first.

    Those that end first would be the short ones. If the environment reports games, they are what is
    counted, and each return is the mean over the behaviour's agents.

    Args:
        max_steps: Cuts the episodes short after this many steps of the environment.
        watch: Called after the reset and after each step.
    """
    all_steps = environment.reset(seed)
    counted, games = _CountedEpisodes(environment, behavior, episodes), dict[int, float]()
    for time in itertools.count():
        watch()
        for result in environment.finished_games or ():
            if result.game < episodes:
                games[result.game] = result.returns.get(behavior, 0.0)
        if len(games) == episodes:
            return np.array([games[number] for number in range(episodes)])
        # A world that never ends has no games to count, only the episodes of its agents.
        has_games = environment.finished_games is not None and (games or time < LONG_EPISODE)
        if (counted.receive(all_steps) and not has_games) or time == max_steps:
            break
        if counted.steps_since_end == LONG_EPISODE and max_steps is None:
            logger.warning(
                "An episode of %s is still running after %d steps. If it has no end, press Ctrl-C. "
                "Then wrap the environment in gymnasium.wrappers.TimeLimit, or give `evaluate` "
                "max_episode_steps (--max-episode-steps).",
                *(environment.name, LONG_EPISODE),
            )
        actions = {name: act(name, steps) for name, steps in all_steps.items()}
        all_steps = environment.step({name: x for name, x in actions.items() if x is not None})
    return counted.returns()


class _CountedEpisodes:
    """Chooses the episodes that count, where games are unknown.

    With independent copies, the first `wanted` episodes to start count. In a Unity scene, agents
    may have different roles in one game, so each agent counts equally often, even beyond `wanted`.
    """

    def __init__(self, environment: Environment, behavior: str, wanted: int) -> None:
        self._behavior, self._wanted, self.steps_since_end = behavior, wanted, -1
        self._is_scene = environment.num_agents is None
        self._sides = Sides(lambda name: environment.behaviors[name].team)
        self._counted: list[Member] = []
        self._running: set[Member] = set()
        self._first_running: set[Member] = set()  # Those among the first `wanted`.
        self._counts_by_agent: collections.Counter[int] = collections.Counter()

    def receive(self, all_steps: Mapping[str, Steps]) -> bool:
        """Returns whether all the episodes that count have ended."""
        started, ended = self._sides.receive(all_steps)
        has_end = any(member.behavior == self._behavior for member in ended)
        self.steps_since_end = 0 if has_end else self.steps_since_end + 1
        self._running.difference_update(ended)
        self._first_running.difference_update(ended)
        for member in started:
            if member.behavior == self._behavior and self._counts(member):
                if len(self._counted) < self._wanted:
                    self._first_running.add(member)
                self._counted.append(member)
                self._running.add(member)
                self._counts_by_agent[member.id] += 1
        return not self._running and len(self._counted) >= self._wanted

    def returns(self) -> np.ndarray:
        return np.array(list(map(self._sides.earned, self._counted)))

    def _counts(self, member: Member) -> bool:
        lacks_episodes = len(self._counted) < self._wanted
        if not self._is_scene:
            return lacks_episodes
        if (count := self._counts_by_agent[member.id]) == 0:
            # A new agent may share a game with any of the first episodes that is still running.
            return lacks_episodes or bool(self._first_running)
        is_behind = count * len(self._counts_by_agent) < self._wanted
        # If an agent never comes back, the others make up the missing episodes.
        return is_behind or (lacks_episodes and not self._running)
