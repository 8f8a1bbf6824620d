"""Prepares a DataFrame, strings and ids for a Keras model: in a call, and in `fit`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.model import naming
from tf_policy_dists.specs.columns import is_series, is_table, stack_cells
from tf_policy_dists.specs.input_slot import InputSlot

if TYPE_CHECKING:
    from tf_policy_dists.model.contract import Contract


def as_model_inputs(inputs: Any, contract: Contract | None) -> Any:
    """Returns `inputs` with strings as bytes, and with strings and ids checked as `act` does.

    Tensors and arrays of floats pass through.

    Args:
        contract: None if the model's inputs aren't known yet.
    """
    if is_table(inputs):
        if contract is not None:
            return contract.read_table(inputs)
        if np.asarray(inputs).dtype.kind in "biuf":  # As in Keras, it is one matrix.
            return np.asarray(inputs)
        raise ValueError(
            "A DataFrame doesn't tell which of its columns a subclassed model takes. Give the "
            "PolicyModel an `input_signature`, or pass a dict of just those columns."
        )
    if not any(map(_is_array, keras.tree.flatten(inputs))):
        return inputs
    if contract is None:
        return keras.tree.map_structure(lambda x: by_content(x, "inputs"), inputs)
    # The model may be called with another nesting than it declares, so each array keeps its place.
    converted = {
        id(value): _for_input(value, name, contract)
        for name, value in naming.inputs_by_name(contract.signature, inputs).items()
        if _is_array(value) and name in contract.slots
    }
    return keras.tree.map_structure(lambda x: converted.get(id(x), x), inputs)


@tf.autograph.experimental.do_not_convert
def check_id_tensors(inputs: Any, contract: Contract) -> None:
    """Refuses the ids in tensors that `as_model_inputs` refuses in arrays, in a graph too."""
    if not contract.id_dtypes:
        return
    for name, ids in naming.inputs_by_name(contract.signature, inputs).items():
        if not (isinstance(ids, tf.Tensor) and ids.dtype.is_numeric and _holds_ids(name, contract)):
            continue
        if ids.dtype != (dtype := contract.id_dtypes[name]):
            message = (
                f"Input `{name}` must hold whole numbers that fit {dtype.name}. Correct the data, "
                "or give the input a wider dtype."
            )
            tf.raw_ops.Assert(condition=tf.reduce_all(fits_dtype(ids, dtype)), data=[message])


def fits_dtype(values: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """False where a cast to the integer `dtype` would wrap a number, or cut off its fraction."""
    wide = tf.cast(values, tf.float64)
    return (wide == tf.floor(wide)) & (wide >= float(dtype.min)) & (wide < float(dtype.max + 1))


def by_content(value: Any, name: str) -> Any:
    """An array whose dtype nothing declares, as bytes if it holds strings and else as numbers."""
    if not _is_array(value):
        return value
    array = np.asarray(value)
    if array.dtype.kind in "OSTU":
        cells = stack_cells(array.astype(object), name)
        if any(isinstance(x, str | bytes) for x in cells.flat):
            slot = InputSlot(name, {"dtype": "string", "shape": [None, *cells.shape[1:]]})
            return slot.cast(cells)
        array = np.array(cells.tolist())
    if array.dtype.kind in "OMm":
        raise TypeError(
            f"`{name}` must hold numbers or strings. Received the dtype {array.dtype}. Give a "
            "missing number as NaN, and a time as a number."
        )
    return array


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_series(value)


def _holds_ids(name: str, contract: Contract) -> bool:
    return name in contract.id_dtypes and name in contract.roles.observations


def _for_input(value: Any, name: str, contract: Contract) -> np.ndarray:
    array, slot = np.asarray(value), contract.slots[name]
    dtype = contract.input_specs[name].dtype.as_numpy_dtype
    if slot.is_string or array.dtype.kind in "OSTUMm":
        if name in contract.roles.masks:  # Its own dtype may decide what a mask means.
            return by_content(array, name)
        return slot.cast(array).astype(dtype, copy=False)
    # Keras's own cast would wrap an id that is too large, or cut off a fraction.
    if _holds_ids(name, contract) and not np.can_cast(array.dtype, dtype):
        return slot.cast(array).astype(dtype, copy=False)
    return array
