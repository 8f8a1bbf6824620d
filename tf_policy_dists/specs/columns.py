"""Reads tables, such as a pandas DataFrame, and the Python objects that their columns hold."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import numpy as np

_SEQUENCES = (list, tuple, np.ndarray)
_row_numbers: contextvars.ContextVar[Any] = contextvars.ContextVar("row_numbers", default=None)


@contextlib.contextmanager
def numbering_rows(numbers: Any) -> Iterator[None]:
    """Makes errors about a batch name its rows by `numbers`: their places in a larger table."""
    token = _row_numbers.set(numbers)
    try:
        yield
    finally:
        _row_numbers.reset(token)


def row_number(index: int) -> int:
    """What an error calls the row of a batch at `index`."""
    numbers = _row_numbers.get()
    return int(index if numbers is None or index >= len(numbers) else numbers[index])


def is_table(value: Any) -> bool:
    """Whether `value` is a DataFrame. Its attributes tell, so that pandas needn't be installed."""
    return hasattr(type(value), "columns") and hasattr(type(value), "dtypes")


def is_series(value: Any) -> bool:
    """Whether `value` is a pandas Series: one column of a table, or one row."""
    return hasattr(type(value), "iloc") and not is_table(value)


def as_columns(value: Any) -> Any:
    """Returns a DataFrame as a dict of its columns, and any other `value` as it is."""
    return {key: value[key] for key in value.columns} if is_table(value) else value


def has_lists(cells: Any) -> bool:
    """Whether a column holds a list or an array in each cell, judging by its first."""
    return isinstance(next(iter(cells), None), _SEQUENCES)


def stack_cells(array: np.ndarray, label: object) -> np.ndarray:
    """Gives a column whose cells are lists or arrays their axes. Returns any other array as it is.

    Raises:
        ValueError: If the cells differ in length. The message calls the column `label`.
    """
    if array.dtype != object or not array.size or not isinstance(array.flat[0], _SEQUENCES):
        return array
    cells = array.tolist()
    if array.ndim == 1:
        lengths = [len(x) if isinstance(x, _SEQUENCES) and np.iterable(x) else None for x in cells]
        if (row := next((i for i, n in enumerate(lengths) if n != lengths[0]), None)) is not None:
            raise ValueError(
                f"{label} must be a regular array, but row {row_number(0)} has {lengths[0]} "
                f"entries and row {row_number(row)} is {cells[row]!r:.200}. Pad the rows to one "
                "length, and mask the padding."
            )
    try:
        stacked = np.array(cells)
        # NumPy would turn a number among strings into a string, and a large id into a float.
        is_exact = stacked.dtype.kind in "biu" or (
            stacked.dtype.kind == "f" and not (np.abs(stacked) >= 2.0**53).any()
        )
        return stacked if is_exact else np.array(cells, object)
    except ValueError as error:
        raise ValueError(f"{label} must be a regular array: {error}") from error
