"""Presents a Gymnasium vector environment as one behaviour, with an agent for each copy."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import optree
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from tf_policy_dists.spaces.observation_checks import IndexCheck, check_observation_space
from tf_policy_dists.training.envs import gymnasium_api as api
from tf_policy_dists.training.envs.autoreset import LastObservations, are_equal, autoreset_mode
from tf_policy_dists.training.envs.copies import refuse_shared_objects
from tf_policy_dists.training.envs.environment import Agents, Behavior, Environment, Steps
from tf_policy_dists.training.envs.gymnasium_environment import check_render_mode
from tf_policy_dists.training.envs.gymnasium_masks import (
    MASK_KEY,
    MASK_METHOD,
    MaskBatcher,
    MaskSource,
    copy_of_mask,
    find_mask_source,
    refuse_late_mask,
    without_mask,
)
from tf_policy_dists.training.envs.parameters import Samplers, VectorParameters
from tf_policy_dists.training.envs.wrappers import made_with, wrapper_layers

# Where SuperSuit, like Stable-Baselines3, gives the last observation of a copy that has reset.
_TERMINAL_KEY = "terminal_observation"


class GymnasiumVectorEnvironment(Environment):
    """The adapter for a vector environment, in any autoreset mode."""

    has_fixed_behaviors = True

    def __init__(self, envs: VectorEnv) -> None:
        self._envs, self._count = envs, envs.num_envs
        if isinstance(envs.unwrapped, SyncVectorEnv):
            refuse_shared_objects(envs.unwrapped.envs)
        spec = _spec_of_copy(envs.unwrapped)
        self.name = _name_of(envs.unwrapped) if spec is None else spec.id
        self.num_agents, self.made_with = envs.num_envs, made_with(spec)
        self.render_fps = envs.metadata.get("render_fps", self.render_fps)
        self._mode = autoreset_mode(envs)
        self._observation_space, action_space = _spaces_of_copy(envs)
        check_observation_space(self._observation_space)  # With the mask, which a remedy must keep.
        space = without_mask(self._observation_space)
        self.behaviors = {self.name: Behavior(space, action_space)}
        self._read_batch = api.observation_reader(space, (self._count,))
        self._read_one = api.observation_reader(space)
        self._check_indices = IndexCheck(space, self.name)
        self._actions = api.ActionWriter(action_space)
        self._masks = MaskBatcher(action_space, self.name)
        self._mask_source = MaskSource.NONE
        self._last_observations = LastObservations(envs, self.name, self._mode)
        self._everyone = self._deciding = list(range(self._count))
        self._samples: Any = None
        is_same_step = self._mode in (AutoresetMode.SAME_STEP, None)
        self._parameters = VectorParameters(wrapper_layers(envs), self.name, is_same_step)

    def reset(self, seed: int) -> Mapping[str, Steps]:
        self._parameters.restart(seed)
        self._last_observations.restart(seed)
        with _explaining_pipes(self._envs):
            observations, info = api.read_reset(self._unpacked(self._envs.reset(seed=seed)))
        first_info, has_method = self._info(info, 0), self._has_mask_method()
        self._mask_source = find_mask_source(self._observation_space, first_info, has_method)
        self._deciding = self._everyone
        masks = self._mask_rows(observations, info)
        return {self.name: Steps(self._deciding_agents(observations, np.zeros(self._count), masks))}

    def step(self, actions: Mapping[str, Any]) -> Mapping[str, Steps]:
        batch = self._action_batch(actions.get(self.name))
        with _explaining_pipes(self._envs):
            result = api.read_step(self._last_observations.step(batch))
        observations, info = result[0], result[4]
        rewards = api.read_numbers(result[1], "reward", self._count)
        terminated = api.read_numbers(result[2], "terminated", self._count) != 0
        is_over = terminated | (api.read_numbers(result[3], "truncated", self._count) != 0)
        masks = self._mask_rows(observations, info)
        ids = np.flatnonzero(is_over).tolist()
        self._last_observations.check_suspects(has_ending=bool(ids))
        were_deciding, self._deciding = self._deciding, self._everyone
        if not ids:
            return {self.name: Steps(self._deciding_agents(observations, rewards, masks))}

        if not set(ids) <= set(were_deciding):
            raise self._unknown_mode("ended an episode in the step that it should spend resetting")
        infos, truncated = [self._info(info, agent) for agent in ids], ~terminated[ids]
        has_new_parameters = self._parameters.assign(ids)
        if self._has_reset(infos):
            last, last_masks, infos = self._final_steps(ids, infos, observations, masks, truncated)
            needs_reset = has_new_parameters  # The reset inside the step had the old ones.
        else:
            last = api.take_rows(self._read_batch(observations), ids)
            last_masks = [masks[agent] for agent in ids]
            needs_reset = self._mode is AutoresetMode.DISABLED
            if not needs_reset:
                # The ended copies spend the next step resetting, and ignore that step's action.
                self._deciding = np.flatnonzero(~is_over).tolist()
        infos = api.copy_of_info(infos)
        self._check_indices(last, terminated=~truncated)
        if needs_reset:
            reset = self._envs.reset(options={"reset_mask": is_over.copy()})
            observations, info = api.read_reset(reset)
            fresh = self._mask_rows(observations, info)
            masks = [(fresh if is_over[i] else masks)[i] for i in self._everyone]
        ended = Agents(ids, last, rewards[ids], self._masks.for_ended(last_masks), truncated, infos)
        deciding = self._deciding_agents(observations, rewards, masks) if self._deciding else None
        return {self.name: Steps(deciding, ended)}

    def set_parameters(self, samplers: Samplers) -> None:
        self._parameters.replace(samplers)

    def close(self) -> None:
        self._envs.close()

    def render(self) -> np.ndarray:
        check_render_mode(self._envs.render_mode)
        return self._envs.render()[0]  # type: ignore[index,return-value]

    def _has_reset(self, infos: list[Any]) -> bool:
        """Whether the ended copies, which gave `infos`, have already begun their next episode."""
        # A simulator that gives final observations has reset already, whatever it declares.
        keys = api.FINAL_KEYS if self._mode is not None else (*api.FINAL_KEYS, _TERMINAL_KEY)
        if any(key in info for info in infos for key in keys):
            return True
        if self._mode is None:
            raise self._unknown_mode("declares no autoreset mode, and gives no info['final_obs']")
        return self._mode is AutoresetMode.SAME_STEP

    def _unknown_mode(self, finding: str) -> ValueError:
        return ValueError(
            f"{self.name} {finding}, so it is unknown when a copy resets. Set its "
            "metadata['autoreset_mode'] to gymnasium.vector.AutoresetMode.SAME_STEP if the step "
            "that ends an episode returns the next one's first observation, or else to NEXT_STEP."
        )

    def _unpacked(self, result: Any) -> Any:
        """SuperSuit's ProcConcatVec resets with a list of (index, info) for each process."""
        if (starts := getattr(self._envs, "idx_starts", None)) is None:
            return result
        observations, packed = result
        if all(isinstance(each, Mapping) for each in packed):
            return result
        pairs = zip(starts, packed, strict=False)
        infos = {start + index: info for start, part in pairs for index, info in part}
        return observations, [infos.get(agent, {}) for agent in self._everyone]

    def _action_batch(self, samples: Any) -> Any:
        """Every copy needs an action, so a copy that is resetting repeats its last one."""

        def updated(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            old[self._deciding] = new
            return old

        if len(self._deciding) == self._count:
            self._samples = optree.tree_map(np.array, samples)
        elif self._deciding:
            self._samples = optree.tree_map(updated, self._samples, samples)
        return self._actions.batch(self._samples, self._count)

    def _deciding_agents(self, observations: Any, rewards: np.ndarray, masks: Any) -> Agents:
        ids, batch = self._deciding, self._read_batch(observations)
        if len(ids) < self._count:
            batch, rewards, masks = api.take_rows(batch, ids), rewards[ids], [masks[i] for i in ids]
        self._check_indices(batch)
        has_masks = self._mask_source is not MaskSource.NONE
        return Agents(
            ids, batch, rewards, self._masks.for_deciding(masks, ids) if has_masks else None
        )

    def _final_steps(
        self, ids: list[int], infos: list[Any], batch: Any, next_masks: Any, truncated: np.ndarray
    ) -> tuple[Any, list[Any], list[Any]]:
        """Returns the last observations, masks and infos of copies that have already reset."""
        firsts, observations, masks, final_infos = self._read_batch(batch), [], [], []
        for agent, info, is_cut in zip(ids, infos, truncated, strict=True):
            keys = (*api.FINAL_KEYS, _TERMINAL_KEY)
            final = next((info[key] for key in keys if key in info), None)
            first = optree.tree_map(operator.itemgetter(agent), firsts)
            if final is None and is_cut:
                raise ValueError(
                    f"{self.name} resets in the same step, so for a truncated episode it must give "
                    "the last observation as info['final_obs']. The value is bootstrapped from it."
                )
            # Nothing is bootstrapped after termination, so there any observation will do.
            observations.append(self._read_one(first if final is None else final))
            final_info = info.get("final_info") or {}
            holder = final if self._mask_source is MaskSource.OBSERVATION else final_info
            masks.append(copy_of_mask((holder or {}).get(MASK_KEY)))
            final_infos.append(info if _TERMINAL_KEY in info else final_info)
            if is_cut:
                self._last_observations.check_truncation(final, batch, observations[-1], first)
                if masks[-1] is not None and are_equal(masks[-1], next_masks[agent]):
                    self._last_observations.check_by_replay()
        return api.stack(observations), masks, final_infos

    def _mask_rows(self, observations: Any, info: Any) -> Sequence[Any]:
        """Returns each copy's mask or None, in a list; or one array with a row for each copy."""
        if self._mask_source is MaskSource.NONE:
            for each in [info] if isinstance(info, Mapping) else info:
                refuse_late_mask(each)
            return [None] * self._count
        holder = observations if self._mask_source is MaskSource.OBSERVATION else info
        if self._mask_source is MaskSource.METHOD:
            if (method := self._own_mask_method()) is None:
                return list(map(copy_of_mask, self._envs.unwrapped.call(MASK_METHOD)))  # type: ignore[attr-defined]
            holder = {MASK_KEY: method()}
        if isinstance(holder, Mapping):
            holder = {key: holder[key] for key in (MASK_KEY, f"_{MASK_KEY}") if key in holder}
            mask = holder.get(MASK_KEY)
            is_batch = isinstance(mask, np.ndarray) and mask.ndim > 1 and len(mask) == self._count
            if is_batch and np.all(holder.get(f"_{MASK_KEY}", True)):
                return copy_of_mask(mask)
        return [copy_of_mask(self._info(holder, i).get(MASK_KEY)) for i in self._everyone]

    def _info(self, info: Any, agent: int) -> dict[str, Any]:
        return api.info_of_copy(info, agent, self._count)

    def _own_mask_method(self) -> Any:
        """A vectorised simulator, or a wrapper of one, may give all the masks in one call."""
        methods = (getattr(layer, MASK_METHOD, None) for layer in wrapper_layers(self._envs))
        return next(filter(None, methods), None)

    def _has_mask_method(self) -> bool:
        base: Any = self._envs.unwrapped
        if self._own_mask_method() is not None:
            return True
        return hasattr(base, "env_fns") and all(base.call("has_wrapper_attr", MASK_METHOD))


@contextlib.contextmanager
def _explaining_pipes(envs: VectorEnv) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (isinstance(envs.unwrapped, AsyncVectorEnv) and "pickle" in str(error)):
            raise
        raise ValueError(
            "A copy in the AsyncVectorEnv has something in its `info` or `spec` that can't be "
            f"sent between processes: {error}. Remove that, or pass the function that makes one "
            "copy, with subprocesses=True."
        ) from error


def _spaces_of_copy(envs: VectorEnv) -> tuple[Any, Any]:
    """One copy's observation and action space. SuperSuit has those in place of the batch's."""
    if hasattr(envs, "single_observation_space"):
        return envs.single_observation_space, envs.single_action_space
    if any(cls.__module__.startswith("supersuit.") for cls in type(envs.unwrapped).__mro__):
        if not all(isinstance(each, VectorEnv) for each in getattr(envs.unwrapped, "vec_envs", ())):
            raise TypeError(
                "SuperSuit's concat_vec_envs_v1 can't reset single Gymnasium environments. Use its "
                "gym_vec_env_v0, or pass the function that makes one copy."
            )
        return envs.observation_space, envs.action_space
    raise TypeError(
        f"The vector environment {type(envs.unwrapped).__name__} doesn't declare the spaces of one "
        "copy. Set its `single_observation_space` and `single_action_space`."
    )


def _spec_of_copy(base: Any) -> EnvSpec | None:
    if isinstance(base, SyncVectorEnv):
        return base.envs[0].spec
    if not isinstance(base, AsyncVectorEnv) or (base.spec and "wrappers" not in base.spec.kwargs):
        return base.spec
    if any(base.call("has_wrapper_attr", "func")):
        # The spec of a Transform wrapper holds its function. Sending that would end the process.
        with contextlib.closing(base.env_fns[0]()) as env:
            return env.spec
    with _explaining_pipes(base):
        return base.call("spec")[0]


def _name_of(base: Any) -> str:
    return type(base.envs[0].unwrapped if hasattr(base, "envs") else base).__name__
