"""When a vector environment resets a copy, and whether that destroys the last observation.

In the mode SAME_STEP, a copy resets inside the step that ends its episode, and the last observation
comes in `info`. Gymnasium doesn't copy it first, so an environment that reuses one array overwrites
it. The value of a truncated episode would then be bootstrapped from the next episode's start.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
import optree
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
)
from gymnasium.vector.utils import batch_space, iterate

from tf_policy_dists.training.envs.action_masks import MASK_KEY, MASK_METHOD, mask_of_method
from tf_policy_dists.training.envs.gymnasium_api import copy_of_info
from tf_policy_dists.training.envs.wrappers import wrapper_layers

logger = logging.getLogger(__name__)

_MOST_REPLAYED_STEPS = 1000
_TRUNCATIONS_BEYOND_CHANCE = 16


def autoreset_mode(envs: VectorEnv) -> AutoresetMode | None:
    """The mode of `envs`, or None if it declares none."""
    base = envs.unwrapped
    declared = base.metadata.get("autoreset_mode")
    # Before Gymnasium 1.4, `metadata` is shared by every vector of one class of environment, and
    # holds the mode of the newest. The attribute is each vector's own.
    mode = getattr(base, "autoreset_mode", declared)
    if (outer := envs.metadata.get("autoreset_mode", declared)) != declared:
        return AutoresetMode(outer)  # A wrapper has changed the mode.
    return None if mode is None else AutoresetMode(mode)


class LastObservations:
    """Steps a vector environment so that its last observations are right, or else raises.

    The copies of a SyncVectorEnv are within reach, so their results are copied in time. For any
    other, a last observation that equals the next first one is suspect. It may also be right, as
    in a cycle, so only proof of an overwritten array is an error.
    """

    def __init__(self, envs: VectorEnv, name: str, mode: AutoresetMode | None) -> None:
        self._envs, self._base, self._name = envs, envs.unwrapped, name
        # Stand-ins for a SyncVectorEnv's copies, used only during `step`, as it is the user's.
        self._copying: list[Any] | None = None
        self._needs_replay = False
        if mode is AutoresetMode.SAME_STEP:
            if isinstance(self._base, SyncVectorEnv):
                self._copying = list(map(_CopiesLastStep, self._base.envs))
            self._needs_replay = isinstance(self._base, AsyncVectorEnv)
        # Gymnasium's own two are settled by the above. Any other simulator can only be watched.
        self._can_be_watched = not isinstance(self._base, SyncVectorEnv | AsyncVectorEnv)
        # The parts that have once been seen to survive a reset, by their position.
        self._sound_parts: set[int] = set()
        self._truncations = 0
        self._partial_wrapper = next(filter(_skips_last_observations, wrapper_layers(envs)), None)

    def restart(self, seed: int) -> None:
        self._seed = seed
        self._first_actions: list[Any] = []
        # Parts of last observations, by position: the environment's own array, and its values.
        self._suspects: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def step(self, actions: Any) -> Any:
        if self._needs_replay and len(self._first_actions) < _MOST_REPLAYED_STEPS:
            space = batch_space(self._envs.single_action_space, self._envs.num_envs)
            self._first_actions.append(copy.deepcopy(next(iter(iterate(space, actions)))))
        if self._copying is None:
            return self._envs.step(actions)
        base: Any = self._base
        originals, base.envs = base.envs, self._copying
        try:
            return self._envs.step(actions)
        finally:
            base.envs = originals

    def check_truncation(self, given: Any, batch: Any, last: Any, first: Any) -> None:
        """Checks the last observations of the truncated copies.

        Args:
            given, batch: One of those, and the step's batch, in the environment's own arrays.
            last, first: Batches of those observations and of the next ones.
        """
        if self._partial_wrapper is not None:
            raise ValueError(
                f"{self._name} resets in the same step, and {type(self._partial_wrapper).__name__} "
                "doesn't transform the last observation of a truncated episode. Wrap each copy "
                "instead, or use AutoresetMode.NEXT_STEP."
            )
        paths, parts, _ = optree.tree_flatten_with_path(last)
        is_repeated = equal_rows(last, first)
        if is_repeated.any():
            self.check_by_replay()
        if not self._can_be_watched:
            return
        for position, path in enumerate(paths):
            if not is_repeated[position].all():
                self._sound_parts.add(position)
                self._suspects.pop(position, None)
            elif position not in self._sound_parts:
                part = np.asarray(functools.reduce(operator.getitem, path, given))
                if any(np.shares_memory(part, each) for each in _arrays(batch)):
                    raise self._overwritten()
                self._suspects[position] = part, part.copy()
        before, self._truncations = self._truncations, self._truncations + len(parts[0])
        is_due = before < _TRUNCATIONS_BEYOND_CHANCE <= self._truncations
        if is_due and len(self._sound_parts) < len(parts):
            finding = (
                f"In {self._name}, all or part of each episode's last observation equals the next "
                "episode's first. If the reset overwrites a reused array, values are bootstrapped "
                "from the wrong state."
            )
            if hasattr(self._base, "procs"):  # SuperSuit's arrays are then in other processes.
                raise ValueError(f"{finding} Pass the PettingZoo game itself, or use num_cpus=0.")
            logger.warning("%s Copy the last observation before the reset.", finding)

    def check_by_replay(self) -> None:
        """Tests an AsyncVectorEnv, once. Its copies' arrays are in other processes."""
        if self._needs_replay:
            self._needs_replay = False
            make = self._base.env_fns[0]  # type: ignore[attr-defined]
            if _is_overwritten_in_replay(make, self._seed, self._first_actions):
                raise self._overwritten()

    def check_suspects(self, has_ending: bool) -> None:
        """Raises if a step has changed an earlier last observation, which is then a live array."""
        if has_ending:
            self._suspects.clear()  # The environment may reuse an array for last observations.
        elif any(not np.array_equal(*pair) for pair in self._suspects.values()):
            raise self._overwritten()

    def _overwritten(self) -> ValueError:
        return ValueError(
            f"{self._name} reuses an array for its observations or masks, and resets in the same "
            "step, which overwrites the last observation of a truncated episode. Return a copy "
            "of the array, use AutoresetMode.NEXT_STEP, or pass the function that makes one copy."
        )


