"""Outputs of the real ML-Agents 0.15.0 distributions, with float64 references under `exact`."""

import json
from pathlib import Path

import numpy as np


def _tensor(entry):
    if entry.keys() != {"shape", "dtype", "data"}:
        return entry
    # A null, which stands for any value that isn't finite, becomes NaN.
    return np.array(entry["data"], np.float64).astype(entry["dtype"]).reshape(entry["shape"])


def load(name):
    """The file `name`.json, with its tensors as arrays."""
    text = Path(__file__).with_name(f"{name}.json").read_text(encoding="utf-8")
    return json.loads(text, object_hook=_tensor)
