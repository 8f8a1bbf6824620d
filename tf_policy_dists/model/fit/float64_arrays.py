"""Hands arrays to Keras as a data set, since Keras would round float64 arrays to float32."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf


def with_data_sets(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `fit`, `evaluate` or `predict`, with data sets in place of their arrays."""
    arguments = dict(arguments)
    batch_size, validation = arguments.get("batch_size"), arguments.get("validation_data")
    if _are_arrays(arguments.get("x")):
        data = arguments["x"], arguments.pop("y", None), arguments.pop("sample_weight", None)
        rows = _row_count(data)
        if (share := arguments.pop("validation_split", 0)) and validation is None:
            cut = math.floor(rows * (1 - share))
            if not 0 < cut < rows:
                raise ValueError(
                    f"`validation_split` must leave some of the {rows} rows on each side. "
                    f"Received: {share}."
                )
            validation = keras.tree.map_structure(lambda x: None if x is None else x[cut:], data)
            rows = cut
        steps = arguments.get("steps_per_epoch") or arguments.get("steps")
        arguments["x"] = _data_set(data, rows, batch_size, steps, arguments.get("shuffle", False))
        if "shuffle" in arguments:
            arguments["shuffle"] = False
    if isinstance(validation, list | tuple) and _are_arrays(validation[0]):
        data = keras.utils.unpack_x_y_sample_weight(validation)
        batch_size = arguments.get("validation_batch_size") or batch_size
        rows, steps = _row_count(data), arguments.get("validation_steps")
        arguments["validation_data"] = _data_set(data, rows, batch_size, steps, False)
    return arguments


def holds_large_floats(arguments: dict[str, Any]) -> bool:
    """Whether a float64 array among the arguments exceeds the integers that float32 can hold."""
    arrays = tf.nest.flatten([arguments.get("x"), arguments.get("validation_data")])
    return any(
        np.abs(x).max(initial=0) > 2**24
        for x in (np.asarray(x) for x in arrays if hasattr(x, "__array__"))
        if x.dtype == np.float64
    )


def _are_arrays(inputs: Any) -> bool:
    return all(isinstance(x, tf.Tensor) or hasattr(x, "__array__") for x in tf.nest.flatten(inputs))


def _row_count(data: Any) -> int:
    counts = {len(x) for x in tf.nest.flatten(data) if x is not None}
    if len(counts) > 1:
        raise ValueError(f"All arrays must have as many rows. Received {sorted(counts)} rows.")
    return counts.pop()


def _data_set(
    data: Any, rows: int, batch_size: int | None, steps: int | None, shuffle: Any
) -> tf.data.Dataset:
    packed = keras.tree.lists_to_tuples(data)
    packed = tuple(part for part in packed if part is not None)
    tensors = tf.nest.map_structure(lambda x: tf.constant(np.asarray(x)), packed)
    indices = tf.data.Dataset.range(rows)
    indices = indices.shuffle(rows) if shuffle else indices
    batch_size = batch_size or (math.ceil(rows / steps) if steps else 32)
    return indices.batch(batch_size).map(
        lambda batch: tf.nest.map_structure(lambda x: tf.gather(x, batch), tensors)
    )
