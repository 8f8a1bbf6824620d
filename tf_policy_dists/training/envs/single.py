"""Presents copies of a Gymnasium environment as one behaviour, with an agent for each copy."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from tf_policy_dists.spaces.observation_checks import IndexCheck, check_observation_space
from tf_policy_dists.training.envs import gymnasium_api as api
from tf_policy_dists.training.envs.action_masks import (
    MASK_KEY,
    MASK_METHOD,
    MaskBatcher,
    MaskSource,
    copy_of_mask,
    find_mask_source,
    mask_of_method,
    refuse_late_mask,
    without_mask,
)
from tf_policy_dists.training.envs.copies import Copier, Copies, CopiesEnvironment
from tf_policy_dists.training.envs.environment import Agents, Behavior, Steps
from tf_policy_dists.training.envs.gymnasium_api import ActionWriter, check_render_mode, stack
from tf_policy_dists.training.envs.parameters import CopyParameters, Samplers
from tf_policy_dists.training.envs.wrappers import made_with


class Ending(NamedTuple):
    """The last step of an episode."""

    observation: Any
    mask: Any
    truncated: bool
    info: dict[str, Any]


# One copy's observation and mask for its next action, its reward, and any ending. It is a plain
# tuple for speed. The observation is None while a reset is deferred.
Outcome = tuple[Any, Any, float, Ending | None]
_ending = operator.itemgetter(3)


class Copy(gymnasium.Wrapper):
    """One environment, whose results are checked and copied, and which resets when it ends."""

    def __init__(self, env: gymnasium.Env, defer_resets: bool = False) -> None:
        super().__init__(env)
        # Checked with its mask, so that the wrapper that an error suggests keeps the mask.
        check_observation_space(env.observation_space)
        self._read_observation = api.observation_reader(without_mask(env.observation_space))
        self._defers_resets, self._needs_reset = defer_resets, False
        self._mask_source: MaskSource | None = None
        self._parameters = CopyParameters(env)

    def replace_parameters(self, samplers: Samplers) -> None:
        self._parameters.replace(samplers)

    def is_game(self) -> bool:
        return False

    def label(self) -> str:
        """The environment's id, or else the name of its class."""
        return type(self.unwrapped).__name__ if self.spec is None else self.spec.id

    def facts(self) -> dict[str, str]:
        return made_with(self.env.spec)

    def ask(self, name: str, *arguments: Any) -> Any:
        """Returns the attribute `name`, or the result of calling it if it is a method."""
        found = self.get_wrapper_attr(name)
        return found(*arguments) if callable(found) else found

    def start(self, first_seed: int, index: int) -> Outcome:
        """Starts the first episode of copy `index`."""
        self._parameters.restart(first_seed, index)
        return self._new_episode(first_seed + index)

    def _new_episode(self, seed: int | None = None) -> Outcome:
        self._parameters.assign()
        observation, info = api.read_reset(self.env.reset(seed=seed))
        if self._mask_source is None:
            has_method = self.env.has_wrapper_attr(MASK_METHOD)
            self._mask_source = find_mask_source(self.observation_space, info, has_method)
        self._needs_reset = False
        return self._read_observation(observation), self._mask(observation, info), 0.0, None

    def advance(self, action: Any) -> Outcome:
        """Takes one step. If a reset was deferred, does that instead and ignores `action`."""
        if self._needs_reset:
            return self._new_episode()
        given, reward, terminated, truncated, info = api.read_step(self.env.step(action))
        observation, mask = self._read_observation(given), self._mask(given, info)
        reward = api.read_number(reward, "reward")
        if terminated is truncated is False:  # The usual step, whose flags need no reading.
            return observation, mask, reward, None
        terminated = api.read_number(terminated, "terminated")
        if not (terminated or api.read_number(truncated, "truncated")):
            return observation, mask, reward, None
        if not terminated and (final := self._final_observation(info)) is not None:
            observation, mask = self._read_observation(final), None
            info = info.get("final_info") or info
        ending = Ending(observation, mask, not terminated, api.copy_of_info(info))
        if self._defers_resets:
            self._needs_reset = True
            return None, None, reward, ending
        return *self._new_episode()[:2], reward, ending

    def _final_observation(self, info: Any) -> Any:
        """The last observation of an environment that has already reset itself, or else None."""
        # An observation in `info` has bypassed the wrappers, so it may be of another space.
        raw_space = getattr(self.unwrapped, "observation_space", None)
        keys = api.FINAL_KEYS if self.observation_space is raw_space or "final_info" in info else ()
        return next((info[key] for key in keys if key in info), None)

    def _mask(self, observation: Any, info: Any) -> Any:
        if self._mask_source is MaskSource.NONE:
            return refuse_late_mask(info)
        if self._mask_source is MaskSource.METHOD:
            return mask_of_method(self.env)
        holder = info if self._mask_source is MaskSource.INFO else observation
        return copy_of_mask(holder.get(MASK_KEY))


class GymnasiumEnvironment(CopiesEnvironment):
    """The adapter for single Gymnasium environments."""

    has_fixed_behaviors = True

    def __init__(self, copies: Copies, copier: Copier | None = None) -> None:
        super().__init__(copies, copier)
        self.num_agents = self._count
        self.made_with = copies.ask_one(0, "facts")
        observation_space = without_mask(self._common_space("observation_space"))
        action_space = self._common_space("action_space")
        self.behaviors = {self.name: Behavior(observation_space, action_space)}
        self._check_indices = IndexCheck(observation_space, self.name)
        self._actions = ActionWriter(action_space)
        self._masks = MaskBatcher(action_space, self.name)
        self._has_masks = False
        self._everyone = self._deciding = list(range(self._count))

    def reset(self, seed: int) -> Mapping[str, Steps]:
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
        if any(map(_ending, outcomes)):
            ended = self._ended_agents(outcomes)
            self._deciding = [i for i in self._everyone if outcomes[i][0] is not None]
            outcomes = [outcomes[agent] for agent in self._deciding]
        return {self.name: Steps(self._deciding_agents(outcomes) if outcomes else None, ended)}

    def render(self) -> np.ndarray:
        check_render_mode(self._copies.ask("render_mode")[0])
        return self._copies.ask("render")[0]

    def _deciding_agents(self, outcomes: Sequence[Outcome]) -> Agents:
        observations, masks, rewards, _ = zip(*outcomes)  # noqa: B905 (`strict` is slow)
        mask = self._masks.for_deciding(masks, self._deciding) if self._has_masks else None
        self._check_indices(batch := stack(observations))
        return Agents(self._deciding, batch, np.array(rewards), mask)

    def _ended_agents(self, outcomes: Sequence[Outcome]) -> Agents:
        ids = [agent for agent in self._everyone if _ending(outcomes[agent])]
        _, _, rewards, endings = zip(*(outcomes[agent] for agent in ids), strict=True)
        observations, masks, truncated, infos = zip(*endings, strict=True)
        batch, is_cut = stack(observations), np.array(truncated)
        self._check_indices(batch, terminated=~is_cut)
        mask = self._masks.for_ended(masks)
        return Agents(ids, batch, np.array(rewards), mask, is_cut, infos)

    def _common_space(self, name: str) -> Any:
        first, *others = self._copies.ask(name)
        if different := [space for space in others if space != first]:
            raise ValueError(
                f"All copies of {self.name} must have the same {name}, but one has {first} and "
                f"another {different[0]}."
            )
        return first
