"""Presents copies of a Gymnasium environment as one behaviour, with an agent for each copy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tf_policy_dists.spaces.observation_checks import IndexCheck
from tf_policy_dists.training.envs.copies import LocalCopies, Outcome, SubprocessCopies
from tf_policy_dists.training.envs.environment import Agents, Behavior, Environment, Steps
from tf_policy_dists.training.envs.gymnasium_api import ActionWriter, stack
from tf_policy_dists.training.envs.gymnasium_masks import MaskBatcher, without_mask
from tf_policy_dists.training.envs.parameters import Samplers


class GymnasiumEnvironment(Environment):
    """The adapter for single Gymnasium environments.

    Args:
        copies: The copies to step.
        copier: Implements `new_copy`, if further copies can be made.
    """

    has_fixed_behaviors = True

    def __init__(
        self,
        copies: LocalCopies | SubprocessCopies,
        copier: Callable[[int], Environment | None] | None = None,
    ) -> None:
        self._copies, self._copier = copies, copier
        labels = copies.ask("label")
        self.name, self.num_agents = labels[0], len(labels)
        self.render_fps = copies.ask("metadata")[0].get("render_fps", self.render_fps)
        self.made_with = copies.ask_one(0, "facts")
        observation_space = without_mask(self._common_space("observation_space"))
        action_space = self._common_space("action_space")
        self.behaviors = {self.name: Behavior(observation_space, action_space)}
        self._check_indices = IndexCheck(observation_space, self.name)
        self._actions = ActionWriter(action_space)
        self._masks = MaskBatcher(action_space, self.name)
        self._has_masks = False
        self._everyone = self._deciding = list(range(len(labels)))

    def reset(self, seed: int) -> Mapping[str, Steps]:
        self._copies.ask("note_first_seed", seed)
        outcomes = self._copies.start(seed)
        self._has_masks = any(mask is not None for _, mask, _, _ in outcomes)
        self._deciding = self._everyone
        return {self.name: Steps(self._deciding_agents(outcomes))}

    def step(self, actions: Mapping[str, Any]) -> Mapping[str, Steps]:
        deciding = self._deciding
        members = self._actions.members(actions[self.name], len(deciding)) if deciding else ()
        if len(deciding) < len(self._everyone):
            by_agent = dict(zip(deciding, members, strict=True))
            members = [by_agent.get(agent) for agent in self._everyone]
        outcomes = self._copies.advance(members)

        self._deciding, ended = self._everyone, None
        if ended_ids := [agent for agent, outcome in enumerate(outcomes) if outcome[3]]:
            ended = self._ended_agents(ended_ids, outcomes)
            self._deciding = [i for i in self._everyone if outcomes[i][0] is not None]
            outcomes = [outcomes[agent] for agent in self._deciding]
        return {self.name: Steps(self._deciding_agents(outcomes) if outcomes else None, ended)}

    def set_parameters(self, samplers: Samplers) -> None:
        self._copies.ask("replace_parameters", samplers)

    def close(self) -> None:
        self._copies.close()

    def new_copy(self, num_envs: int = 1) -> Environment | None:
        return self._copier(num_envs) if self._copier else None

    def render(self) -> np.ndarray:
        check_render_mode(self._copies.ask("render_mode")[0])
        return self._copies.ask("render")[0]

    def _deciding_agents(self, outcomes: Sequence[Outcome]) -> Agents:
        observations, masks, rewards, _ = zip(*outcomes, strict=True)
        mask = self._masks.for_deciding(masks, self._deciding) if self._has_masks else None
        self._check_indices(batch := stack(observations))
        return Agents(self._deciding, batch, np.array(rewards, float), mask)

    def _ended_agents(self, ids: list[int], outcomes: Sequence[Outcome]) -> Agents:
        _, _, rewards, endings = zip(*(outcomes[agent] for agent in ids), strict=True)
        observations, masks, truncated, infos = zip(*endings, strict=True)
        batch, is_cut = stack(observations), np.array(truncated)
        self._check_indices(batch, terminated=~is_cut)
        mask = self._masks.for_ended(masks)
        return Agents(ids, batch, np.array(rewards, float), mask, is_cut, infos)

    def _common_space(self, name: str) -> Any:
        first, *others = self._copies.ask(name)
        if different := [space for space in others if space != first]:
            raise ValueError(
                f"All copies of {self.name} must have the same {name}, but one has {first} and "
                f"another {different[0]}."
            )
        return first


def check_render_mode(render_mode: str | None) -> None:
    """Raises unless an environment with this `render_mode` returns its frames."""
    if render_mode != "rgb_array":
        raise ValueError('To record a video, make the environment with render_mode="rgb_array".')
