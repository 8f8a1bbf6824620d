"""Reads the `info` of a vector environment by column, so that no loop runs over its copies.

Gymnasium batches each key as an array with a row for each copy, and marks the copies that gave
"key" in the bools "_key". Other simulators leave out the marks, or give a list of dicts.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tf_policy_dists.training.envs.gymnasium_api import copy_of_info


class CopyInfos(Sequence[Mapping[str, Any]]):
    """The infos of the copies `ids`, out of `count`. A copy's dict is made only when asked for."""

    def __init__(self, info: Any, ids: np.ndarray, count: int) -> None:
        self._info = info if isinstance(info, Mapping) else list(info)
        self.ids, self._count = ids, count

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: Any) -> Any:
        return _row_of_info(self._info, self.ids[index], self._count)

    def copied(self) -> CopyInfos:
        """The same infos, in arrays that the environment can't overwrite."""
        return CopyInfos(self._copied(self._info), np.arange(len(self)), len(self))

    def take(self, rows: np.ndarray) -> CopyInfos:
        return CopyInfos(self._info, self.ids[rows], self._count)

    def have(self, key: str) -> np.ndarray:
        """Bools: whether each copy gave `key`."""
        if isinstance(self._info, Mapping):
            return _marks(self._info, key, self.ids) & (key in self._info)
        return np.array([key in self._info[id_] for id_ in self.ids], bool)

    def column(self, key: str) -> Any:
        """The copies' values of `key` as nested arrays; None unless they all came in arrays."""
        if not (isinstance(self._info, Mapping) and self.have(key).all()):
            return None
        return self._rows(self._info[key])

    def values(self, key: str) -> list[Any]:
        """Each copy's value of `key`, or None, in the environment's own arrays."""
        info = self._info
        if isinstance(info, Mapping):
            info = {name: info[name] for name in (key, f"_{key}") if name in info}
        return [_row_of_info(info, id_, self._count).get(key) for id_ in self.ids]

    def within(self, key: str) -> CopyInfos:
        """The dict that each copy gave as `key`, or an empty one."""
        if not (have := self.have(key)).any():
            return CopyInfos({}, self.ids, self._count)
        if have.all() and isinstance(self._info, Mapping) and isinstance(self._info[key], Mapping):
            return CopyInfos(self._info[key], self.ids, self._count)
        return CopyInfos([x or {} for x in self.values(key)], np.arange(len(self)), len(self))

    def numbers(self, tag: str, depth: int) -> Iterator[tuple[str, list[float]]]:
        """See `numbers_in`."""
        if not isinstance(self._info, Mapping):
            yield from numbers_in([self._info[id_] for id_ in self.ids], tag, depth)
            return
        for key, value in _entries(self._info) if depth else ():
            given, name = self.take(_marks(self._info, key, self.ids)), f"{tag}/{key}"
            if isinstance(value, Mapping):
                yield from CopyInfos(value, given.ids, self._count).numbers(name, depth - 1)
            elif isinstance(column := given._rows(value), np.ndarray):
                if column.ndim == 1 and len(finite := column[np.isfinite(column)]):
                    yield name, finite.astype(float).tolist()
            else:
                yield from numbers_in(given.values(key), name, depth - 1)

    def _copied(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._copied(part) for key, part in value.items()}
        if isinstance(value, tuple):
            return tuple(map(self._copied, value))
        if isinstance(value, numbers.Real):  # One value for all the copies.
            return np.full(len(self), value)
        if (rows := self._rows(value)) is not None:
            return rows
        has_rows = _has_rows(value, self._count)
        return [copy_of_info(value[id_] if has_rows else value) for id_ in self.ids]

    def _rows(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            inner = CopyInfos(value, self.ids, self._count)
            parts = {key: inner.column(key) for key, _ in _entries(value)}
            return None if any(x is None for x in parts.values()) else parts
        if isinstance(value, tuple):
            rows = tuple(map(self._rows, value))
            return None if any(x is None for x in rows) else rows
        is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        return value[self.ids] if is_numeric and _has_rows(value, self._count) else None


def numbers_in(infos: Sequence[Any], tag: str, depth: int) -> Iterator[tuple[str, list[float]]]:
    """The finite numbers and bools in `depth` levels of dicts, under tags made of their keys."""
    if isinstance(infos, CopyInfos):
        return infos.numbers(tag, depth)
    return (found for info in infos for found in _numbers(info, tag, depth))


def _numbers(value: Any, tag: str, depth: int) -> Iterator[tuple[str, list[float]]]:
    if isinstance(value, Mapping):
        for key, part in value.items() if depth else ():
            yield from _numbers(part, f"{tag}/{key}", depth - 1)
    elif isinstance(value, np.ndarray):
        if value.shape == ():
            yield from _numbers(value.item(), tag, depth)
    elif isinstance(value, numbers.Real | np.bool_) and math.isfinite(value):
        yield tag, [float(value)]


def _entries(info: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """The items of a batched info, without the marks."""
    for key, value in info.items():
        if not (isinstance(key, str) and key.startswith("_") and key[1:] in info):
            yield key, value


def _marks(info: Mapping[Any, Any], key: Any, ids: Any) -> np.ndarray:
    marks = info.get(f"_{key}")
    return np.ones(np.shape(ids), bool) if marks is None else np.asarray(marks, bool)[ids]


def _has_rows(value: Any, count: int) -> bool:
    shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
    return tuple(shape[:1]) == (count,)


def _row_of_info(info: Any, id_: int, count: int) -> Any:
    if not isinstance(info, Mapping):
        return info[id_]
    return {key: _row(x, id_, count) for key, x in _entries(info) if _marks(info, key, id_)}


def _row(value: Any, id_: int, count: int) -> Any:
    if isinstance(value, Mapping):
        return _row_of_info(value, id_, count)
    if isinstance(value, tuple):  # Gymnasium batches a tuple part by part.
        return tuple(_row(part, id_, count) for part in value)
    return value[id_] if _has_rows(value, count) else value
