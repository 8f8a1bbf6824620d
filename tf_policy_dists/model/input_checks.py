"""Finds the rows of a request whose inputs no policy can act on, inside the served graph."""

import functools
import math

import tensorflow as tf

from tf_policy_dists.model.contract import Contract
from tf_policy_dists.model.graphs import Tensors

# The least number that rounds to infinity in float16.
_FLOAT16_OVERFLOW = 65520.0


def check_inputs(
    contract: Contract, inputs: Tensors, convertible: bool = False
) -> tuple[Tensors, tf.Tensor | None]:
    """Returns inputs that the model can run on, and bool [B]: which rows were usable as sent.

    A row is unusable if its observation or state holds NaN, an index outside its space, or an
    infinity that the model can't take; or if any input holds a number outside the model's dtype.
    The heads can't see that: a ReLU or a tanh may turn NaN into a number, a one-hot turns a wrong
    index into zeros, and a cast wraps around. The flags are None if no input can be wrong.
    """
    inputs, usable = dict(inputs), []
    for name, spec in contract.input_specs.items():
        sent, dtype = inputs[name], spec.dtype
        if dtype == tf.float16:
            size = tf.abs(sent)
            usable.append(_all_in_row((size < _FLOAT16_OVERFLOW) | tf.equal(size, math.inf)))
        elif dtype.is_integer and dtype != sent.dtype and name not in contract.bounds:
            usable.append(_all_in_row((sent >= int(dtype.min)) & (sent <= int(dtype.max))))
    for name in (*contract.roles.observations, *contract.roles.states):
        sent = inputs[name]
        if bounds := contract.bounds.get(name):
            # An embedding would fail the whole batch over one index that is out of range.
            low, high = (tf.constant(bounds[side], sent.dtype) for side in ("low", "high"))
            inputs[name] = tf.minimum(tf.maximum(sent, low), high)
            usable.append(_all_in_row(tf.equal(inputs[name], sent)))
        elif sent.dtype.is_floating:
            sent = tf.cast(sent, tf.float32) if convertible else sent  # LiteRT can't test float64.
            must_be_finite = name in contract.finite_inputs
            is_number = tf.math.is_finite(sent) if must_be_finite else tf.equal(sent, sent)
            usable.append(_all_in_row(is_number))
    return inputs, functools.reduce(tf.logical_and, usable) if usable else None


def only_in_rows(valid: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Returns `valid` [B, ...], made false wherever `rows` [B] is."""
    if valid.shape.rank > 1:
        rows = tf.reshape(rows, [-1] + [1] * (valid.shape.rank - 1))
    return tf.logical_and(tf.cast(valid, tf.bool), rows)


def _all_in_row(flags: tf.Tensor) -> tf.Tensor:
    inner_axes = list(range(1, flags.shape.rank))
    return tf.reduce_all(flags, inner_axes) if inner_axes else flags
