"""Plain numbers: the log-prob of what can't occur, and arguments that may come from NumPy."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

# The log-prob of a masked or out-of-support action. Its exp is exactly 0, and it is finite so that
# `probs * log_probs` and strict JSON work.
IMPOSSIBLE = -1e30


def python_number(value: Any) -> Any:
    """A NumPy scalar or an array without axes as Python's own value. Anything else is unchanged."""
    is_scalar = isinstance(value, np.generic | np.ndarray) and value.ndim == 0
    return value.item() if is_scalar else value


def positive_int(value: Any, name: str) -> int:
    """Returns `value` as an int, or raises if it isn't a whole number of at least 1."""
    value = python_number(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be an integer, such as 3. Received: {value!r}.")
    if value < 1:
        raise ValueError(f"`{name}` must be at least 1. Received: {value}.")
    return int(value)
