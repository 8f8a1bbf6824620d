"""Converts a value from Gymnasium to the shape and dtype of one of a model's inputs."""

from typing import Any

import numpy as np


class InputSlot:
    """One input of a model. `shape` leaves out the batch axis, and `None` in it is any size."""

    def __init__(self, name: str, entry: dict[str, Any]) -> None:
        self.name = name
        self.dtype = np.dtype(entry["dtype"])
        self.shape = tuple(entry["shape"][1:])
        self._is_guessed = entry.get("dtype_is_guessed", False)
        # The model may cast to a narrower dtype. NumPy has no bfloat16, whose range is float32's.
        self._narrowest = np.dtype(
            entry.get("model_dtype", entry["dtype"]).replace("bfloat16", "f4")
        )

    def __str__(self) -> str:
        return f"{self.name!r} of shape {self.shape}"

    def read(self, value: Any) -> tuple[np.ndarray, bool]:
        """Returns `value` with a batch axis, and whether it already had that axis."""
        array = self.cast(value)
        if array.shape == self.shape or self._fits(array.shape):
            return array[None], False
        if array.ndim and self._fits(array.shape[1:]):
            return array, True
        if array.ndim == 0 and self.shape == (1,):
            return array.reshape(1, 1), False
        raise ValueError(
            f"Input {self.name!r} must have shape {self.shape}, or {('batch', *self.shape)} for a "
            f"batch. Received shape {array.shape}."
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
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"Input {self} must be a regular array: {error}") from error
        if array.dtype == self._narrowest:
            return array.astype(self.dtype, copy=False)
        if array.dtype.kind == "V" and array.dtype.name == "bfloat16":
            array = array.astype(np.float32)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"Input {self} must hold numbers. Received: {value!r}.")
        if self._is_guessed and array.dtype.kind in "iu":
            self._refuse_rounding(array)
        if np.can_cast(array.dtype, self._narrowest):
            return array.astype(self.dtype)
        if self.dtype == np.uint64 and array.dtype.kind == "f":
            # NumPy has rounded a list of integers that lie on both sides of 2**63.
            exact = np.array(value, object)
            array = exact if ((exact >= 0) & (exact < 2**64)).all() else array
        with np.errstate(invalid="ignore", over="ignore"):
            narrow = array.astype(self._narrowest)
        if self.dtype.kind == "f":
            rule, is_changed = "numbers", np.isinf(narrow)
            if np.count_nonzero(is_changed):
                is_changed &= np.isfinite(array)
        else:
            rule, is_changed = "whole numbers", narrow != array
        if np.count_nonzero(is_changed):
            raise ValueError(
                f"Input {self} must hold {rule} that fit {self._narrowest}. "
                f"Received: {array[is_changed].flat[0]}."
            )
        return narrow if self.dtype == self._narrowest else array.astype(self.dtype)

    def _refuse_rounding(self, integers: np.ndarray) -> None:
        """A model whose input was only assumed to be a float may need its integers exact."""
        if (integers.astype(self.dtype).astype(integers.dtype) != integers).any():
            raise ValueError(
                f"The model doesn't declare its input {self}, so it is taken as {self.dtype}, "
                "which would round these integers. Declare it: PolicyModel(model, "
                f'input_signature=keras.Input(shape, dtype="{integers.dtype}")).'
            )


def flagged_rows(flags: np.ndarray) -> list[int]:
    """Returns the first few rows in which any flag is set, for an error message."""
    return np.flatnonzero(flags.reshape(len(flags), -1).any(axis=1))[:10].tolist()
