"""A layer that standardises observations by running statistics, so that exports include them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

CLIP = 5.0


@keras.saving.register_keras_serializable(package="tf_policy_dists")
class RunningNormalizer(keras.layers.Layer):
    """Computes clip((x - mean) / sqrt(variance), -5, 5) for each element of a row.

    As in ML-Agents, variance = (1 + sum of squared deviations) / (1 + count). It is 1 before any
    data and never 0, so the divisor needs no epsilon. The statistics change only in `update`.
    """

    def __init__(self, **kwargs: Any) -> None:
        # Half precision would lose a small spread around a large mean.
        kwargs.setdefault("dtype", "float32")
        super().__init__(**kwargs)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        shape = input_shape[1:]
        self.mean = self.add_weight(shape, "zeros", trainable=False, name="mean")
        self.variance = self.add_weight(shape, "ones", trainable=False, name="variance")
        self.count = self.add_weight((), "zeros", "int64", trainable=False, name="count")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        standard = (tf.cast(inputs, self.compute_dtype) - self.mean) / tf.sqrt(self.variance)
        return tf.clip_by_value(standard, -CLIP, CLIP)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape

    def update(self, rows: np.ndarray, pool: Callable[[np.ndarray], np.ndarray]) -> None:
        """Adds `rows` [n, ...] to the statistics. `pool` sums an array over all workers."""
        mean, variance = (np.asarray(x.numpy(), np.float64) for x in (self.mean, self.variance))
        count = int(self.count.numpy())
        deviations = rows - mean
        added, first, second = pool(
            np.stack([np.full_like(mean, len(rows)), deviations.sum(0), (deviations**2).sum(0)])
        )
        if not (total := count + int(added.flat[0])):
            return
        squares = variance * (count + 1) + np.maximum(second - first**2 / total, 0)
        self.mean.assign(mean + first / total)
        self.variance.assign(squares / (total + 1))
        self.count.assign(total)
