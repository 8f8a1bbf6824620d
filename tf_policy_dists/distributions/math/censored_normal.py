"""The maths of a normal value that is clamped to an interval, one dimension at a time."""

import functools
import math

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import TensorLike
from tf_policy_dists.distributions.math.numerics import HALF_LOG_TWO_PI, clamp, non_negative


@functools.cache
def _tail_polynomial(dtype: tf.DType) -> list[np.floating]:
    """The coefficients of a polynomial in 2 t - 1 that approximates log(Phi(-x) / t) + x^2 / 2.

    Here t = 3 / (3 + x) maps x >= 0 onto (0, 1], where that function is smooth.
    """

    def exact(position: float) -> float:
        t = (position + 1) / 2
        x = 3 / t - 3
        if x < 3:
            return math.log(math.erfc(x / math.sqrt(2)) / 2 / t) + x**2 / 2
        # Laplace's continued fraction for density / tail mass.
        hazard = functools.reduce(lambda rest, level: x + level / rest, range(100, 0, -1), x)
        return -math.log(hazard * t) - HALF_LOG_TWO_PI

    degree = 24 if dtype == tf.float64 else 11
    nodes = np.polynomial.chebyshev.chebpts1(200)
    series = np.polynomial.chebyshev.chebfit(nodes, np.vectorize(exact)(nodes), degree)
    return list(np.polynomial.chebyshev.cheb2poly(series)[::-1].astype(dtype.as_numpy_dtype))


def log_normal_cdf(z: tf.Tensor) -> tf.Tensor:
    """log(Phi(z)) for a finite z, exact where Phi underflows, in ops that LiteRT and ONNX have."""
    distance = tf.where(z < 0, -z, z)
    t = 3 / (3 + distance)
    smooth = tf.math.polyval(_tail_polynomial(z.dtype), 2 * t - 1)
    log_tail = smooth + tf.math.log(t) - tf.square(distance) / 2
    return tf.where(z < 0, log_tail, tf.math.log(1 - tf.exp(log_tail)))


class CensoredNormal:
    """The distribution of clamp(mu + exp(log_sigma) * noise, low, high). Bounds may be infinite.

    It has a point mass on each bound and the normal density between them. `kl` and `moments`
    subtract nearly equal terms, so they need float64.

    Attributes:
        log_masses: [..., A, 2], the log-probability of the lower and of the upper bound.
    """

    def __init__(
        self, mu: tf.Tensor, log_sigma: tf.Tensor, low: TensorLike, high: TensorLike
    ) -> None:
        self._mu, self._log_sigma = mu, log_sigma
        self._low, self._high = tf.cast(low, mu.dtype), tf.cast(high, mu.dtype)
        # Each bound's z-score, signed so that Phi of it is the probability beyond that bound.
        # Clipping keeps its square finite.
        gaps = tf.clip_by_value(tf.stack([self._low - mu, mu - self._high], -1), -1e30, 1e30)
        self._z_scores = tf.clip_by_value(gaps * tf.exp(-log_sigma)[..., None], -1e15, 1e15)
        self.log_masses = log_normal_cdf(self._z_scores)

    def _inner_moments(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The integrals of 1, z and z^2 against the standard normal, between the bounds."""
        # Subtract CDFs in the tail nearer the interval, where a tiny mass doesn't round to 0.
        first, second = tf.unstack(self._z_scores, axis=-1)
        near, far = tf.where(first > second, first, second), tf.where(first > second, second, first)
        cdfs = tf.exp(log_normal_cdf(tf.stack([-near, far], -1)))
        mass = cdfs[..., 0] - cdfs[..., 1]
        density = tf.exp(-tf.square(self._z_scores) / 2 - HALF_LOG_TWO_PI)
        squares = mass + tf.reduce_sum(self._z_scores * density, -1)
        return mass, density[..., 0] - density[..., 1], squares

    def entropy(self) -> tf.Tensor:
        """-E[log p], where p is the mass on a bound and the density elsewhere."""
        mass, _, squares = self._inner_moments()
        on_bounds = tf.reduce_sum(tf.exp(self.log_masses) * self.log_masses, -1)
        return mass * (self._log_sigma + HALF_LOG_TWO_PI) + squares / 2 - on_bounds

    def kl(self, other: "CensoredNormal") -> tf.Tensor:
        """KL(self || other) for the same bounds. Never negative."""
        mass, first, squares = self._inner_moments()
        log_ratio = self._log_sigma - other._log_sigma
        shift = (self._mu - other._mu) * tf.exp(-other._log_sigma)
        inside = (
            mass * (tf.square(shift) / 2 - log_ratio)
            + first * shift * tf.exp(log_ratio)
            + squares * tf.math.expm1(2 * log_ratio) / 2
        )
        on_bounds = tf.exp(self.log_masses) * (self.log_masses - other.log_masses)
        return non_negative(inside + tf.reduce_sum(on_bounds, -1))

    def moments(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The mean and the variance."""
        mass, first, squares = self._inner_moments()
        # Measure in sigmas from the clamped mean. Otherwise the variance of a value that is nearly
        # always on a bound would be the difference of two large numbers.
        sigma, origin = tf.exp(self._log_sigma), clamp(self._mu, self._low, self._high)
        shift = (origin - self._mu) / sigma
        bounds = self._z_scores * [1, -1] - shift[..., None]
        masses = tf.exp(self.log_masses)
        mean = tf.reduce_sum(masses * bounds, -1) + first - shift * mass
        square = tf.reduce_sum(masses * tf.square(bounds), -1) + squares
        square += shift * (shift * mass - 2 * first)
        return origin + sigma * mean, tf.square(sigma) * non_negative(square - tf.square(mean))
