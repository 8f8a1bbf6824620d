"""One copy of a PettingZoo environment in training, which starts a new game when one is over."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from tf_policy_dists.training.envs import gymnasium_api as api
from tf_policy_dists.training.envs.action_masks import without_mask
from tf_policy_dists.training.envs.games.api import (
    Agent,
    Event,
    Turn,
    declared_part,
    open_game,
)
from tf_policy_dists.training.envs.parameters import CopyParameters, Samplers

_MOST_GAMES_WITHOUT_A_TURN = 100


class GameCopy:
    """The counterpart of `Copy` for a game. Its results are the events of each game, in order.

    A result has one list of events for the game that was under way, and another for each game that
    has started since.
    """

    def __init__(self, env: Any) -> None:
        self._game = open_game(env, self._read_observation)
        self.env, self.unwrapped, self.metadata = env, env.unwrapped, self._game.metadata
        self.possible_agents = self._game.possible_agents
        self._readers: dict[Agent, tuple[api.Reader, Space]] = {}
        self._parameters = CopyParameters(env.unwrapped)

    def ask(self, name: str, *arguments: Any) -> Any:
        """Returns the attribute `name`, or the result of calling it if it is a method."""
        found = getattr(self, name)
        return found(*arguments) if callable(found) else found

    def is_game(self) -> bool:
        return True

    def label(self) -> str:
        return self._game.name

    def spaces(self, agent: Agent) -> tuple[Space, Space]:
        """The spaces of what the agent's policy observes, and of its actions."""
        return without_mask(self.env.observation_space(agent)), self.env.action_space(agent)

    def replace_parameters(self, samplers: Samplers) -> None:
        self._parameters.replace(samplers)

    def start(self, first_seed: int, index: int) -> list[list[Event]]:
        # Every game gets a seed, since many make a new generator in each `reset`, seeded or not.
        self._seeds = np.random.default_rng(seed := first_seed + index)
        self._parameters.restart(first_seed, index)
        self._parameters.assign()
        return self._with_a_turn([[], self._game.reset(seed)])

    def advance(self, actions: Mapping[Agent, Any]) -> list[list[Event]]:
        return self._with_a_turn([self._game.step(actions)])

    def close(self) -> None:
        self.env.close()

    def _with_a_turn(self, games: list[list[Event]]) -> list[list[Event]]:
        while not (games[-1] and isinstance(games[-1][-1], Turn)):
            if len(games) > _MOST_GAMES_WITHOUT_A_TURN:
                raise ValueError(
                    f"{self.label()} is over as soon as it starts, every time. Its `reset` must "
                    "fill `agents`, and clear their terminations and truncations."
                )
            self._parameters.assign()
            games.append(self._game.reset(int(self._seeds.integers(2**31))))
        return games

    def _read_observation(self, agent: Agent, observation: Any) -> Any:
        if agent not in self._readers:
            space = self.spaces(agent)[0]
            self._readers[agent] = api.observation_reader(space), space
        read, space = self._readers[agent]
        return read(declared_part(observation, space))
