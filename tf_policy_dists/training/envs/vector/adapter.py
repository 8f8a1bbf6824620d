"""Presents a Gymnasium vector environment as one behaviour, with an agent for each copy."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import optree
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from tf_policy_dists.spaces.observation_checks import IndexCheck, check_observation_space
from tf_policy_dists.training.envs import gymnasium_api as api
from tf_policy_dists.training.envs.action_masks import (
    MASK_KEY,
    MASK_METHOD,
    MaskBatcher,
    MaskSource,
    copy_of_mask,
    find_mask_source,
    refuse_late_mask,
    without_mask,
)
from tf_policy_dists.training.envs.copies import refuse_shared_objects
from tf_policy_dists.training.envs.environment import (
    Agents,
    Behavior,
    Environment,
    Steps,
    take_rows,
)
from tf_policy_dists.training.envs.gymnasium_api import check_render_mode
from tf_policy_dists.training.envs.parameters import Samplers, VectorParameters
from tf_policy_dists.training.envs.vector.autoreset import (
    LastObservations,
    autoreset_mode,
    equal_rows,
)
from tf_policy_dists.training.envs.vector.infos import CopyInfos
from tf_policy_dists.training.envs.vector.libraries import (
    explaining_pipes,
    name_and_problem,
    reset_all,
    spaces_of_copy,
)
from tf_policy_dists.training.envs.wrappers import wrapper_layers

# Where SuperSuit, like Stable-Baselines3, gives the last observation of a copy that has reset.
_TERMINAL_KEY = "terminal_observation"


class GymnasiumVectorEnvironment(Environment):
    """The adapter for a vector environment, in any autoreset mode."""

    has_fixed_behaviors = True

    def __init__(self, envs: VectorEnv) -> None:
        self._envs, self._count = envs, envs.num_envs
        if isinstance(envs.unwrapped, SyncVectorEnv):
            refuse_shared_objects(envs.unwrapped.envs)
        self.name, self.made_with = name_and_problem(envs)
        self.num_agents = envs.num_envs
        self.render_fps = envs.metadata.get("render_fps", self.render_fps)
        self._mode = autoreset_mode(envs)
        self._observation_space, action_space = spaces_of_copy(envs)
        check_observation_space(self._observation_space)  # With the mask, which a remedy must keep.
        space = without_mask(self._observation_space)
        self.behaviors = {self.name: Behavior(space, action_space)}
        self._reader = functools.cache(lambda *rows: api.observation_reader(space, rows))
        self._check_indices = IndexCheck(space, self.name)
        self._actions = api.ActionWriter(action_space)
        self._masks = MaskBatcher(action_space, self.name)
        self._mask_source = MaskSource.NONE
        self._last_observations = LastObservations(envs, self.name, self._mode)
        self._everyone = self._deciding = np.arange(self._count)
        self._is_resetting = np.zeros(self._count, bool)
        self._samples: Any = None
        is_same_step = self._mode in (AutoresetMode.SAME_STEP, None)
        self._parameters = VectorParameters(wrapper_layers(envs), self.name, is_same_step)

    def reset(self, seed: int) -> Mapping[str, Steps]:
        self._parameters.restart(seed)
        self._last_observations.restart(seed)
        with explaining_pipes(self._envs):
            observations, info = api.read_reset(reset_all(self._envs, seed))
        first_info, has_method = self._infos(info, self._everyone)[0], self._has_mask_method()
        self._mask_source = find_mask_source(self._observation_space, first_info, has_method)
        self._deciding, self._is_resetting[:] = self._everyone, False
        mask = self._mask(self._mask_holder(observations, info))
        batch = self._reader(self._count)(observations)
        return {self.name: Steps(self._deciding_agents(batch, np.zeros(self._count), mask))}

    def step(self, actions: Mapping[str, Any]) -> Mapping[str, Steps]:
        action_batch, count = self._action_batch(actions.get(self.name)), self._count
        with explaining_pipes(self._envs):
            given, *numbers, info = api.read_step(self._last_observations.step(action_batch))
        names = ("reward", "terminated", "truncated")
        rewards, terminated, truncated = map(api.read_numbers, numbers, names, [count] * 3)
        is_over = np.logical_or(terminated, truncated)
        batch, holder = self._reader(count)(given), self._mask_holder(given, info)
        ids = np.flatnonzero(is_over)
        self._last_observations.check_suspects(has_ending=len(ids) > 0)
        if self._is_resetting[ids].any():
            raise self._unknown_mode("ended an episode in the step that it should spend resetting")
        self._deciding, self._is_resetting[:] = self._everyone, False
        if not len(ids):
            return {self.name: Steps(self._deciding_agents(batch, rewards, self._mask(holder)))}

        infos, is_cut = self._infos(info, ids), terminated[ids] == 0
        last, last_mask = take_rows(batch, ids), self._mask(holder, ids, has_ended=True)
        needs_reset = self._parameters.assign(ids)  # A reset inside the step had the old ones.
        if self._has_reset(infos):
            last, last_mask, infos = self._final_steps(infos, given, last, last_mask, is_cut)
        elif self._mode is AutoresetMode.DISABLED:
            needs_reset = True
        else:
            # The ended copies spend the next step resetting, and ignore that step's action.
            self._deciding, self._is_resetting[:] = np.flatnonzero(~is_over), is_over
            needs_reset = False
        self._check_indices(last, terminated=~is_cut)
        infos = infos.copied()
        if needs_reset:
            batch, mask = self._reset_copies(is_over, holder)
        else:
            mask = self._mask(holder, self._deciding)
        ended = Agents(ids, last, rewards[ids], last_mask, is_cut, infos)
        return {self.name: Steps(self._deciding_agents(batch, rewards, mask), ended)}

    def set_parameters(self, samplers: Samplers) -> None:
        self._parameters.replace(samplers)

    def close(self) -> None:
        self._envs.close()

    def render(self) -> np.ndarray:
        check_render_mode(self._envs.render_mode)
        return self._envs.render()[0]  # type: ignore[index,return-value]

    def _has_reset(self, infos: CopyInfos) -> bool:
        """Whether the ended copies, which gave `infos`, have already begun their next episode."""
        # A simulator that gives final observations has reset already, whatever it declares.
        keys = api.FINAL_KEYS if self._mode is not None else (*api.FINAL_KEYS, _TERMINAL_KEY)
        if any(infos.have(key).any() for key in keys):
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

    def _action_batch(self, samples: Any) -> Any:
        """Every copy needs an action, so a copy that is resetting repeats its last one."""

        def updated(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            old[self._deciding] = new
            return old

        if len(self._deciding) == self._count:
            self._samples = optree.tree_map(np.array, samples)
        elif len(self._deciding):
            self._samples = optree.tree_map(updated, self._samples, samples)
        return self._actions.batch(self._samples, self._count)

    def _deciding_agents(self, batch: Any, rewards: np.ndarray, mask: Any) -> Agents | None:
        """`batch` and `rewards` are of all the copies, and `mask` is of the deciding ones."""
        if not len(ids := self._deciding):
            return None
        if len(ids) < self._count:
            batch, rewards = take_rows(batch, ids), rewards[ids]
        self._check_indices(batch)
        return Agents(ids, batch, rewards, mask)

    def _reset_copies(self, is_over: np.ndarray, holder: Any) -> tuple[Any, Any]:
        """Resets the ended copies, and returns every copy's observation and mask."""
        # The info of a partial reset has nothing on the other copies.
        ids, others = np.flatnonzero(is_over), np.flatnonzero(~is_over)
        kept = self._mask(holder, others)
        given, info = api.read_reset(self._envs.reset(options={"reset_mask": is_over.copy()}))
        mask = self._mask(self._mask_holder(given, info), ids)
        if kept is not None:
            order = np.concatenate([others, ids]).argsort()
            mask = optree.tree_map(lambda *parts: np.concatenate(parts)[order], kept, mask)
        return self._reader(self._count)(given), mask

    def _final_steps(
        self, infos: CopyInfos, given: Any, first: Any, first_mask: Any, is_cut: np.ndarray
    ) -> tuple[Any, Any, CopyInfos]:
        """Returns the last observations, mask and infos of copies that have already reset.

        Args:
            infos, first, first_mask, is_cut: Of those copies. `first` starts their next episodes.
            given: The step's observations, in the environment's own arrays.
        """
        keys = (*api.FINAL_KEYS, _TERMINAL_KEY)
        key = next((key for key in keys if infos.have(key).any()), keys[0])
        if (column := infos.column(key)) is not None:
            last = self._reader(len(infos))(column)
        else:
            last = self._stacked_finals(infos.values(key), first, is_cut)
        final_infos = infos.within("final_info")
        holder = infos.within(key) if self._mask_source is MaskSource.OBSERVATION else final_infos
        mask = None if self._mask_source is MaskSource.NONE else self._mask_in(holder, True)
        if len(cuts := np.flatnonzero(is_cut)):
            (final,) = infos.take(cuts[-1:]).values(key)
            self._last_observations.check_truncation(final, given, *take_rows((last, first), cuts))
            has_both = mask is not None and first_mask is not None
            if has_both and equal_rows(mask, first_mask)[:, cuts].all(axis=0).any():
                self._last_observations.check_by_replay()
        return last, mask, infos if key == _TERMINAL_KEY else final_infos

    def _stacked_finals(self, finals: list[Any], first: Any, is_cut: np.ndarray) -> Any:
        """Joins last observations that came one by one, as from Gymnasium's own vectors."""
        for row, final in enumerate(finals):
            if final is None and is_cut[row]:
                raise ValueError(
                    f"{self.name} resets in the same step, so for a truncated episode it must give "
                    "the last observation as info['final_obs']. The value is bootstrapped from it."
                )
            if final is None:  # Nothing is bootstrapped after termination, so any will do.
                finals[row] = optree.tree_map(operator.itemgetter(row), first)
        return api.stack(list(map(self._reader(), finals)))

    def _mask_holder(self, observations: Any, info: Any) -> Any:
        """What holds this step's masks, in the layout of a vector environment's info."""
        if self._mask_source is MaskSource.NONE:
            for each in [info] if isinstance(info, Mapping) else info:
                refuse_late_mask(each)
            return None
        holder = observations if self._mask_source is MaskSource.OBSERVATION else info
        if self._mask_source is MaskSource.METHOD:
            base: Any = self._envs.unwrapped
            method = self._own_mask_method()
            holder = {MASK_KEY: list(base.call(MASK_METHOD)) if method is None else method()}
        if isinstance(holder, Mapping) and self._is_by_copy(mask := holder.get(MASK_KEY)):
            return {**holder, MASK_KEY: list(mask)}  # type: ignore[arg-type]
        return holder

    def _is_by_copy(self, mask: Any) -> bool:
        """Whether `mask` is a tuple of each copy's mask, as from `call`, not of batched parts."""
        if not (isinstance(mask, tuple) and len(mask) == self._count):
            return False
        shapes = map(np.shape, optree.tree_leaves(mask))  # type: ignore[arg-type]
        return not all(len(shape) > 1 and shape[0] == self._count for shape in shapes)

    def _mask(self, holder: Any, ids: np.ndarray | None = None, has_ended: bool = False) -> Any:
        """The `action_mask` of the copies `ids`, by default all."""
        ids = self._everyone if ids is None else ids
        if holder is None or not len(ids):
            return None
        return self._mask_in(self._infos(holder, ids), has_ended)

    def _mask_in(self, holder: CopyInfos, has_ended: bool) -> Any:
        batch = holder.column(MASK_KEY)
        if batch is not None and all(x.ndim > 1 for x in optree.tree_leaves(batch)):
            return self._masks.for_head(batch)
        rows = list(map(copy_of_mask, holder.values(MASK_KEY)))
        return (
            self._masks.for_ended(rows) if has_ended else self._masks.for_deciding(rows, holder.ids)
        )

    def _infos(self, info: Any, ids: np.ndarray) -> CopyInfos:
        return CopyInfos(info, ids, self._count)

    def _own_mask_method(self) -> Any:
        """A vectorised simulator, or a wrapper of one, may give all the masks in one call."""
        methods = (getattr(layer, MASK_METHOD, None) for layer in wrapper_layers(self._envs))
        return next(filter(None, methods), None)

    def _has_mask_method(self) -> bool:
        base: Any = self._envs.unwrapped
        if self._own_mask_method() is not None:
            return True
        return hasattr(base, "env_fns") and all(base.call("has_wrapper_attr", MASK_METHOD))
