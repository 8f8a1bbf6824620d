"""Who plays each agent: one of our policies, a random player, or any object that can `act`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from tf_policy_dists.acting.policy import Policy
from tf_policy_dists.serving.runtime.loading import as_policy
from tf_policy_dists.storage import local_path, version_folders
from tf_policy_dists.training.envs.action_masks import MASK_KEY
from tf_policy_dists.training.envs.games.agent_mapping import default_behavior, matching_keys
from tf_policy_dists.training.envs.games.api import Agent, Turn

RANDOM = "random"


class Players:
    """The players that one argument of `evaluate` stands for.

    Args:
        given: One player for every agent; a dict of them by agent, behaviour or pattern; or a
            folder with the exports of several behaviours.
        argument: The argument's name, for errors.
    """

    def __init__(self, given: Any, argument: str) -> None:
        self.argument = argument
        if not isinstance(given, Mapping):
            given = _exports_by_behavior(given) or {"*": given}
        self._by_key = {str(key): _player(each, argument) for key, each in given.items()}
        self._states: dict[Agent, Any] = {}

    def plays(self, agent: Agent) -> bool:
        return self._key(agent) is not None

    def of(self, agent: Agent) -> Any:
        if (key := self._key(agent)) is None:
            raise ValueError(
                f"`{self.argument}` has players for {list(self._by_key)}, but none for the agent "
                f"{agent!r}. Give a dict by agent, by behaviour, or by a pattern such as 'red_*'."
            )
        return self._by_key[key]

    def reset(self) -> None:
        """Prepares for a new game."""
        self._states.clear()
        for player in self._by_key.values():
            if not isinstance(player, Policy) and hasattr(player, "reset"):
                player.reset()

    def forget(self, agent: Agent) -> None:
        """As in training, an agent that rejoins starts without a recurrent state."""
        self._states.pop(agent, None)

    def act(self, turn: Turn, deterministic: bool) -> Any:
        player, observation, mask = self.of(turn.agent), turn.observation, turn.mask
        if not isinstance(player, Policy):
            return player.act(observation, action_mask=mask, deterministic=deterministic)
        if all(entry["role"] != "mask" for entry in player.description["inputs"].values()):
            mask = None  # It plays without the mask, and its illegal moves are counted.
            if isinstance(observation, Mapping):
                observation = {key: part for key, part in observation.items() if key != MASK_KEY}
        # One policy may play several agents, and each has a recurrent state of its own.
        carried, player.state = player.state, self._states.get(turn.agent, {})
        try:
            return player.act(observation, mask, deterministic)
        finally:
            self._states[turn.agent], player.state = player.state, carried

    def _key(self, agent: Agent) -> str | None:
        exact = [key for key in (str(agent), default_behavior(agent)) if key in self._by_key]
        return next(iter(exact or matching_keys(self._by_key, agent)[::-1]), None)


def _player(given: Any, argument: str) -> Any:
    if isinstance(given, str) and given == RANDOM:
        return RANDOM
    # A PolicyModel can `act` too, but only a Policy lets each agent have a state of its own.
    is_foreign = callable(getattr(given, "act", None)) and not hasattr(given, "trainable_weights")
    return given if is_foreign else as_policy(given, argument)


def _exports_by_behavior(given: Any) -> dict[str, Any]:
    """The exports in a folder that `train` wrote for several behaviours. Otherwise, nothing."""
    if not isinstance(given, str | os.PathLike) or given == RANDOM:
        return {}
    if not (folder := local_path(given)).is_dir() or version_folders(folder):
        return {}
    children = [child for child in sorted(folder.iterdir()) if child.is_dir()]
    return {unquote(child.name): child for child in children if version_folders(child)}
