"""Reads the mask that Keras attaches to a tensor, as after `Masking` or `Embedding`."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf


class _MaskReceiver(keras.layers.Layer):
    """Keras hands a tensor's mask only to the `call` of a layer."""

    def __init__(self) -> None:
        super().__init__(name="sequence_mask", autocast=False)
        self.supports_masking = True
        self.built = True

    def call(self, inputs: tf.Tensor, mask: tf.Tensor | None = None) -> list[tf.Tensor]:
        return [] if mask is None else [tf.cast(mask, tf.bool)]

    def compute_mask(self, inputs: tf.Tensor, previous_mask: tf.Tensor | None) -> None:
        return None


def sequence_mask(tensor: tf.Tensor, rank: int) -> tf.Tensor | None:
    """The Keras mask of `tensor`, false at padding. None unless it has one with `rank` axes."""
    return next((mask for mask in _MaskReceiver()(tensor) if mask.shape.rank == rank), None)


def keeping_mask(function: Callable[[tf.Tensor], Any], tensor: tf.Tensor) -> Any:
    """`function(tensor)`, with the Keras mask of `tensor`, which only a layer can pass on."""
    layer = keras.layers.Lambda(function, mask=lambda _, mask: mask, autocast=False, name="masked")
    return layer(tensor)
