"""Reads tables, such as a pandas DataFrame, and the Python objects that their columns hold."""

from typing import Any

import numpy as np

_SEQUENCES = (list, tuple, np.ndarray)


def is_table(value: Any) -> bool:
    """Whether `value` is a DataFrame. Its attributes tell, so that pandas needn't be installed."""
    return hasattr(type(value), "columns") and hasattr(type(value), "dtypes")


def is_series(value: Any) -> bool:
    """Whether `value` is a pandas Series: one column of a table, or one row."""
    return hasattr(type(value), "iloc") and not is_table(value)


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
                f"{label} must be a regular array, but row 0 has {lengths[0]} entries and row "
                f"{row} is {cells[row]!r:.200}. Pad the rows to one length, and mask the padding."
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
