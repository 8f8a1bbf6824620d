"""Lets a NumPy number stand wherever a Python number may."""

from __future__ import annotations

from typing import Any

import numpy as np


def python_number(value: Any) -> Any:
    """A NumPy scalar or an array without axes as Python's own value. Anything else is unchanged."""
    is_scalar = isinstance(value, np.generic | np.ndarray) and value.ndim == 0
    return value.item() if is_scalar else value
