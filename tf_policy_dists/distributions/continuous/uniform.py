"""Uniform distributions on a box of real numbers or integers."""

import math
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import TensorLike, rows_of, uncast_tensor, with_width
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.math.numerics import choose, clamp
from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.specs.numbers import IMPOSSIBLE

# A random integer is 80 random bits modulo the range. Adding the bits 16 at a time, and taking the
# remainder each time, keeps int64 from overflowing.
_DIGITS, _BASE = 5, 2**16
MAX_INTEGERS = 2**47


class Uniform(Distribution):
    """Independent uniform values from `low` to `high`, both included.

    The greedy action is the midpoint.

    Args:
        params: [..., A]. It gives the leading shape and the dtype; its values are ignored.
        low, high: Finite arrays [A]. If they hold integers, so do the actions, up to 2^47 of them
            in a dimension. Equal bounds fix a dimension, which adds 0 to log-prob and entropy.
    """

    def __init__(self, params: tf.Tensor, low: np.ndarray, high: np.ndarray) -> None:
        self.params = params
        self._is_integer = low.dtype.kind == "i"
        self._dtype = tf.int64 if self._is_integer else params.dtype
        self.low, self.high = (x.astype(self._dtype.as_numpy_dtype) for x in (low, high))
        # Halving first keeps the widest range finite.
        low, high = self.low.astype(np.float64) / 2, self.high.astype(np.float64) / 2
        self._centre, self._half_range = low + high, high - low
        half_volume = self._half_range + 0.5 * self._is_integer
        self._log_volume = np.log(np.where(half_volume > 0, half_volume, 0.5)) + math.log(2)

    def _in_every_row(self, values: np.ndarray, dtype: tf.DType | None = None) -> tf.Tensor:
        zeros = tf.zeros_like(self.params, dtype)
        return zeros + values.astype(zeros.dtype.as_numpy_dtype)

    def _scored(self, action: tf.Tensor) -> Draw:
        inside = (action >= self.low) & (action <= self.high)
        terms = tf.where(inside, self._in_every_row(-self._log_volume), IMPOSSIBLE)
        return Draw(action, action, terms)

    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        size = len(self.low)
        if not self._is_integer:
            action = (2 * noise.uniform(self.params, size) - 1) * self._half_range + self._centre
            return self._scored(clamp(action, self.low, self.high))
        offset: Any = 0
        for _ in range(_DIGITS):
            digit = tf.cast(noise.uniform(self.params, size) * _BASE, tf.int64)
            offset = (digit + offset * _BASE) % (self.high - self.low + 1)
        return self._scored(offset + self.low)

    def deterministic_draw(self) -> Draw:
        middle = self.low + (self.high - self.low) // 2 if self._is_integer else self._centre
        return self._scored(self._in_every_row(middle, self._dtype))

    def score(self, action: TensorLike) -> Draw:
        given = uncast_tensor(action, self._dtype)
        given = with_width(given, len(self.low), "action", "one per dimension")
        given = rows_of(given, self.params, "action")
        draw = self._scored(tf.cast(given, self._dtype))
        if not self._is_integer:
            return draw
        is_fraction = tf.not_equal(tf.cast(draw.sample, given.dtype), given)
        return draw._replace(log_prob_terms=choose(is_fraction, IMPOSSIBLE, draw.log_prob_terms))

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self._in_every_row(self._log_volume), -1)

    def check_comparable(self, other: Self) -> None:
        if not np.array_equal([self.low, self.high], [other.low, other.high]):
            raise ValueError(
                f"KL needs the same `low` and `high` in both distributions. Received bounds "
                f"{self.low} to {self.high}, and {other.low} to {other.high}."
            )

    def kl_formula(self, other: Self) -> tf.Tensor:
        return tf.zeros_like(self.entropy() + other.entropy())

    def valid_terms(self) -> tf.Tensor:
        return tf.ones_like(self.params, tf.bool)

    def mean(self) -> tf.Tensor:
        return self._in_every_row(self._centre)

    def variance(self) -> tf.Tensor:
        return self._in_every_row(self._half_range * (self._half_range + self._is_integer) / 3)

    def to_tfp(self) -> Any:
        """An `Independent` uniform. TFP has no form for integers or fixed dimensions."""
        if self._is_integer or not self._half_range.all():
            return super().to_tfp()
        from tensorflow_probability import distributions as tfd

        return tfd.Independent(tfd.Uniform(self._in_every_row(self.low), self.high), 1)
