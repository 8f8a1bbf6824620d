"""Gives environment parameters to Gymnasium environments, as attributes set before each reset."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from tf_policy_dists.training.settings.parameters import Constant, Sampler

Samplers = Mapping[str, Sampler]


class ParameterDraws:
    """Draws the parameters of one copy of an environment. Each has its own random stream."""

    def __init__(self) -> None:
        self._seed = self._index = 0
        self._streams: dict[tuple[str, int], np.random.Generator] = {}

    def restart(self, seed: int, index: int) -> None:
        """Restarts the streams of copy `index`, for a reset of all the copies with `seed`."""
        self._seed, self._index, self._streams = seed, index, {}

    def draw(self, name: str, sampler: Sampler, present: Any) -> float:
        """A value to replace `present`. A whole number stays an integer if `present` is one."""
        if (key := (name, sampler.seed)) not in self._streams:
            seed = self._seed if sampler.seed < 0 else sampler.seed
            self._streams[key] = np.random.default_rng([seed, self._index, *name.encode()])
        value = float(sampler.sample(self._streams[key]))
        return int(value) if isinstance(present, numbers.Integral) and value.is_integer() else value


def _missing_attribute(environment: str, name: str) -> ValueError:
    """The error for a parameter that an environment has no attribute for."""
    return ValueError(
        f"environment_parameters has {name!r}, but {environment} has no data attribute of that "
        "name. Correct the name, or create the attribute in the environment's __init__."
    )


class CopyParameters:
    """The parameters of one single environment.

    Attributes:
        first_seed: The seed of the first copy. Copy i is reset with `first_seed + i`.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        self._env, self._draws, self.first_seed = env, ParameterDraws(), 0
        self._samplers: Samplers = {}

    def replace(self, samplers: Samplers) -> None:
        """Takes the samplers for later resets, or raises if an attribute is missing."""
        env = self._env
        for name in samplers:
            if not env.has_wrapper_attr(name) or callable(env.get_wrapper_attr(name)):
                raise _missing_attribute(type(env.unwrapped).__name__, name)
        self._samplers = samplers

    def assign(self, seed: int | None) -> None:
        """Sets each attribute, ahead of a reset with `seed`."""
        if seed is not None:
            self._draws.restart(self.first_seed, seed - self.first_seed)
        for name, sampler in self._samplers.items():
            value = self._draws.draw(name, sampler, self._env.get_wrapper_attr(name))
            self._env.set_wrapper_attr(name, value)


class VectorParameters:
    """The parameters of a vector environment.

    Each is an attribute of every single environment inside. A vectorised simulator has none of
    those, and holds each parameter itself: as an array with an entry per copy, or as one number.

    Args:
        layers: The vector environment and all that it wraps, outermost first.
        name: The environment's name, for errors.
        resets_in_same_step: Whether a copy resets inside the step that ends its episode.
    """

    def __init__(self, layers: Sequence[Any], name: str, resets_in_same_step: bool) -> None:
        self._layers, self._base, self._name = layers, layers[-1], name
        self._resets_in_same_step = resets_in_same_step
        self._draws = [ParameterDraws() for _ in range(self._base.num_envs)]
        self._samplers: Samplers = {}
        self._in_copies: set[str] = set()

    def replace(self, samplers: Samplers) -> None:
        """Takes the samplers for later resets, or raises if one can't be applied."""
        has_copies = hasattr(self._base, "env_fns")
        for name, sampler in samplers.items():
            if has_copies and all(self._base.call("has_wrapper_attr", name)):
                self._in_copies.add(name)
                continue
            if (holder := self._holder(name)) is None or callable(getattr(holder, name)):
                raise _missing_attribute(self._name, name)
            is_per_copy = self._is_per_copy(getattr(holder, name))
            if not isinstance(sampler, Constant) and (self._resets_in_same_step or not is_per_copy):
                raise ValueError(
                    f"{self._name} can't take a new {name!r} for each episode. For that, the "
                    "attribute must be a NumPy array with an entry for each copy, and the "
                    "autoreset mode must be NEXT_STEP or DISABLED. Otherwise, use constants."
                )
        self._samplers = samplers

    def restart(self, seed: int) -> None:
        """Sets every copy's parameters, ahead of a reset with `seed`."""
        for index, draws in enumerate(self._draws):
            draws.restart(seed, index)
        self.assign(range(len(self._draws)))

    def assign(self, ids: Any) -> bool:
        """Sets the parameters of the copies `ids`. Returns whether a single environment changed."""
        has_changed = False
        for name, sampler in self._samplers.items():
            if name in self._in_copies:
                present = list(self._base.get_attr(name))
                values = self._drawn(name, sampler, present, ids)
                self._base.set_attr(name, values)
                has_changed |= not all(np.array_equal(present[i], values[i]) for i in ids)
            elif self._is_per_copy(present := getattr(holder := self._holder(name), name)):
                setattr(holder, name, np.array(self._drawn(name, sampler, list(present), ids)))
            else:
                setattr(holder, name, self._draws[0].draw(name, sampler, present))
        return has_changed

    def _drawn(self, name: str, sampler: Sampler, present: list[Any], ids: Sequence[int]) -> Any:
        values = present.copy()
        for index in ids:
            values[index] = self._draws[index].draw(name, sampler, present[index])
        return values

    def _holder(self, name: str) -> Any:
        return next((layer for layer in self._layers if hasattr(layer, name)), None)

    def _is_per_copy(self, value: Any) -> bool:
        return isinstance(value, np.ndarray) and value.shape == (len(self._draws),)
