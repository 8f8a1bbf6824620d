"""The Gaussian whose draws are clamped to bounds."""

import math
from typing import Any, Self

import tensorflow as tf

from tf_policy_dists.arguments import TensorLike, check_same_size, split_params
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.continuous.gaussian import Gaussian
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.math.censored_normal import CensoredNormal
from tf_policy_dists.distributions.math.numerics import choose, clamp
from tf_policy_dists.distributions.math.squash import Squash
from tf_policy_dists.distributions.random.noise import Noise, Seed
from tf_policy_dists.specs.numbers import IMPOSSIBLE


class ClippedGaussian(Distribution):
    """Independent normals, clamped: action = clamp(mu + exp(log_sigma) * noise, low, high).

    A bound holds all the probability beyond it (Fujita and Maeda, 2018). So the log-prob of an
    action on a bound is the log of that mass, exact however far the mean is, and between the bounds
    it is the normal density. The entropy and KL count both parts. An action past a bound is
    impossible. A `raw_sample` is the unclamped value, and is scored as the action that it clamps
    to. Where a parameter isn't finite, the action is in range, the log-prob is NaN and `valid` is
    false.

    Args:
        mu: [..., A], the mean of the raw value.
        log_sigma: The log of its standard deviation; broadcasts against `mu`. It isn't clipped.
        low, high: Numbers, arrays [A] or tensors [..., A]. Either side may be infinite. Equal
            bounds fix the dimension, which then adds 0 to log-prob, entropy and KL.
        tanh_mean: Whether to first squash `mu` onto the bounds, as `Gaussian` squashes a draw. The
            `mu` attribute is then the squashed value.
        reparameterize: Whether gradients flow through samples. The log-prob jumps at a bound, so
            for an entropy bonus differentiate `entropy`, not the log-prob of a draw.
        validate_args: Whether to raise for an invalid row. See `assert_valid`.

    Example:
        >>> dist = tpd.ClippedGaussian([[1.0]], [[0.0]], low=-1.0, high=1.0)
        >>> print(f"{tf.exp(dist.log_prob([[1.0]]))[0]:.2f}")
        0.50
    """

    has_pathwise_draw = True

    def __init__(
        self,
        mu: TensorLike,
        log_sigma: TensorLike,
        low: TensorLike = -1.0,
        high: TensorLike = 1.0,
        tanh_mean: bool = False,
        reparameterize: bool = False,
        validate_args: bool = False,
    ) -> None:
        normal = Gaussian(mu, log_sigma, reparameterize=reparameterize)
        self.params, self.size = normal.params, normal.size
        self.reparameterize = reparameterize
        self._bounds = Squash(low, high, normal.mu)
        self._valid = normal.valid_terms() & self._bounds.ordered
        if tanh_mean:
            squashed = self._bounds.action(normal.mu)
            normal = Gaussian(squashed, normal.log_sigma, reparameterize=reparameterize)
        self._normal, self.mu, self.log_sigma = normal, normal.mu, normal.log_sigma
        if validate_args:
            self.assert_valid()

    @classmethod
    def from_params(cls, params: TensorLike, *args: Any, **options: Any) -> Self:
        """Builds the distribution from `params` [..., 2A]: mu, then log-sigma."""
        return cls(*split_params(params, "mu, then log-sigma"), *args, **options)

    def _censored(self, dtype: tf.DType) -> CensoredNormal:
        mu, log_sigma = tf.cast(self.mu, dtype), tf.cast(self.log_sigma, dtype)
        return CensoredNormal(mu, log_sigma, self._bounds.low, self._bounds.high)

    def _as_output(self, terms: tf.Tensor) -> tf.Tensor:
        """`terms` in the parameters' dtype: 0 in a fixed dimension, and NaN in an invalid one."""
        terms = self._bounds.drop_fixed(tf.cast(terms, self.mu.dtype))
        return choose(~self._valid, math.nan, terms)

    def _clamped(self, plain: Draw) -> Draw:
        """Clamps a draw of the plain normal, and scores the action that results."""
        raw, low, high = plain.raw_sample, self._bounds.low, self._bounds.high
        at_low, at_high = tf.unstack(self._censored(raw.dtype).log_masses, axis=-1)
        terms = tf.where(raw <= low, at_low, tf.where(raw >= high, at_high, plain.log_prob_terms))
        return Draw(clamp(raw, low, high), raw, self._as_output(terms))

    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        return self._clamped(self._normal.draw(seed=noise, reparameterize=pathwise))

    def deterministic_draw(self) -> Draw:
        """The clamped mean, with its log-prob."""
        return self._clamped(self._normal.deterministic_draw())

    def score(self, action: TensorLike) -> Draw:
        _, action, terms = self._clamped(self._normal.score(action))
        outside = ~self._bounds.contains(action) & self._valid
        return Draw(action, action, choose(outside, IMPOSSIBLE, terms))

    def score_raw(self, raw_sample: TensorLike) -> Draw:
        return self._clamped(self._normal.score_raw(raw_sample))

    def entropy(self) -> tf.Tensor:
        """-E[log_prob], [...], over both the masses on the bounds and the density between them."""
        return tf.reduce_sum(self._as_output(self._censored(self.mu.dtype).entropy()), -1)

    def check_comparable(self, other: Self) -> None:
        check_same_size(self.size, other.size)
        self._bounds.require_same(other._bounds)

    def kl_formula(self, other: Self) -> tf.Tensor:
        terms = self._censored(tf.float64).kl(other._censored(tf.float64))
        return tf.reduce_sum(self._as_output(terms), -1)

    def estimate_entropy(self, seed: Seed = None) -> tf.Tensor:
        """The exact `entropy`. A pathwise estimate would miss the log-prob's jump at a bound."""
        return self.entropy()

    def estimate_kl(self, other: Distribution, seed: Seed = None) -> tf.Tensor:
        """The exact `kl`. A pathwise estimate would miss the log-prob's jump at a bound."""
        return self.kl(other)

    def valid_terms(self) -> tf.Tensor:
        return self._valid

    def diagnostics(self, raw_sample: TensorLike) -> dict[str, tf.Tensor]:
        return {"mu": self.mu, "log_sigma": self.log_sigma}

    def mean(self) -> tf.Tensor:
        """The exact mean of the clamped action, [..., A]."""
        return tf.cast(self._censored(tf.float64).moments()[0], self.mu.dtype)

    def variance(self) -> tf.Tensor:
        """The exact variance of the clamped action, [..., A]."""
        return tf.cast(self._censored(tf.float64).moments()[1], self.mu.dtype)
