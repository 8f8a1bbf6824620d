"""Gives environment parameters to Gymnasium environments, as attributes set before each reset."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from tf_policy_dists.training.settings.parameters import Constant, Sampler

Samplers = Mapping[str, Sampler]


class _Streams:
    """A random stream for each copy. Any number of them draw together, in a few NumPy calls.

    It stands in for the generator in `Sampler.sample`. NumPy's generators would need a Python loop
    over the copies, so this is SplitMix64.

    Attributes:
        rows: The streams that `uniform` and `normal` draw from, one number each.
    """

    def __init__(self, entropy: Sequence[int], copies: np.ndarray) -> None:
        key = np.random.SeedSequence(entropy).generate_state(1, np.uint64)
        self._states, self.rows = _mixed(key + copies.astype(np.uint64)), copies[:0]

    def uniform(self, low: Any, high: Any) -> np.ndarray:
        self._states[self.rows] += np.uint64(0x9E3779B97F4A7C15)
        return low + (high - low) * ((_mixed(self._states[self.rows]) >> 11) * 2.0**-53)

    def normal(self, mean: float, deviation: float) -> np.ndarray:
        radius = np.sqrt(-2 * np.log1p(-self.uniform(0, 1)))  # The Box-Muller transform.
        return mean + deviation * radius * np.cos(self.uniform(0, 2 * np.pi))


def _mixed(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


class _Draws:
    """The draws since a reset with `seed`. No copy's values depend on when the others draw."""

    def __init__(self, seed: int, copies: Sequence[int]) -> None:
        self._seed, self._copies = seed, np.array(copies)
        self._streams: dict[tuple[str, int], _Streams] = {}

    def draw(self, name: str, sampler: Sampler, rows: np.ndarray) -> np.ndarray:
        """The next value of a parameter, for each of these rows of `copies`."""
        if (key := (name, sampler.seed)) not in self._streams:
            seed = self._seed if sampler.seed < 0 else sampler.seed
            self._streams[key] = _Streams([seed, *name.encode()], self._copies)
        self._streams[key].rows = rows
        return np.full(len(rows), sampler.sample(self._streams[key]))  # type: ignore[arg-type]


def _like(present: Any, value: float) -> float:
    """`value` as a Python number. A whole number is an integer if `present` is one."""
    value = float(value)
    return int(value) if isinstance(present, numbers.Integral) and value.is_integer() else value


def _holder(layers: Sequence[Any], name: str, environment: str) -> Any:
    """The outermost of an environment's `layers` that has the attribute for a parameter."""
    holder = next((layer for layer in layers if hasattr(layer, name)), None)
    if holder is None or callable(getattr(holder, name)):
        raise ValueError(
            f"environment_parameters has {name!r}, but {environment} has no data attribute of that "
            "name. Correct the name, or create the attribute in the environment's __init__."
        )
    return holder


class CopyParameters:
    """The parameters of one Gymnasium environment, or of one unwrapped game."""

    def __init__(self, env: Any) -> None:
        self._layers = [env]
        while isinstance(self._layers[-1], gymnasium.Wrapper):
            self._layers.append(self._layers[-1].env)
        self._samplers: Samplers = {}

    def replace(self, samplers: Samplers) -> None:
        """Takes the samplers for later resets, or raises if an attribute is missing."""
        label = type(self._layers[-1]).__name__
        self._holders = {name: _holder(self._layers, name, label) for name in samplers}
        self._samplers = samplers

    def restart(self, seed: int, index: int) -> None:
        """Restarts the draws of copy `index`, for a reset of all the copies with `seed`."""
        self._draws = _Draws(seed, [index])

    def assign(self) -> None:
        """Sets each attribute, ahead of a reset."""
        for name, sampler in self._samplers.items():
            (value,) = self._draws.draw(name, sampler, np.arange(1))
            setattr(self._holders[name], name, _like(getattr(self._holders[name], name), value))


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
        self._samplers: Samplers = {}
        self._in_copies: set[str] = set()

    def replace(self, samplers: Samplers) -> None:
        """Takes the samplers for later resets, or raises if one can't be applied."""
        has_copies = hasattr(self._base, "env_fns")
        for name, sampler in samplers.items():
            if has_copies and all(self._base.call("has_wrapper_attr", name)):
                self._in_copies.add(name)
                continue
            is_per_copy = self._is_per_copy(getattr(_holder(self._layers, name, self._name), name))
            if not isinstance(sampler, Constant) and (self._resets_in_same_step or not is_per_copy):
                raise ValueError(
                    f"{self._name} can't take a new {name!r} for each episode. For that, the "
                    "attribute must be a NumPy array with an entry for each copy, and the "
                    "autoreset mode must be NEXT_STEP or DISABLED. Otherwise, use constants."
                )
        self._samplers = samplers

    def restart(self, seed: int) -> None:
        """Sets every copy's parameters, ahead of a reset with `seed`."""
        self._draws = _Draws(seed, range(self._base.num_envs))
        self.assign(np.arange(self._base.num_envs))

    def assign(self, ids: np.ndarray) -> bool:
        """Sets the parameters of the copies `ids`. Returns whether a single environment changed."""
        has_changed = False
        for name, sampler in self._samplers.items():
            values = self._draws.draw(name, sampler, ids)
            if name in self._in_copies:
                has_changed |= self._set_in_copies(name, ids, values)
            else:
                self._set_in_simulator(name, ids, values)
        return has_changed

    def _set_in_copies(self, name: str, ids: np.ndarray, values: np.ndarray) -> bool:
        present = list(self._base.get_attr(name))
        has_changed = False
        for index, value in zip(ids, values, strict=True):
            has_changed |= not np.array_equal(present[index], value)
            present[index] = _like(present[index], value)
        if has_changed:
            self._base.set_attr(name, present)
        return has_changed

    def _set_in_simulator(self, name: str, ids: np.ndarray, values: np.ndarray) -> None:
        present = getattr(holder := _holder(self._layers, name, self._name), name)
        if not self._is_per_copy(present):
            if not np.array_equal(present, values[0]):
                setattr(holder, name, _like(present, values[0]))
        elif (present[ids] != values).any():
            stays_whole = present.dtype.kind in "iu" and not (values % 1).any()
            updated = present.astype(int if stays_whole else float)
            updated[ids] = values
            setattr(holder, name, updated)

    def _is_per_copy(self, value: Any) -> bool:
        return isinstance(value, np.ndarray) and value.shape == (self._base.num_envs,)
