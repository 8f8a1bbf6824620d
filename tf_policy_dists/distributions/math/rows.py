"""Joins, gathers and scatters along the last axis of each row, in ops that LiteRT and ONNX have."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_policy_dists.arguments import TensorLike, last_size, leading_shape, rows_of, with_width


def join_parts(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Concatenates float or bool tensors [..., X] on the last axis. Their rows broadcast."""
    if len({tuple(tensor.shape[:-1]) for tensor in tensors}) > 1:
        add = tf.logical_or if tensors[0].dtype == tf.bool else tf.add
        zeros = functools.reduce(add, (tf.zeros([*leading_shape(x), 1], x.dtype) for x in tensors))
        tensors = [add(tensor, zeros) for tensor in tensors]
    return tf.concat(tensors, -1)


def select_rows(flags: tf.Tensor, if_true: Any, if_false: Any) -> Any:
    """`tf.where` on two nests of tensors, by bool `flags` whose shape starts that of each tensor.

    One side may have extra axes in front, for several draws.
    """

    def select(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        new_axes = min(first.shape.rank, second.shape.rank) - flags.shape.rank
        return tf.where(flags[(..., *[None] * new_axes)], first, second)

    return tf.nest.map_structure(select, if_true, if_false)


def as_index(sample: tf.Tensor, given: tf.Tensor) -> tf.Tensor:
    """`sample`, the int64 cast of `given`, as int32. A fraction or an overflow becomes -1."""
    index = tf.cast(sample, tf.int32)
    return tf.where(tf.equal(tf.cast(index, given.dtype), given), index, -1)


def given_indices(
    action: TensorLike, like: tf.Tensor, count: int, meaning: str
) -> tuple[tf.Tensor, tf.Tensor]:
    """`action` [..., count] for every row of `like`: as int64, and as `as_index` gives it."""
    action = with_width(tf.convert_to_tensor(action), count, "action", meaning)
    action = rows_of(action, like, "action")
    sample = tf.cast(action, tf.int64) + tf.zeros([*leading_shape(like), 1], tf.int64)
    return sample, as_index(sample, action)


def pad_rows(values: tf.Tensor, count: Any, filler: float) -> tf.Tensor:
    """`values` [..., N], followed in each row by `count` entries of `filler`."""
    if isinstance(count, int) and count <= 0:
        return values
    paddings = [[0, 0]] * (values.shape.rank - 1) + [[0, count]]
    return tf.pad(values, paddings, constant_values=tf.constant(filler, values.dtype))


def gather_in_rows(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """The entries of `values` [..., N] at int32 `indices` [..., k], which may have more rows.

    Unlike `tf.gather`, it has a dense gradient.
    """
    cells = _cells(indices, leading_shape(values), last_size(values))
    picked = tf.gather_nd(tf.reshape(values, [-1]), cells[None])
    return tf.reshape(picked, [*leading_shape(indices), indices.shape[-1]])


def scatter_in_rows(values: tf.Tensor, indices: tf.Tensor, width: Any) -> tf.Tensor:
    """Zeros [..., width], with `values` [..., k] added at int32 `indices` [..., k]."""
    rows = leading_shape(indices)
    size = math.prod(rows) * width
    flat = tf.scatter_nd(_cells(indices, rows, width), tf.reshape(values, [-1]), [size])
    return tf.reshape(flat, [*rows, width])


def _cells(indices: tf.Tensor, rows: list[Any], width: Any) -> tf.Tensor:
    """Where `indices` lie in a flattened [*rows, width], as a column."""
    starts = width * tf.reshape(tf.range(math.prod(rows)), [*rows, 1])
    return tf.reshape(indices + starts, [-1, 1])
