"""Batches and shuffles arrays in a `tf.data` set, for data that Keras's own loop would change."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.model.fit.targets import Targets
from tf_policy_dists.specs.names import leaves, tensor_name

# The arguments of `fit` and `evaluate` that have an entry for each row.
DATA = ("x", "y", "sample_weight")


def with_data_sets(arguments: dict[str, Any], float_dtype: tf.DType) -> dict[str, Any]:
    """The arguments with data sets in place of their arrays, in which float64 is `float_dtype`."""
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
        batches = _batches_of_indices(rows, batch_size, steps, arguments.get("shuffle", False))
        arguments["x"] = _data_set(data, batches, float_dtype)
        if "shuffle" in arguments:
            arguments["shuffle"] = False
    if isinstance(validation, tuple) and _are_arrays(validation[0]):
        batch_size = arguments.get("validation_batch_size") or batch_size
        rows, steps = _row_count(validation), arguments.get("validation_steps")
        batches = _batches_of_indices(rows, batch_size, steps, False)
        arguments["validation_data"] = _data_set(validation, batches, float_dtype)
    return arguments


def _are_arrays(inputs: Any) -> bool:
    return all(isinstance(x, tf.Tensor | np.ndarray) for x in tf.nest.flatten(inputs))


def _row_count(data: tuple[Any, ...]) -> int:
    named = dict(zip(DATA, data, strict=True))
    if isinstance(targets := named["y"], Targets):
        named |= {"y": targets.action, "extras": targets.extras}
    counts = {
        tensor_name(path): x.shape[0] if len(getattr(x, "shape", ())) else 0
        for path, x in leaves(named)
    }
    if len(set(counts.values())) > 1:
        raise ValueError(
            "All arrays must have as many rows; give nested actions as a dict or tuple of arrays, "
            f"not as a list of rows. Received these numbers: {dict([*counts.items()][:20])}."
        )
    return counts.popitem()[1]


def _batches_of_indices(
    rows: int, batch_size: int | None, steps: int | None, shuffle: Any
) -> tf.data.Dataset:
    """One epoch. Permuting all rows at once costs far less than `Dataset.shuffle`."""
    size = batch_size or (math.ceil(rows / steps) if steps else 32)

    def epoch(seed: tf.Tensor) -> tf.data.Dataset:
        order = tf.range(rows, dtype=tf.int64)
        order = tf.random.experimental.stateless_shuffle(order, seed) if shuffle else order
        return tf.data.Dataset.range(0, rows, size).map(lambda start: order[start : start + size])

    seeds = tf.data.Dataset.random(rerandomize_each_iteration=True).batch(2, True).take(1)
    return seeds.flat_map(epoch).apply(
        tf.data.experimental.assert_cardinality(math.ceil(rows / size))
    )


def _data_set(data: Any, batches: tf.data.Dataset, float_dtype: tf.DType) -> tf.data.Dataset:
    def tensor(x: Any) -> Any:
        x = x if tf.is_tensor(x) else tf.constant(x)
        return tf.cast(x, float_dtype) if x.dtype == tf.float64 else x

    packed = tuple(part for part in keras.tree.lists_to_tuples(data) if part is not None)
    tensors = tf.nest.map_structure(tensor, packed)
    return batches.map(
        lambda rows: tf.nest.map_structure(lambda x: tf.gather(x, rows), tensors)
    ).prefetch(1)
