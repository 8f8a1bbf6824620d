"""Refuses a call of a `PolicyModel` whose mask is missing, or would be misread after a cast."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.acting.masks import MaskReader, PerBitSlot
from tf_policy_dists.model.contract import Contract
from tf_policy_dists.model.naming import name_inputs
from tf_policy_dists.specs import masks


def check_masks(contract: Contract, inputs: Any) -> None:
    """Raises ValueError unless `inputs`, nested like the model's argument, hold every mask."""
    given = _by_input_name(contract.signature, inputs)
    if forgotten := [name for name in contract.roles.masks if given[name] is None]:
        raise masks.forgotten_mask(forgotten)
    for name in contract.roles.masks:
        if _changes_meaning(contract, name, given[name]):
            raise ValueError(
                f"The mask {name!r} has one entry for each bit, and the model would cast it from "
                f"{_dtype_of(given[name])} to {contract.head_dtypes[name]}. That changes its "
                "meaning: a 1 forces its bit on in int8, and leaves it free in any other dtype. "
                "Give the mask and its keras.Input the same dtype."
            )


def _by_input_name(signature: Any, inputs: Any) -> dict[str, Any]:
    """What `inputs` hold for each input, or None. As in Keras, names or order may match them."""
    declared = keras.tree.flatten_with_path(signature)
    names = keras.tree.flatten(name_inputs(signature))
    given = keras.tree.flatten_with_path(inputs)
    if len(given) == len(declared) and not isinstance(inputs, Mapping):
        return {name: value for name, (_, value) in zip(names, given, strict=True)}

    def find(path: tuple[Any, ...], spec: tf.TensorSpec) -> Any:
        for place, value in given:
            # A subclassed model may get a mask by branch in one call, and flat in another.
            depth = min(len(place), len(path))
            if value is not None and (place == (spec.name,) or place[:depth] == path[:depth] != ()):
                return value
        return None

    return {name: find(*entry) for name, entry in zip(names, declared, strict=True)}


def _changes_meaning(contract: Contract, name: str, mask: Any) -> bool:
    declared, received = contract.input_specs[name].dtype.name, contract.head_dtypes[name]
    # A functional model casts every input. A subclassed one may hand its mask on as it is.
    if declared == received and not isinstance(contract.model, keras.Function):
        return False
    dtype, reads_codes = _dtype_of(mask), received == "int8"
    if (dtype == "int8") == reads_codes or (reads_codes and dtype == declared):
        return False
    if not isinstance(MaskReader(contract.describe()).slots[name], PerBitSlot):
        return False
    if tf.is_symbolic_tensor(mask) or isinstance(mask, keras.KerasTensor):
        return True
    values = np.asarray(mask)
    shows_codes = reads_codes and (values == masks.BIT_FREE).any()
    return bool((values == masks.BIT_ON).any()) and not shows_codes


def _dtype_of(mask: Any) -> str:
    return tf.as_dtype(mask.dtype if hasattr(mask, "dtype") else np.asarray(mask).dtype).name
