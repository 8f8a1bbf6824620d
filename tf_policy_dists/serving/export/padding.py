"""Joins the outputs of batches whose lists differ in length.

The padding of a short row reads as masked candidates and absent units. In an output that is no
head's `params` or `log_probs`, it is zeros.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_policy_dists.layers.structured.per_unit import ABSENT_PARAMS
from tf_policy_dists.model.graphs import Tensors
from tf_policy_dists.model.heads import ModelHead
from tf_policy_dists.specs.names import tensor_name
from tf_policy_dists.specs.numbers import IMPOSSIBLE


def joined(first: Tensors, second: Tensors, heads: Sequence[ModelHead]) -> Tensors:
    """The rows of `first` and then of `second`, each output padded to the larger of its sizes."""
    shapes = {name: tf.maximum(tf.shape(x), tf.shape(second[name])) for name, x in first.items()}
    parts = [_padded_outputs(outputs, shapes, heads) for outputs in (first, second)]
    return {
        name: tf.ensure_shape(tf.concat([part[name] for part in parts], 0), [None, *x.shape[1:]])
        for name, x in first.items()
    }


def _padded_outputs(outputs: Tensors, shapes: Tensors, heads: Sequence[ModelHead]) -> Tensors:
    outputs, fills = dict(outputs), {}
    for head in heads:
        params = tensor_name((head.prefix, "params"))
        if None in head.params_widths:
            outputs |= _with_more_candidates(outputs, shapes, head)
        if outputs[params].shape.rank > head.row_rank + 1:  # It has axes of units.
            fills[params] = ABSENT_PARAMS
    return {name: _padded(x, shapes[name], fills.get(name)) for name, x in outputs.items()}


def _with_more_candidates(outputs: Tensors, shapes: Tensors, head: ModelHead) -> Tensors:
    """The `params` and `log_probs` of a head with pointers, padded on their last axis."""
    name, log_probs = (tensor_name((head.prefix, key)) for key in ("params", "log_probs"))
    params, widths = outputs[name], head.params_widths
    is_absent = tf.reduce_any(tf.equal(params[..., :1], ABSENT_PARAMS), -1, keepdims=True)

    def widened(x: tf.Tensor, width: Any, if_absent: float) -> tf.Tensor:
        fill = tf.where(is_absent, tf.constant(if_absent, x.dtype), IMPOSSIBLE)
        padding = tf.repeat(fill, width - tf.shape(x)[-1], -1)
        return tf.concat([x, padding], -1)

    # The parts' parameters lie side by side, and each pointer has one for every candidate.
    old_count, new_count = (
        tf.maximum(width - sum(filter(None, widths)), 0) // widths.count(None)
        for width in (tf.shape(params)[-1], shapes[name][-1])
    )
    pieces, start = [], 0
    for width in widths:
        old, new = (old_count, new_count) if width is None else (width, width)
        pieces.append(widened(params[..., start : start + old], new, ABSENT_PARAMS))
        start += old
    # Only a pointer with one place has `log_probs` of an open width.
    return {name: tf.concat(pieces, -1)} | {
        key: widened(x, shapes[key][-1], 0.0)
        for key, x in outputs.items()
        if f"{key}/".startswith(f"{log_probs}/") and x.shape[-1] is None
    }


def _padded(x: tf.Tensor, shape: tf.Tensor, fill: float | None) -> tf.Tensor:
    """`x` with the sizes of `shape` past the first, by adding `fill` or zeros at the ends."""
    if x.shape[1:].is_fully_defined():
        return x
    widths = tf.pad((shape - tf.shape(x))[1:, None], [[1, 0], [1, 0]])
    return tf.pad(x, widths, constant_values=tf.zeros([], x.dtype) if fill is None else fill)
