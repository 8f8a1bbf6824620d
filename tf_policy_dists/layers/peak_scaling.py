"""A layer that scales an image of bytes by the values that it really holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

# A channel's peak is this quantile of its values above 0, so that a few bright pixels, such as a
# cursor's, don't set it.
_COVERED = 0.75


@keras.saving.register_keras_serializable(package="tf_policy_dists")
class PeakScaling(keras.layers.Layer):
    """Computes r = x / peak up to 1, and 1 + log(r) above. The channels are the last axis.

    A space's bounds don't tell pixels from codes: MiniGrid declares 0 to 255 and holds 0 to 10.
    Divided by 255, such codes are too close to tell apart. So a channel's peak is set by the first
    `update` that shows it above 0. It then stays, since trained weights rely on it.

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
        ratio = tf.cast(inputs, self.compute_dtype) * factors
        return tf.minimum(ratio, 1.0) + tf.math.log(tf.maximum(ratio, 1.0))

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape

    def update(self, rows: np.ndarray, pool: Callable[[np.ndarray], np.ndarray]) -> None:
        """Sets the missing peaks from `rows` [..., channels]. `pool` sums over all workers."""
        peak = self.peak.numpy()
        if peak.all():
            return
        # Workers can only sum, so they pool how often each channel holds each byte above 0.
        counts = np.zeros((len(peak), 255))
        for channel in np.flatnonzero(peak == 0):
            values = rows[..., channel]
            values = np.ceil(values[values > 0].astype(np.float32)).clip(max=255).astype(int)
            counts[channel] = np.bincount(values - 1, minlength=255)
        totals = pool(counts).cumsum(1)
        found = 1 + (totals < _COVERED * totals[:, -1:]).sum(1)
        self.peak.assign(np.where(totals[:, -1] > 0, found, peak))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "bound": self.bound}
