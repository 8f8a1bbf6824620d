"""Independent Beta distributions, stretched onto bounds."""

from typing import Any, Self

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import (
    TensorLike,
    check_same_size,
    parameter_pair,
    split_params,
    static_bounds,
)
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.math import simplex
from tf_policy_dists.distributions.math.numerics import choose, in_density_dtype, softplus
from tf_policy_dists.distributions.math.squash import Squash
from tf_policy_dists.distributions.off_bounds import off_ends
from tf_policy_dists.distributions.random.gamma import draw_log_gamma
from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.specs.numbers import IMPOSSIBLE


def finite_bounds(low: TensorLike, high: TensorLike, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `low` and `high` as float64 [size], or raises unless they form finite intervals."""
    lows, highs = static_bounds(low, high, size)
    if not np.isfinite([lows, highs]).all():
        raise ValueError(
            f"A Beta needs finite `low` and `high`. Received: low={low}, high={high}. "
            "Use the Gaussian for a dimension with an open side."
        )
    return lows, highs


class Beta(Distribution):
    """action = low + (high - low) * x, where x has density x^(alpha - 1) (1 - x)^(beta - 1) / B.

    Dimensions are independent. Log-probs and the entropy are those of the action, scale included.
    `raw_sample` is log(x / (1 - x)), so it scores exactly where the action rounds to a bound. In
    `score`, an action on a bound counts as lying 2^-24 (float64: 2^-53) of half the range inside;
    one past a bound is impossible. The greedy action is the mean. Where a concentration isn't
    finite and positive, the action is in range, the log-prob is NaN and `valid` is false.

    Args:
        alpha: [..., A], above 0. A larger value pulls toward `high`.
        beta: Above 0; broadcasts against `alpha`. A larger value pulls toward `low`.
        low, high: Finite numbers, or arrays [A]. Equal bounds fix the dimension, which then adds 0
            to log-prob, entropy and KL.
        reparameterize: Whether gradients flow through samples.
        validate_args: Whether to raise for an invalid row. See `assert_valid`.

    Example:
        >>> dist = tpd.Beta([[3.0]], [[1.0]], low=0.0, high=8.0)
        >>> print(f"{dist.deterministic_sample()[0, 0]:.2f}")
        6.00
    """

    has_pathwise_draw = True

    def __init__(
        self,
        alpha: TensorLike,
        beta: TensorLike,
        low: TensorLike = 0.0,
        high: TensorLike = 1.0,
        reparameterize: bool = False,
        validate_args: bool = False,
    ) -> None:
        self.alpha, self.beta = parameter_pair(alpha, beta, "alpha", "beta")
        self.size: int = self.alpha.shape[-1]
        self.params = tf.concat([self.alpha, self.beta], -1)
        self.reparameterize = reparameterize
        self._bounds = Squash(*finite_bounds(low, high, self.size), self.alpha)
        self._low, self._high = np.float64(self._bounds.low), np.float64(self._bounds.high)
        self._range = self._high - self._low
        self._log_range = np.log(np.where(self._bounds.fixed, 1.0, self._range))
        self._concentrations, valid = simplex.usable_concentration(self.params)
        self._pairs = tf.stack(tf.split(self._concentrations, 2, -1), -1)
        self._valid = valid[..., : self.size] & valid[..., self.size :]  # GPUs can't split bools.
        if validate_args:
            self.assert_valid()

    @classmethod
    def from_params(cls, params: TensorLike, *args: Any, **options: Any) -> Self:
        """Builds the distribution from `params` [..., 2A]: alpha, then beta."""
        return cls(*split_params(params, "alpha, then beta"), *args, **options)

    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        log_gammas = draw_log_gamma(self._concentrations, noise, self.params)
        return self._from_log_weights(log_gammas, pathwise)

    def deterministic_draw(self) -> Draw:
        """The mean, with its log-prob."""
        return self._from_log_weights(tf.math.log(self._concentrations), self.reparameterize)

    def _from_log_weights(self, log_weights: tf.Tensor, pathwise: bool) -> Draw:
        raw = tf.cast(tf.subtract(*tf.split(log_weights, 2, -1)), self.params.dtype)
        return self.score_raw(raw if pathwise else tf.stop_gradient(raw))

    def score_raw(self, raw_sample: TensorLike) -> Draw:
        raw = self.as_action(raw_sample, self.size, "raw_sample")
        logit = raw if raw.dtype == tf.float64 else in_density_dtype(raw)
        # Measuring from the nearer bound keeps the action precise near that bound, and within it.
        action = tf.where(
            logit < 0,
            tf.sigmoid(logit) * self._range + self._low,
            -tf.sigmoid(-logit) * self._range + self._high,
        )
        return Draw(tf.cast(action, raw.dtype), raw, self._terms(in_density_dtype(logit)))

    def score(self, action: TensorLike) -> Draw:
        action = self.as_action(action, self.size)
        raw = 2 * self._bounds.raw(action)  # Since 2 sigmoid(2 y) - 1 = tanh(y).
        outside = ~self._bounds.contains(action) & self._valid
        # An infinite action would spoil the gradient even where `choose` drops its term.
        terms = self._terms(in_density_dtype(choose(outside, 0.0, raw)))
        return Draw(action, raw, choose(outside, IMPOSSIBLE, terms))

    def _terms(self, logit: tf.Tensor) -> tf.Tensor:
        log_shares = -softplus(tf.stack([-logit, logit], -1))
        return self._as_output(simplex.log_density(self._pairs, log_shares) - self._log_range)

    def _as_output(self, terms: tf.Tensor) -> tf.Tensor:
        """`terms` in the parameters' dtype: 0 in a fixed dimension, and NaN in an invalid one."""
        return simplex.rounded(self._bounds.drop_fixed(terms), self._valid, self.params.dtype)

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self._as_output(simplex.entropy(self._pairs) + self._log_range), -1)

    def check_comparable(self, other: Self) -> None:
        check_same_size(self.size, other.size)
        self._bounds.require_same(other._bounds)

    def kl_formula(self, other: Self) -> tf.Tensor:
        terms = self._as_output(simplex.kl(self._pairs, other._pairs))
        return tf.reduce_sum(other._as_output(terms), -1)

    def valid_terms(self) -> tf.Tensor:
        return self._valid

    def off_bounds(self, action: TensorLike) -> tf.Tensor:
        return off_ends(self.as_action(action, self.size), self._bounds.low, self._bounds.high)

    def diagnostics(self, raw_sample: TensorLike) -> dict[str, tf.Tensor]:
        return {"alpha": self.alpha, "beta": self.beta}

    def mean(self) -> tf.Tensor:
        mean = simplex.moments(self._pairs)[0][..., 0] * self._range + self._low
        return simplex.rounded(mean, self._valid, self.params.dtype)

    def variance(self) -> tf.Tensor:
        return self._as_output(simplex.moments(self._pairs)[1][..., 0] * self._range**2)

    def to_tfp(self) -> Any:
        """An `Independent` Beta, scaled and shifted. TFP has no form for a fixed dimension."""
        low, high = self._bounds.low, self._bounds.high
        if self._bounds.fixed.any():
            raise NotImplementedError(
                "TensorFlow Probability has no equivalent of a Beta with fixed dimensions. "
                f"Received bounds {low} to {high}."
            )
        import tensorflow_probability as tfp

        beta = tfp.distributions.Beta(self.alpha, self.beta)
        if low.any() or (high != 1).any():
            beta = tfp.bijectors.Shift(low)(tfp.bijectors.Scale(high - low)(beta))
        return tfp.distributions.Independent(beta, 1)
