"""The one place that checks and converts what Gymnasium's `reset` and `step` return and take.

Hand-written environments and simulators bend that API: a reward of shape (1,), flags that are
integers, a list or a tensor for an array. Whatever has one clear meaning is converted, and
anything else is an error. Arrays are always copied, because an environment may reuse its own.
"""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import optree
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space, iterate

from tf_policy_dists.acting.actions import action_decoder
from tf_policy_dists.spaces.description import describe_space, parts_of
from tf_policy_dists.spaces.observation_checks import check_observation_space

Reader = Callable[[Any], Any]

# Gymnasium's key for the last observation of a copy that has already reset, and its former name.
FINAL_KEYS = ("final_obs", "final_observation")
# Not unions written in place, which Python would build again at every step.
_SEQUENCES, _SCALARS = (tuple, list), (float, int, np.floating, np.integer, np.bool_)


def read_reset(result: Any) -> tuple[Any, Any]:
    """Returns the observation and info in the result of `reset`."""
    if not (isinstance(result, _SEQUENCES) and len(result) == 2 and _is_info(result[1])):
        raise ValueError(
            f"`reset` must return (observation, info), but returned {reprlib.repr(result)}. "
            "If there is no info, return {} for it."
        )
    return result[0], result[1] or {}


def read_step(result: Any) -> tuple[Any, Any, Any, Any, Any]:
    """Returns the observation, reward, terminated, truncated and info in the result of `step`."""
    if not (isinstance(result, _SEQUENCES) and len(result) == 5 and _is_info(result[4])):
        raise ValueError(
            "`step` must return (observation, reward, terminated, truncated, info), but returned "
            f"{reprlib.repr(result)}. In place of the old Gym API's `done`, return two flags."
        )
    return result[0], result[1], result[2], result[3], result[4] or {}


def _is_info(value: Any) -> bool:
    if type(value) is dict or value is None:
        return True
    # A vector environment may give a dict for each copy.
    return all(
        isinstance(x, Mapping) for x in (value if isinstance(value, _SEQUENCES) else [value])
    )


def read_number(value: Any, name: str) -> float:
    """Returns one copy's reward or flag as a Python number."""
    return float(value) if isinstance(value, _SCALARS) else read_numbers(value, name, 1).item()


def read_numbers(values: Any, name: str, count: int) -> np.ndarray:
    """Returns the rewards or flags of `count` copies, as floats [count]. One value is for all."""
    array = numeric(values, name).astype(float)
    if array.ndim == 0:
        return np.full(count, array)
    if array.size != count:
        raise ValueError(
            f"`{name}` must be one number for each copy of the environment, {count} in all, but "
            f"has shape {array.shape}."
        )
    return array.reshape(count)


def observation_reader(space: Space, leading: tuple[int, ...] = ()) -> Reader:
    """Returns a function that copies an observation into arrays of its space's shapes and dtypes.

    Args:
        space: The space of one observation. Keys that a Dict doesn't declare are dropped.
        leading: () for one observation, or (n,) for a batch.
    """
    check_observation_space(space)
    return _reader(space, leading, "observation")


def _reader(space: Any, leading: tuple[int, ...], name: str) -> Reader:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return _array_reader((*leading, *space.shape), space.dtype, name)
    is_dict = isinstance(space, spaces.Dict)
    keys: list[Any] = list(space.keys() if isinstance(space, spaces.Dict) else range(len(space)))
    readers = [_reader(space[key], leading, f"{name}[{key!r}]") for key in keys]

    def read(value: Any) -> Any:
        try:
            parts = [value[key] for key in keys] if is_dict else list(value)
        except (LookupError, TypeError):
            parts = []
        if len(parts) != len(keys):
            rule = f"a dict with the keys {keys}" if is_dict else f"a tuple of {len(keys)} parts"
            raise ValueError(
                f"`{name}` must be {rule}, as its space declares, but is {reprlib.repr(value)}."
            )
        arrays = [reader(part) for reader, part in zip(readers, parts, strict=True)]
        return dict(zip(keys, arrays, strict=True)) if is_dict else tuple(arrays)

    return read


