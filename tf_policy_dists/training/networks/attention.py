"""Self-attention over a varying number of entities, as in ML-Agents (after Baker et al. 2019).

Everything is made of plain Keras operations with fixed sizes. A saved policy then needs no custom
layer, and its ONNX file has only the operators that ML-Agents' own attention exports.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras import ops

from tf_policy_dists.layers.activations import activation_named, silu

WIDTH = 128
HEADS = 4
# Low enough for a softmax weight of exactly 0, and still finite in half precision.
_PADDING_LOGIT = -1e4
_VARIANCE_FLOOR = 1e-5


class Entities(NamedTuple):
    """A batch of lists, each padded to N entities. The tensors are symbolic or real.

    Attributes:
        features: Floats [B, N, F].
        is_present: [B, N, 1]: 1 for an entity and 0 for padding.
    """

    features: Any
    is_present: Any

    @classmethod
    def of_padded(cls, rows: Any) -> Entities:
        """The entities of `rows` [B, N, F], in which a row of zeros is padding."""
        squares = ops.sum(rows * rows, axis=-1, keepdims=True)
        return cls(rows, ops.cast(ops.less(0.0, squares), "float32"))

    @property
    def size(self) -> int:
        """N."""
        return self.features.shape[1]

    def first(self, size: int) -> Entities:
        """The first `size` places of each list."""
        return self if size == self.size else Entities(*(x[:, :size] for x in self))

    def mean(self) -> Any:
        """[B, F]: the mean of the entities that are present, or zeros if there are none."""
        count = ops.maximum(ops.sum(self.is_present, axis=1), 1.0)
        return ops.sum(self.features * self.is_present, axis=1) / count


def attend(sensors: Sequence[Entities], context: Any = None, biased: bool = False) -> Entities:
    """Joins the symbolic entities of `sensors`, and encodes each in the light of the others.

    An entity's WIDTH features don't depend on the order of the rows, or on the padding.

    Args:
        sensors: Each has its own number of places and of features.
        context: The agent's other features [B, C], which join each entity's embedding; or None.
        biased: Whether the embeddings start with random biases. With zeros, the layer norm that
            follows hides the magnitude of an entity's features, such as a price, at first.
    """
    if context is not None:
        context = small_dense(activation="swish")(context)
    embedded = _joined([_embedded(sensor.features, context, biased) for sensor in sensors])
    is_present = _joined([sensor.is_present for sensor in sensors])
    return SelfAttention(WIDTH)(Entities(embedded, is_present))


class SelfAttention:
    """Residual self-attention among entities. Each call may have another number of them.

    Args:
        width: The size of an entity's embedding, a multiple of `HEADS`.

    Attributes:
        layers: The dense layers that hold the weights.
    """

    def __init__(self, width: int) -> None:
        self._width = width
        self.layers = [small_dense(width) for _ in range(4)]

    def __call__(self, entities: Entities) -> Entities:
        """Takes and returns entities with `width` features."""
        # With a row for each entity, a dense layer is one matrix product with no dynamic shape.
        rows = layer_norm(ops.reshape(entities.features, (-1, self._width)))
        rows = layer_norm(rows + self._self_attention(rows, entities.is_present))
        return entities._replace(features=ops.reshape(rows, (-1, entities.size, self._width)))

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
        # Keras's softmax warns of an axis of size 1, but a group may have a single member.
        softmax = tf.nn.softmax if tf.is_tensor(logits) else ops.softmax
        mixed = ops.matmul(softmax(logits), values)
        return to_output(ops.reshape(ops.transpose(mixed, (0, 2, 1, 3)), (-1, width)))


def layer_norm(x: Any) -> Any:
    """Standardises the last axis, without a learned scale or offset."""
    centered = x - ops.mean(x, axis=-1, keepdims=True)
    variance = ops.mean(centered * centered, axis=-1, keepdims=True)
    return centered / ops.sqrt(variance + _VARIANCE_FLOOR)


def small_dense(units: int = WIDTH, activation: str | None = None, **options: Any) -> keras.Layer:
    """A layer with ML-Agents' small initial weights, with which attention needs no warm-up."""
    return keras.layers.Dense(
        units, activation_named(activation), kernel_initializer=_small_weights(units), **options
    )


def _small_weights(units: int) -> keras.Initializer:
    return keras.initializers.RandomNormal(stddev=math.sqrt(0.125 / units))


def _embedded(rows: Any, context: Any, biased: bool) -> Any:
    _, count, size = rows.shape
    embed = small_dense(bias_initializer=_small_weights(WIDTH) if biased else "zeros")
    embedding = ops.reshape(embed(ops.reshape(rows, (-1, size))), (-1, count, WIDTH))
    if context is not None:
        # Equal to one dense layer on [context, entity], without a copy of the context per entity.
        embedding += ops.reshape(small_dense(use_bias=False)(context), (-1, 1, WIDTH))
    return keras.layers.Activation(silu)(embedding)


def _joined(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else ops.concatenate(parts, axis=1)
