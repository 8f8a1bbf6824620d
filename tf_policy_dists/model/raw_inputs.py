"""Prepares a DataFrame, or arrays of strings, for a call of a Keras model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from tf_policy_dists.model import naming
from tf_policy_dists.specs.columns import is_series, is_table
from tf_policy_dists.specs.input_slot import InputSlot

if TYPE_CHECKING:
    from tf_policy_dists.model.contract import Contract


def as_model_inputs(inputs: Any, contract: Contract | None) -> Any:
    """Returns `inputs` with strings as bytes, checked as `act` checks them. Numbers pass through.

    Args:
        contract: None if the model's inputs aren't known yet.
    """
    if is_table(inputs):
        if contract is None:
            raise ValueError(
                "A DataFrame doesn't tell which of its columns a subclassed model takes. Give the "
                "PolicyModel an `input_signature`, or first call it on a dict of arrays."
            )
        inputs = contract.read_table(inputs)
    has_strings = any(map(_may_hold_strings, keras.tree.flatten(inputs)))
    if contract is None:
        return keras.tree.map_structure(_guessed, inputs) if has_strings else inputs
    if not (has_strings or contract.takes_strings):
        return inputs
    converted = {}
    for name, value in naming.inputs_by_name(contract.signature, inputs).items():
        slot = contract.slots.get(name)
        is_array = isinstance(value, np.ndarray) or is_series(value)
        if slot and is_array and (slot.is_string or _may_hold_strings(value)):
            converted[id(value)] = slot.cast(value)
    return keras.tree.map_structure(lambda x: converted.get(id(x), x), inputs)


def _may_hold_strings(value: Any) -> bool:
    return (isinstance(value, np.ndarray) or is_series(value)) and value.dtype.kind in "OSUT"


def _guessed(value: Any) -> Any:
    if not _may_hold_strings(value):
        return value
    slot = InputSlot("inputs", {"dtype": "string", "shape": value.shape})
    return slot.cast(value)