def _array_reader(shape: tuple[int, ...], dtype: np.dtype, name: str) -> Reader:
    squeezed_shape = tuple(size for size in shape if size != 1)

    def read(value: Any) -> np.ndarray:
        if type(value) is np.ndarray and value.shape == shape and value.dtype == dtype:
            return value.copy()
        array = numeric(value, name)
        if array.shape != shape and array.squeeze().shape != squeezed_shape:
            raise ValueError(
                f"`{name}` must have shape {shape}, as its space declares, but has shape "
                f"{array.shape}. Correct the observation or the space."
            )
        if dtype.kind == "f" or array.dtype == dtype:
            return array.astype(dtype).reshape(shape)
        with np.errstate(invalid="ignore"):
            converted = array.astype(dtype)
        if (changed := converted != array).any():
            raise ValueError(
                f"`{name}` holds {array[changed].flat[0]}, which doesn't fit {dtype}, the dtype "
                "that its space declares. Correct the observation or the space."
            )
        return converted.reshape(shape)

    return read


def numeric(value: Any, name: str) -> np.ndarray:
    """Returns `value` as an array of numbers or bools, which may share its memory."""
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = np.array(array.tolist())
    except (ValueError, TypeError, RuntimeError) as error:  # Ragged, or a tensor on a GPU.
        raise ValueError(f"`{name}` can't be made a NumPy array: {error}") from error
    if array.dtype.kind not in "biuf":
        raise ValueError(f"`{name}` must be numeric, but is {reprlib.repr(value)}.")
    return array


def stack(rows: Sequence[Any]) -> Any:
    """Joins the nested arrays of several copies into nested batches."""
    if isinstance(rows[0], np.ndarray):
        return np.array(rows)
    return optree.tree_map(lambda *parts: np.array(parts), *rows)


def copy_of_info(info: Any) -> Any:
    """Copies the containers and arrays in `info`, which the next reset may overwrite."""
    if isinstance(info, Mapping):
        return {key: copy_of_info(value) for key, value in info.items()}
    if type(info) in (list, tuple):
        return type(info)(map(copy_of_info, info))
    return info.copy() if isinstance(info, np.ndarray) else info


def check_render_mode(render_mode: str | None) -> None:
    """Raises unless an environment with this `render_mode` returns its frames."""
    if render_mode != "rgb_array":
        raise ValueError('To record a video, make the environment with render_mode="rgb_array".')


class ActionWriter:
    """Turns a head's samples into actions with the shapes and dtypes that `step` expects."""

    def __init__(self, space: Space) -> None:
        dict(parts_of(space, "action_space"))  # Raises for a space that no head supports.
        self._is_array = space.shape is not None
        self._paths: dict[str, tuple[Any, ...]] = {}
        self._decode = action_decoder(describe_space(space), self._names(space, ()))
        self._batch_space = functools.cache(functools.partial(batch_space, space))

    def batch(self, samples: Any, count: int) -> Any:
        """Returns the actions of `count` copies, as a vector environment takes them."""
        arrays = {}
        for name, path in self._paths.items():
            part = samples
            for key in path:
                part = part[key]
            arrays[name] = np.array(part)  # A copy: an environment may clip its action in place.
        return self._decode(arrays, (count,), ())

    def members(self, samples: Any, count: int) -> Sequence[Any]:
        """Returns the actions of `count` copies, one by one."""
        if self._is_array:
            return self._decode(dict.fromkeys(self._paths, np.array(samples)), (count,), ())
        return list(iterate(self._batch_space(count), self.batch(samples, count)))

    def _names(self, space: Any, path: tuple[Any, ...]) -> Any:
        """Names each array of a head's sample, and records the path to it."""
        if isinstance(space, spaces.Dict):
            return {key: self._names(part, (*path, key)) for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return [self._names(part, (*path, index)) for index, part in enumerate(space)]
        if isinstance(space, spaces.OneOf):  # The choice, and a sample of every alternative.
            return self._names(spaces.Tuple([spaces.Discrete(1), spaces.Tuple(space.spaces)]), path)
        self._paths[repr(path)] = path
        return repr(path)
