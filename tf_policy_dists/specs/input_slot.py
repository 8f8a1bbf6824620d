"""Converts a value from Gymnasium or a table to the shape and dtype of one of a model's inputs."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from tf_policy_dists.specs.columns import row_number, stack_cells

# From here on, float64 can't tell one whole number from the next.
_LARGEST_EXACT = 2**53
# For longer vectors, BLAS wakes its own threads.
_MOST_QUICKLY_TESTED = 4096
_DECLARE = 'Declare it: PolicyModel(model, input_signature=keras.Input(shape, dtype="{}")).'


class InputSlot:
    """One input of a model. `shape` leaves out the batch axis, and `None` in it is any size.

    A string input has the dtype `object`, and each of its entries is UTF-8 `bytes`.
    """

    def __init__(self, name: str, entry: dict[str, Any]) -> None:
        self.name = name
        self.is_string = entry["dtype"] == "string"
        self.dtype = np.dtype(object if self.is_string else entry["dtype"])
        self.shape = tuple(entry["shape"][1:])
        self._is_guessed = entry.get("dtype_is_guessed", False)
        # The model may cast to a narrower dtype. NumPy has no bfloat16, whose range is float32's.
        self._narrowest = np.dtype(
            entry.get("model_dtype", self.dtype.name).replace("bfloat16", "f4")
        )
        is_float = self._narrowest.kind == "f"
        self._largest_float = float(np.finfo(self._narrowest).max) if is_float else 0.0
        self._holds_ids = entry.get("role") == "observation" and self.dtype.kind in "iu"

    def __str__(self) -> str:
        return f"{self.name!r} of shape {self.shape}"

    def read(self, value: Any, may_be_column: bool = False) -> tuple[np.ndarray, bool]:
        """Returns `value` with a batch axis, and whether it already had that axis.

        With `may_be_column`, a `value` of shape [B] is a batch for an input of shape (1,).
        """
        array = self.cast(value)
        if array.shape == self.shape or self._fits(array.shape):
            return array[None], False
        if array.ndim == 0 and self.shape == (1,):
            return array.reshape(1, 1), False
        if array.ndim and self._fits(array.shape[1:]):
            return array, True
        if may_be_column and array.ndim == 1 and self.shape == (1,):
            return array[:, None], True
        raise ValueError(
            f"Input {self.name!r} must have shape {self.shape}, or {('batch', *self.shape)} for a "
            f"batch. Received shape {array.shape}."
        )

    def read_batch(self, value: Any) -> np.ndarray:
        """Returns a `value` whose first axis is known to be the batch's, even if its size is 1."""
        array = self.cast(value)
        if array.ndim and self._fits(array.shape[1:]):
            return array
        if array.ndim == 1 and self.shape == (1,):
            return array[:, None]
        raise ValueError(
            f"Input {self.name!r} must have shape {('batch', *self.shape)}, so each cell of its "
            f"column must have shape {self.shape}. Received shape {array.shape}."
        )

    def read_rows(self, value: Any, batch_size: int) -> np.ndarray:
        """Returns `batch_size` rows. A `value` with no batch axis is repeated for each row."""
        array, is_batch = self.read(value)
        if len(array) == batch_size:
            return array
        if is_batch:
            raise ValueError(
                f"Input {self.name!r} must have one row for each of the {batch_size} observations, "
                f"or no batch axis. Received shape {array.shape}."
            )
        return array.repeat(batch_size, axis=0)

    def _fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and all(
            expected in (None, size) for expected, size in zip(self.shape, shape, strict=True)
        )

    def cast(self, value: Any) -> np.ndarray:
        """Returns `value` in the input's dtype. A float may round; any other change raises."""
        if self.is_string:
            return self._encode(value)
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"Input {self} must be a regular array: {error}") from error
        if array.dtype == self._narrowest:
            return array.astype(self.dtype, copy=False)
        if array.dtype.kind == "f" and is_surely_below(array, self._largest_float):
            return array.astype(self.dtype)
        if array.dtype.kind == "V" and array.dtype.name == "bfloat16":
            array = array.astype(np.float32)
        if array.dtype.kind not in "biuf":
            value = self._numbers_in(value)
            array = np.array(value.tolist())
        if self._is_guessed and array.dtype.kind in "iu":
            self._refuse_rounding(array)
        if array.dtype != object and np.can_cast(array.dtype, self._narrowest):
            return array.astype(self.dtype)
        if self.dtype.kind in "iu" and array.dtype.kind in "fO":
            array = self._exact_integers(value, array)
        elif array.dtype == object:  # Python integers of more than 64 bits.
            array = array.astype(np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            narrow = array.astype(self._narrowest)
        if self.dtype.kind == "f":
            rule, is_changed = "numbers", np.isinf(narrow)
            if np.count_nonzero(is_changed):
                is_changed &= np.isfinite(array)
        else:
            rule, is_changed = "whole numbers", narrow != array
        if np.count_nonzero(is_changed):
            found = self._first(array, is_changed)
            raise ValueError(f"Input {self} must hold {rule} that fit {self._narrowest}. {found}")
        return narrow if self.dtype == self._narrowest else array.astype(self.dtype)

    def _encode(self, value: Any) -> np.ndarray:
        """Returns strings as UTF-8 bytes. NumPy's own string dtypes would drop trailing NULs."""
        array = self._objects(value)
        entries = array.ravel().tolist()
        if not all(issubclass(kind, str | bytes) for kind in set(map(type, entries))):
            is_other = _where(array, lambda x: not isinstance(x, str | bytes))
            raise TypeError(
                f"Input {self} must hold strings. {self._first(array, is_other)} Convert a number "
                'with `str`, and give a missing value as a string, such as "".'
            )
        try:
            encoded = [x.encode() if isinstance(x, str) else bytes(x) for x in entries]
        except UnicodeEncodeError as error:
            text = error.object
            found = self._first(array, _where(array, lambda x: x == text))
            raise ValueError(f"Input {self} must hold valid Unicode, or bytes. {found}") from error
        return np.array(encoded, object).reshape(array.shape)

    def _numbers_in(self, value: Any) -> np.ndarray:
        """Returns a `value` that NumPy doesn't see as numbers, once each entry proves to be one."""
        is_time = np.asarray(value).dtype.kind in "mM"  # As objects, these may become integers.
        array = np.asarray(value) if is_time else self._objects(value)
        if array.dtype.kind not in "biuf":
            is_other = is_time | _where(array, lambda x: not isinstance(x, numbers.Real | np.bool_))
            if is_other.any():
                remedy = f" {_DECLARE.format('string')}" if self._is_guessed else ""
                found = self._first(array, is_other)
                raise TypeError(f"Input {self} must hold numbers. {found}{remedy}")
        return array

    def _objects(self, value: Any) -> np.ndarray:
        """Returns the entries of `value` unconverted, with an axis for any lists in its cells."""
        try:
            array = np.asarray(value, object)
        except ValueError as error:
            raise ValueError(f"Input {self} must be a regular array: {error}") from error
        return stack_cells(array, f"Input {self}")

    def _exact_integers(self, value: Any, array: np.ndarray) -> np.ndarray:
        """Undoes NumPy's rounding of a list that has large integers beside other numbers."""
        is_large = np.abs(array) >= _LARGEST_EXACT
        if not np.count_nonzero(is_large):
            return array
        exact, limits = np.array(value, object), np.iinfo(self._narrowest)
        exact[array != array] = np.nan  # pandas has its own missing value, which won't compare.
        is_outside = _where(exact, lambda x: not limits.min <= x <= limits.max)
        if is_outside.any():
            raise ValueError(
                f"Input {self} must hold whole numbers that fit {self._narrowest}. "
                f"{self._first(exact, is_outside)}"
            )
        is_float = _where(exact, lambda x: not isinstance(x, numbers.Integral))
        if self._holds_ids and np.count_nonzero(is_large & is_float):
            raise ValueError(
                f"Input {self} must get numbers from 2**53 up as integers, since a float may have "
                f"rounded them. {self._first(exact, is_large & is_float)} In pandas, keep the "
                "column's dtype an integer, and take a row as df.iloc[[i]]."
            )
        return exact

    def _first(self, array: np.ndarray, flags: Any) -> str:
        """A sentence that gives the first flagged entry of `array`, and its row in a batch."""
        index = tuple(np.argwhere(flags)[0])
        entry = array[index]
        shown = f"{entry!s}" if isinstance(entry, np.number) else f"{entry!r:.200}"
        is_batch = array.ndim and not self._fits(array.shape)
        return f"Received: {shown}" + (f" in row {row_number(index[0])}." if is_batch else ".")

    def _refuse_rounding(self, integers: np.ndarray) -> None:
        """A model whose input was only assumed to be a float may need its integers exact."""
        if (integers.astype(self.dtype).astype(integers.dtype) != integers).any():
            raise ValueError(
                f"The model doesn't declare its input {self}, so it is taken as {self.dtype}, "
                f"which would round these integers. {_DECLARE.format(integers.dtype)}"
            )


def is_surely_below(floats: np.ndarray, limit: float) -> bool:
    """True only if every entry is a number of a magnitude below `limit`. False proves nothing.

    It spares the usual small observation the exact tests, which take a fifth of a call of `act`.
    """
    return floats.size <= _MOST_QUICKLY_TESTED and math.sqrt(np.vdot(floats, floats)) < limit


def _where(array: np.ndarray, test: Callable[[Any], bool]) -> np.ndarray:
    """Bools shaped like `array`: whether each entry passes `test`."""
    return np.fromiter(map(test, array.flat), bool, array.size).reshape(array.shape)


def flagged_rows(flags: np.ndarray) -> list[int]:
    """Returns the first few rows in which any flag is set, for an error message."""
    return list(map(row_number, np.flatnonzero(flags.reshape(len(flags), -1).any(axis=1))[:10]))
