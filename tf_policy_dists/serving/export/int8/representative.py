"""Reads and checks the `representative_data` that calibrates an int8 export."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.acting.runtime import Arrays
from tf_policy_dists.model.input_checks import check_inputs
from tf_policy_dists.model.served import ServedModel
from tf_policy_dists.serving.export.trial import repeated


def read_representative_data(data: Any, served: ServedModel, example: Arrays) -> Arrays:
    """Returns one batch of every input, by flat name.

    Args:
        data: A batch nested like the model's argument, or a dict by flat name, or the one
            observation input.
        example: One row of inputs, which stands in for an absent mask or state.
    """
    contract, specs = served.contract, served.input_specs
    observations = contract.roles.observations
    if isinstance(data, Mapping) and data.keys() <= specs.keys():
        given = dict(data)
    elif len(observations) == 1 and hasattr(data, "shape"):
        given = {observations[0]: data}
    else:
        names = contract.nest({name: name for name in (*specs, *contract.control_inputs)})
        given = _by_name(names, data, served)
    if missing := [name for name in observations if name not in given]:
        raise _mismatch(served, f"It lacks {missing}")
    batch = {name: _array(x, specs[name], served) for name, x in given.items() if name in specs}

    sizes = {name: len(array) for name, array in batch.items()}
    if len(set(sizes.values())) > 1:
        raise _mismatch(served, f"Its parts have different numbers of rows, {sizes}")
    if not any((batch[name] != batch[name][:1]).any() for name in observations):
        raise ValueError(
            "`representative_data` sets the range of each activation, so it must hold observations "
            f"that differ. Received {sizes[observations[0]]} rows, none unlike another. Collect a "
            "few hundred while the policy plays."
        )
    batch = repeated(example, sizes[observations[0]]) | batch
    _, usable = check_inputs(contract, {name: tf.constant(x) for name, x in batch.items()})
    if usable is not None and not np.all(usable):
        raise ValueError(
            "`representative_data` holds NaN, an infinity or an index outside its space in the "
            f"rows {np.flatnonzero(~usable.numpy())[:10].tolist()}. Remove those rows."
        )
    return batch


def _by_name(names: Any, data: Any, served: ServedModel) -> dict[str, Any]:
    if data is None:
        return {}
    if isinstance(names, str):
        return {names: data}
    if isinstance(names, Mapping) and isinstance(data, Mapping):
        if unknown := [key for key in data if key not in names]:
            raise _mismatch(served, f"Received the keys {unknown}")
        pairs = [(names[key], part) for key, part in data.items()]
    elif isinstance(names, list | tuple) and isinstance(data, list | tuple):
        if len(names) != len(data):
            raise _mismatch(served, f"Received {len(data)} parts for a list of {len(names)}")
        pairs = list(zip(names, data, strict=True))
    else:
        raise _mismatch(served, f"Received a {type(data).__name__}")
    return {name: x for pair in pairs for name, x in _by_name(*pair, served).items()}


def _array(value: Any, spec: tf.TensorSpec, served: ServedModel) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise _mismatch(served, f"The rows of {spec.name!r} differ in shape") from None
    if array.dtype.kind not in "biuf":
        raise _mismatch(served, f"{spec.name!r} is a {type(value).__name__}, not only numbers")
    if not array.ndim or not spec.shape.is_compatible_with(array.shape):
        raise _mismatch(served, f"{spec.name!r} has shape {array.shape}")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(spec.dtype.as_numpy_dtype)
    if not spec.dtype.is_floating and (cast != array).any():
        raise _mismatch(served, f"{spec.name!r} has values that {spec.dtype.name} can't hold")
    return cast


def _mismatch(served: ServedModel, finding: str) -> ValueError:
    expected = ", ".join(f"{name!r} {spec.shape}" for name, spec in served.input_specs.items())
    return ValueError(
        "`representative_data` must be one batch of arrays, nested like the model's argument: "
        f"{expected}. {finding}."
    )