class _CopiesLastStep(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation, info = copy.deepcopy(observation), copy_of_info(info)
            if MASK_KEY not in info and self.env.has_wrapper_attr(MASK_METHOD):
                info[MASK_KEY] = mask_of_method(self.env)
        return observation, reward, terminated, truncated, info


def _skips_last_observations(layer: Any) -> bool:
    """Whether a vector wrapper transforms observations, but not those in `info`."""
    if not isinstance(layer, VectorObservationWrapper):
        return False
    # Gymnasium's own transform both only if they read SAME_STEP in the metadata when they are made.
    mode = getattr(layer, "autoreset_mode", AutoresetMode.SAME_STEP)
    return type(layer).step is VectorObservationWrapper.step or mode is not AutoresetMode.SAME_STEP


def _arrays(data: Any) -> list[np.ndarray]:
    return [leaf for leaf in optree.tree_leaves(data) if isinstance(leaf, np.ndarray)]


def _is_overwritten_in_replay(
    make: Callable[[], gymnasium.Env], seed: int, actions: Sequence[Any]
) -> bool:
    """Plays a copy's first episode again in this process, and sees what a reset does to its end."""
    with contextlib.closing(make()) as env:
        env.reset(seed=seed)
        given = []  # The environment's own arrays, each with the values that it held at its step.
        for action in actions:
            observation, _, terminated, truncated, info = env.step(action)
            given += [(array, array.copy()) for array in _arrays(_parts(observation, info))]
            if terminated or truncated:
                break
        last = copy.deepcopy(_parts(observation, info))
        first = _arrays(_parts(*env.reset()))
        # An episode that ends where the next starts hides the overwriting, but earlier steps don't.
        return not _are_equal(last, _parts(observation, info)) or any(
            np.shares_memory(array, reused) and not np.array_equal(array, values)
            for array, values in given
            for reused in first
        )


def _parts(observation: Any, info: Any) -> Any:
    return observation, (info or {}).get(MASK_KEY)


def equal_rows(first: Any, second: Any) -> np.ndarray:
    """Bools [parts, rows]: where two nests of batches are equal."""
    pairs = zip(optree.tree_leaves(first), optree.tree_leaves(second), strict=True)
    return np.array([(x == y).reshape(len(x), -1).all(axis=1) for x, y in pairs])


def _are_equal(first: Any, second: Any) -> bool:
    return all(map(np.array_equal, optree.tree_leaves(first), optree.tree_leaves(second)))
