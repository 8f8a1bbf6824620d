"""Self-attention over a varying number of entities, as in ML-Agents (after Baker et al. 2019).

Everything is made of plain Keras operations with fixed sizes. A saved policy then needs no custom
layer, and its ONNX file has only the operators that ML-Agents' own attention exports.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from tf_policy_dists.layers.activations import activation_named, silu

WIDTH = 128
HEADS = 4
# Low enough for a softmax weight of exactly 0, and still finite in half precision.
_PADDING_LOGIT = -1e4
_VARIANCE_FLOOR = 1e-5


def attend(sensors: Sequence[Any], context: Any = None) -> Any:
    """Summarises symbolic batches of entities as features [B, WIDTH].

    The result doesn't depend on the order of a sensor's rows, or on where its padding is. With no
    entity at all, it is zero.

    Args:
        sensors: Float tensors [B, N, F], each with its own N and F. A row of zeros is padding.
        context: The agent's other features [B, C], which join each entity's embedding; or None.
    """
    if context is not None:
        context = _dense("swish")(context)
    entities = _joined([_embedded(sensor, context) for sensor in sensors])
    is_present = _joined([_is_present(sensor) for sensor in sensors])
    return AttentionPool(WIDTH)(entities, is_present)


class AttentionPool:
    """Residual self-attention among entities, and then their mean.

    It takes symbolic or real tensors, and each call may have another number of entities.

    Args:
        width: The size of an entity's embedding, a multiple of `HEADS`.

    Attributes:
        layers: The dense layers that hold the weights.
    """

    def __init__(self, width: int) -> None:
        self._width = width
        self.layers = [_dense(width=width) for _ in range(4)]

    def __call__(self, entities: Any, is_present: Any) -> Any:
        """[B, width], from `entities` [B, N, width] and `is_present` [B, N, 1], which is 1 or 0."""
        # With a row for each entity, a dense layer is one matrix product with no dynamic shape.
        rows = layer_norm(ops.reshape(entities, (-1, self._width)))
        rows = layer_norm(rows + self._self_attention(rows, is_present))
        entities = ops.reshape(rows, (-1, *entities.shape[1:]))
        count = ops.maximum(ops.sum(is_present, axis=1), 1.0)
        return ops.sum(entities * is_present, axis=1) / count

    def _self_attention(self, rows: Any, is_present: Any) -> Any:
        """Multi-head attention among each row's entities. It takes and returns [B * N, width]."""
        count, width = is_present.shape[1], self._width
        to_output, to_query, to_key, to_value = self.layers

        def by_head(layer: keras.Layer, axes: tuple[int, ...]) -> Any:
            return ops.transpose(ops.reshape(layer(rows), (-1, count, HEADS, width // HEADS)), axes)

        queries, keys = by_head(to_query, (0, 2, 1, 3)), by_head(to_key, (0, 2, 3, 1))
        values = by_head(to_value, (0, 2, 1, 3))
        # ML-Agents scales by the whole width, not by the width of one head.
        logits = ops.matmul(queries, keys) / math.sqrt(width)
        logits += ops.reshape((1.0 - is_present) * _PADDING_LOGIT, (-1, 1, 1, count))
        # Keras's softmax warns of an axis of size 1, which is right for a lone agent.
        softmax = tf.nn.softmax if tf.is_tensor(logits) else ops.softmax
        mixed = ops.matmul(softmax(logits), values)
        return to_output(ops.reshape(ops.transpose(mixed, (0, 2, 1, 3)), (-1, width)))


def layer_norm(x: Any) -> Any:
    """Standardises the last axis, without a learned scale or offset."""
    centered = x - ops.mean(x, axis=-1, keepdims=True)
    variance = ops.mean(centered * centered, axis=-1, keepdims=True)
    return centered / ops.sqrt(variance + _VARIANCE_FLOOR)


def _is_present(sensor: Any) -> Any:
    """[B, N, 1]: 1 for an entity and 0 for padding."""
    return ops.cast(ops.less(0.0, ops.sum(sensor * sensor, axis=-1, keepdims=True)), "float32")


def _embedded(sensor: Any, context: Any) -> Any:
    _, count, size = sensor.shape
    embedding = ops.reshape(_dense()(ops.reshape(sensor, (-1, size))), (-1, count, WIDTH))
    if context is not None:
        # Equal to one dense layer on [context, entity], without a copy of the context per entity.
        embedding += ops.reshape(_dense(use_bias=False)(context), (-1, 1, WIDTH))
    return keras.layers.Activation(silu)(embedding)


def _joined(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else ops.concatenate(parts, axis=1)


def _dense(activation: str | None = None, use_bias: bool = True, width: int = WIDTH) -> keras.Layer:
    # ML-Agents' small initial weights, with which attention trains without a warm-up.
    initializer = keras.initializers.RandomNormal(stddev=math.sqrt(0.125 / width))
    return keras.layers.Dense(
        width, activation_named(activation), use_bias, kernel_initializer=initializer
    )
