"""The diagonal Gaussian, plain or squashed onto bounds."""

import copy
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import (
    TensorLike,
    check_same_size,
    parameter_pair,
    split_params,
)
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.math import large_batches
from tf_policy_dists.distributions.math.export_ops import export_target
from tf_policy_dists.distributions.math.numerics import (
    HALF_LOG_TWO_PI,
    choose,
    clamp,
    exp_remainder,
    is_finite,
    keep_where,
    normal_log_density,
    normal_quadrature,
)
from tf_policy_dists.distributions.math.rows import select_rows
from tf_policy_dists.distributions.math.squash import Squash
from tf_policy_dists.distributions.off_bounds import off_ends
from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.specs.numbers import IMPOSSIBLE


def squash_bounds(tanh_squash: bool, low: TensorLike, high: TensorLike) -> tuple[Any, Any]:
    """The bounds that a Gaussian's options stand for."""
    if low is None and high is None:
        return (-1.0, 1.0) if tanh_squash else (-math.inf, math.inf)
    if not tanh_squash:
        raise ValueError(
            f"`low` and `high` scale the squashed value, so they need `tanh_squash=True`. "
            f"Received: low={low}, high={high}. To clamp instead, use the clipped Gaussian."
        )
    return low, high


class Gaussian(Distribution):
    """Independent normals, raw = mu + exp(log_sigma) * noise, optionally squashed onto bounds.

    With `tanh_squash`, action = centre + half_range * tanh(raw). Log-probs and the entropy are
    those of the action, squash and scale included. An action on a bound is scored as though it
    lay 2^-24 (float64: 2^-53) of half the range inside; one past a bound is impossible. Where a
    parameter isn't finite, the raw sample is 0, the log-prob is NaN and `valid` is false.

    Args:
        mu: [..., A], the mean of the raw value.
        log_sigma: The log of its standard deviation; broadcasts against `mu`. It isn't clipped.
        tanh_squash: Whether to squash the raw value onto `low` to `high`, by default -1 to 1.
        reparameterize: Whether gradients flow through samples.
        low, high: Numbers, arrays [A], or tensors [..., A] for bounds that differ by row. With one
            infinite side, softplus takes the place of tanh; with two, nothing does. Equal bounds
            fix the dimension, which then adds 0 to log-prob, entropy and KL.
        validate_args: Whether to raise for an invalid row. See `assert_valid`.

    Example:
        >>> dist = tpd.Gaussian([[2.0]], [[0.0]], tanh_squash=True, low=0.0, high=10.0)
        >>> print(f"{dist.deterministic_sample()[0, 0]:.4f}")
        9.8201
    """

    has_pathwise_draw = True

    def __init__(
        self,
        mu: TensorLike,
        log_sigma: TensorLike,
        tanh_squash: bool = False,
        reparameterize: bool = False,
        low: TensorLike = None,
        high: TensorLike = None,
        validate_args: bool = False,
    ) -> None:
        self.mu, self.log_sigma = parameter_pair(mu, log_sigma, "mu", "log_sigma")
        self.size: int = self.mu.shape[-1]
        self.params = tf.concat([self.mu, self.log_sigma], -1)
        self.reparameterize = reparameterize
        self._squash = Squash(*squash_bounds(tanh_squash, low, high), self.mu)
        self._valid = self._find_valid()
        if validate_args:
            self.assert_valid()

    @classmethod
    def from_params(cls, params: TensorLike, *args: Any, **options: Any) -> Self:
        """Builds the distribution from `params` [..., 2A]: mu, then log-sigma."""
        return cls(*split_params(params, "mu, then log-sigma"), *args, **options)

    def _find_valid(self) -> tf.Tensor:
        valid = is_finite(self.mu) & is_finite(self.log_sigma)
        return valid if self._squash.is_static else valid & self._squash.ordered

    def _elementwise(self, method: Callable[..., Any], *tensors: tf.Tensor) -> Any:
        """`method(self, *tensors)`, run on transposed tensors if the batch is large.

        `method` must therefore be elementwise: it can't assume which axis holds the dimensions.
        """
        if not (self._squash.is_static and large_batches.transposes_vectors(self.mu, *tensors)):
            return method(self, *tensors)

        def on_transposed_copy(mu: tf.Tensor, log_sigma: tf.Tensor, *tensors: tf.Tensor) -> Any:
            dist = copy.copy(self)
            dist.mu, dist.log_sigma, dist._squash = mu, log_sigma, self._squash.transposed()
            dist._valid = dist._find_valid()
            return method(dist, *tensors)

        return large_batches.on_transposes(on_transposed_copy, self.mu, self.log_sigma, *tensors)

    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        return self._from_noise(noise.normal(self.mu, self.size), pathwise)

    def deterministic_draw(self) -> Draw:
        return self._from_noise(tf.zeros_like(self.mu), self.reparameterize)

    def _draw_or_greedy(self, noise: Noise, greedy_rows: tf.Tensor) -> Draw:
        if type(self) is not Gaussian:  # A subclass may draw, or act greedily, in another way.
            return super()._draw_or_greedy(noise, greedy_rows)
        standard = noise.normal(self.mu, self.size)
        standard = select_rows(greedy_rows, tf.zeros_like(self.mu), standard)
        return self._from_noise(standard, self.reparameterize)

    def _from_noise(self, noise: tf.Tensor, pathwise: bool) -> Draw:
        return self._elementwise(lambda dist, noise: dist._transform(noise, pathwise), noise)

    def _transform(self, noise: tf.Tensor, pathwise: bool) -> Draw:
        sigma = tf.exp(self.log_sigma)
        if not pathwise and export_target() != "converter":  # A converted file has no gradients.
            # Give `noise` the gradient of (raw - mu) / sigma with raw held fixed, and keep its
            # value: computing raw - mu would round it away when sigma is tiny. `limit` prevents
            # overflow. Beyond it (a float32 log-sigma of ±85) the gradient is no longer exact.
            limit = float(np.finfo(sigma.dtype.as_numpy_dtype).max) / 32
            unit = clamp(sigma, 1 / limit, limit)
            noise = (tf.stop_gradient(self.mu) - self.mu + tf.stop_gradient(unit * noise)) / unit
        raw = self.mu + sigma * noise
        raw = keep_where(self._valid, raw if pathwise else tf.stop_gradient(raw), 0.0)
        return Draw(self._squash.action(raw), raw, self._terms(noise, raw))

    def score_raw(self, raw_sample: TensorLike) -> Draw:
        raw = self.as_action(raw_sample, self.size, "raw_sample")
        terms = self._elementwise(Gaussian._raw_terms, raw)
        return Draw(self._squash.action(raw), raw, terms)

    def score(self, action: TensorLike) -> Draw:
        action = self.as_action(action, self.size)
        return self._elementwise(Gaussian._score, action)

    def _score(self, action: tf.Tensor) -> Draw:
        raw = self._squash.raw(action)
        is_number = is_finite(action)
        outside = ~(self._squash.contains(action) & is_number) & self._valid
        # An infinity or a NaN would spoil the gradient even where `choose` drops its term.
        terms = self._raw_terms(keep_where(is_number, raw, 0.0))
        return Draw(action, raw, choose(outside, IMPOSSIBLE, terms))

    def _raw_terms(self, raw: tf.Tensor) -> tf.Tensor:
        return self._terms((raw - self.mu) * tf.exp(-self.log_sigma), raw)

    def _terms(self, noise: tf.Tensor, raw: tf.Tensor) -> tf.Tensor:
        normal = normal_log_density(noise, self.log_sigma)
        terms = tf.maximum(normal - self._squash.log_derivative(raw), IMPOSSIBLE)  # Never -inf.
        terms = self._squash.drop_fixed(terms)
        return keep_where(self._valid, terms, math.nan)

    def entropy(self) -> tf.Tensor:
        """The entropy of the action, [...]. The squash's share is within 3e-6 a dimension."""
        return tf.reduce_sum(self._elementwise(Gaussian._entropy_terms), -1)

    def _entropy_terms(self) -> tf.Tensor:
        squash = self._squash.expected_log_derivative(self.mu, self.log_sigma)
        return self._squash.drop_fixed(self.log_sigma + (HALF_LOG_TWO_PI + 0.5) + squash)

    def check_comparable(self, other: Self) -> None:
        check_same_size(self.size, other.size)
        self._squash.require_same(other._squash)

    def kl_formula(self, other: Self) -> tf.Tensor:
        # Both sides have the same squash, which cancels out.
        shift = (self.mu - other.mu) * tf.exp(-other.log_sigma)
        terms = (tf.square(shift) + exp_remainder(2 * (self.log_sigma - other.log_sigma))) / 2
        return tf.reduce_sum(self._squash.drop_fixed(terms), -1)

    def valid_terms(self) -> tf.Tensor:
        return self._valid

    def off_bounds(self, action: TensorLike) -> tf.Tensor:
        if self._is_plain():
            return action
        return off_ends(self.as_action(action, self.size), self._squash.low, self._squash.high)

    def diagnostics(self, raw_sample: TensorLike) -> dict[str, tf.Tensor]:
        raw = self.as_action(raw_sample, self.size, "raw_sample")
        correction = self._squash.correction(raw)[..., 0]
        return {"mu": self.mu, "log_sigma": self.log_sigma, "squash_correction": correction}

    def mean(self) -> tf.Tensor:
        """The mean action, [..., A]. If squashed, by quadrature: within 1e-5 to log-sigma 3."""
        return self._moments()[0]

    def variance(self) -> tf.Tensor:
        """The action's variance, [..., A]. If squashed, by the quadrature of `mean`."""
        return self._moments()[1]

    def _is_plain(self) -> bool:
        squash = self._squash
        return squash.is_static and bool(np.isinf([squash.low, squash.high]).all())

    def _moments(self) -> tuple[tf.Tensor, tf.Tensor]:
        if self._is_plain():
            return self.mu, tf.exp(2 * self.log_sigma)
        nodes, weights = normal_quadrature(self.mu.dtype)
        nodes = tf.reshape(nodes, [-1] + [1] * self.mu.shape.rank)
        actions = self._squash.action(self.mu + tf.exp(self.log_sigma) * nodes)
        mean = tf.tensordot(weights, actions, 1)
        return mean, tf.tensordot(weights, tf.square(actions - mean), 1)

    def to_tfp(self) -> Any:
        """An `Independent` normal, or its image under a sigmoid. Mixed bounds are refused."""
        import tensorflow_probability as tfp

        normal = tfp.distributions.Normal(self.mu, tf.exp(self.log_sigma))
        if not self._is_plain():
            low, high = self._squash.low, self._squash.high
            if self._squash.is_static and not (np.isfinite(high - low) & (low < high)).all():
                raise NotImplementedError(
                    "TensorFlow Probability has no equivalent of a Gaussian with fixed or "
                    f"half-bounded dimensions. Received bounds {low} to {high}."
                )
            normal = tfp.bijectors.Sigmoid(low, high)(
                tfp.bijectors.Scale(tf.cast(2, normal.dtype))(normal)
            )
        return tfp.distributions.Independent(normal, 1)
