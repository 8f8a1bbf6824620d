"""A layer that scales an image of bytes by the values that it really holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.layers.normalization import CLIP

_BYTE_VALUES = np.arange(256)


@keras.saving.register_keras_serializable(package="tf_policy_dists")
class PeakScaling(keras.layers.Layer):
    """Computes min(x / peak, 5), where a channel's peak is its largest value in any `update`.

    A space's bounds don't tell pixels from codes: MiniGrid declares 0 to 255 and holds 0 to 10.
    Divided by 255, such codes are too close to tell apart. The channels are the last axis.

    Args:
        bound: A channel's divisor until it has held a value above 0.
    """

    def __init__(self, bound: float, **kwargs: Any) -> None:
        kwargs.setdefault("dtype", "float32")
        super().__init__(**kwargs)
        self.bound = bound

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self.peak = self.add_weight(input_shape[-1:], "zeros", trainable=False, name="peak")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        factors = 1 / tf.where(self.peak > 0, self.peak, self.bound)
        return tf.minimum(tf.cast(inputs, self.compute_dtype) * factors, CLIP)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape

    def update(self, rows: np.ndarray, pool: Callable[[np.ndarray], np.ndarray]) -> None:
        """Raises the peaks to those of `rows` [n, channels]. `pool` sums over all workers."""
        # Workers can only sum, so each votes for every byte value that a channel exceeds.
        votes = pool((rows.max(0, initial=0)[:, None] > _BYTE_VALUES).astype(np.float64))
        self.peak.assign(np.maximum(self.peak.numpy(), np.count_nonzero(votes, 1)))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "bound": self.bound}
