"""Orders the parts of a dict or tuple, and matches nested values to those parts."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self


@dataclasses.dataclass(frozen=True)
class Nesting:
    """One level of a dict or tuple. A dict's parts are in sorted order, as in `tf.nest`.

    Attributes:
        keys: The dict's keys, or the tuple's positions.
    """

    keys: tuple[Any, ...]

    @classmethod
    def of(cls, parts: Any, name: str) -> Self:
        """The nesting of `parts`. `name` is what error messages call that argument."""
        if not isinstance(parts, Mapping | list | tuple):
            raise TypeError(f"`{name}` must be a dict or a tuple. Received: {parts!r}.")
        if not parts:
            raise ValueError(f"`{name}` must hold at least one part. Received: {parts!r}.")
        if not isinstance(parts, Mapping):
            return cls(tuple(range(len(parts))))
        if not all(isinstance(key, str) for key in parts):
            raise TypeError(
                f"The keys of `{name}` must be strings, since they name tensors in saved models. "
                f"Received: {list(parts)}. Convert them, or use a tuple."
            )
        return cls(tuple(sorted(parts)))

    @property
    def is_dict(self) -> bool:
        """Whether the parts have names, not positions."""
        return isinstance(self.keys[0], str)

    def pack(self, values: Iterable[Any]) -> Any:
        """A plain dict or tuple of `values`, which are in the parts' order."""
        return dict(zip(self.keys, values, strict=True)) if self.is_dict else tuple(values)

    def unpack(self, value: Any, name: str, optional: bool = False) -> list[Any]:
        """The entries of `value` in the parts' order. If `optional`, absent ones are None."""
        if value is None and optional:
            return [None] * len(self.keys)
        if self.is_dict and isinstance(value, Mapping):
            if value.keys() <= set(self.keys) and (optional or len(value) == len(self.keys)):
                return [value.get(key) for key in self.keys]
        elif not self.is_dict and isinstance(value, list | tuple) and len(value) == len(self.keys):
            return list(value)
        raise ValueError(
            f"`{name}` must be nested like the action space: {self}. "
            f"Received {_describe_nesting(value)}."
        )

    def __str__(self) -> str:
        return _describe_nesting(self.pack(self.keys))


def map_like(function: Callable[[Any, Any], Any], value: Any, like: Any, name: str) -> Any:
    """Calls `function` on each array of `like`, after the part of `value` that is nested with it.

    Unlike in `tf.nest`, a list of numbers in `value` may stand for an array.
    """
    if not isinstance(like, Mapping | tuple):
        return function(value, like)
    nesting = Nesting.of(like, name)
    pairs = zip(nesting.unpack(value, name), nesting.unpack(like, name), strict=True)
    return nesting.pack(map_like(function, *pair, name) for pair in pairs)


def _describe_nesting(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of length {len(value)}"
    return f"one array of shape {value.shape}" if hasattr(value, "shape") else repr(value)
