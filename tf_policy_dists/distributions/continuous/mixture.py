"""A mixture of diagonal Gaussians, for actions with several modes."""

import math
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import (
    TensorLike,
    check_same_size,
    float_tensor,
    leading_shape,
    parameter_pair,
    parameter_vector,
    static_bounds,
)
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.continuous.gaussian import Gaussian, squash_bounds
from tf_policy_dists.distributions.discrete.categorical import MultiCategorical
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.math.numerics import (
    choose,
    clamp,
    is_finite,
    keep_where,
    normal_log_density,
)
from tf_policy_dists.distributions.math.squash import Squash
from tf_policy_dists.distributions.off_bounds import off_ends
from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.specs.numbers import IMPOSSIBLE, positive_int

# This far from its mean, a component's log-density is below IMPOSSIBLE. Stopping here keeps it from
# overflowing, which would make the gradient NaN though another component explains the action.
_MOST_SIGMAS = 1e16


class MixtureGaussian(Distribution):
    """One of C diagonal Gaussians, chosen for the whole action, optionally squashed onto bounds.

        p(raw) = sum_k softmax(logits)_k prod_i Normal(raw_i; mu_ki, exp(log_sigma_ki))

    An action is [..., A], with a single log-prob term. The squash, and actions on or past a bound,
    are as for `Gaussian`. The greedy action is the squashed mean of the component with the largest
    weight; ties go to the lowest index. A logit of -inf turns its component off. If all are off, or
    a logit is NaN, or a mu or log-sigma isn't finite, the raw sample is 0, the log-prob is NaN and
    `valid` is false.

    Entropy and KL have no closed form: use `estimate_entropy` and `estimate_kl`. There is no
    reparameterised draw, since no gradient would reach the weights through it.

    Args:
        logits: [..., C], of the components' weights.
        mu: [..., C, A], each component's mean of the raw value.
        log_sigma: The log of its standard deviation; broadcasts against `mu`. It isn't clipped.
        tanh_squash: Whether to squash the raw value onto `low` to `high`, by default -1 to 1.
        low, high: Numbers, or arrays [A]. A side may be infinite, and equal bounds fix a dimension.
        validate_args: Whether to raise for an invalid row. See `assert_valid`.

    Attributes:
        choice: The `MultiCategorical` over the components. Its `probs()` are their weights.

    Example:
        >>> dist = tpd.MixtureGaussian([0.0, 1.0], mu=[[-2.0], [2.0]], log_sigma=-1.0)
        >>> print(f"{dist.deterministic_sample()[0]:.2f}, {dist.mean()[0]:.2f}")
        2.00, 0.92
    """

    def __init__(
        self,
        logits: TensorLike,
        mu: TensorLike,
        log_sigma: TensorLike,
        tanh_squash: bool = False,
        low: TensorLike = None,
        high: TensorLike = None,
        validate_args: bool = False,
    ) -> None:
        self.mu, self.log_sigma = parameter_pair(mu, log_sigma, "mu", "log_sigma")
        logits = parameter_vector(float_tensor(logits, "logits", self.mu.dtype), "logits")
        if not self.mu.shape[:-1].is_compatible_with(logits.shape):
            raise ValueError(
                "`logits` must be [..., C] and `mu` [..., C, A], with the same rows and C "
                f"components. Received shapes {logits.shape} and {self.mu.shape}."
            )
        self.size: int = self.mu.shape[-1]
        self.choice = MultiCategorical(logits)
        flat_shape = [*leading_shape(logits), logits.shape[-1] * self.size]
        normals = tf.concat([tf.reshape(x, flat_shape) for x in (self.mu, self.log_sigma)], -1)
        self.params = tf.concat([logits, normals], -1)
        bounds = static_bounds(*squash_bounds(tanh_squash, low, high), self.size)
        self._squash = Squash(*bounds, self.mu)
        # The log-sigma that scales noise. Below a floor, -71 in float32, sigma * noise underflows.
        limits = np.finfo(self.mu.dtype.as_numpy_dtype)
        self._log_scale = tf.maximum(self.log_sigma, math.log(limits.tiny / limits.eps))
        are_finite = tf.reduce_all(is_finite(normals), -1, keepdims=True)
        self._valid = self.choice.valid_terms() & are_finite
        if validate_args:
            self.assert_valid()

    @classmethod
    def from_params(cls, params: TensorLike, components: int, *args: Any, **options: Any) -> Self:
        """Builds the distribution from `params` [..., C + 2CA]: logits, mu, then log-sigma."""
        return cls(*split_mixture(params, components), *args, **options)

    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        index = self.choice.sample(seed=noise)
        sigma = tf.exp(self._of_component(self._log_scale, index))
        return self._from_component(index, sigma * noise.normal(self.params, self.size))

    def deterministic_draw(self) -> Draw:
        """The squashed mean of the component with the largest weight, with its log-prob."""
        index = self.choice.deterministic_sample()
        return self._from_component(index, tf.zeros([self.size], self.params.dtype))

    def _of_component(self, values: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
        """`values` [..., C, A] at `index` [..., 1], as [..., A] with no gradient."""
        is_chosen = tf.equal(_for_each_component(index), np.arange(values.shape[-2])[:, None])
        return tf.stop_gradient(tf.reduce_sum(keep_where(is_chosen, values, 0.0), -2))

    def _from_component(self, index: tf.Tensor, offset: tf.Tensor) -> Draw:
        """The draw whose raw value lies `offset` [..., A] from the mean of component `index`."""
        centre = self._of_component(self.mu, index)
        raw = keep_where(self._valid, centre + offset, 0.0)
        # Subtract the means first: at a tiny sigma, `raw` has rounded the offset away.
        deviations = (_for_each_component(centre) - self.mu) + _for_each_component(offset)
        return Draw(self._squash.action(raw), raw, self._term(raw, deviations))

    def score_raw(self, raw_sample: TensorLike) -> Draw:
        raw = self.as_action(raw_sample, self.size, "raw_sample")
        term = self._term(raw, _for_each_component(raw) - self.mu)
        return Draw(self._squash.action(raw), raw, term)

    def score(self, action: TensorLike) -> Draw:
        action = self.as_action(action, self.size)
        raw, is_number = self._squash.raw(action), is_finite(action)
        is_inside = tf.reduce_all(self._squash.contains(action) & is_number, -1, keepdims=True)
        # An infinity or a NaN would spoil the gradient even where `choose` drops its term.
        usable = keep_where(is_number, raw, 0.0)
        term = self._term(usable, _for_each_component(usable) - self.mu)
        return Draw(action, raw, choose(~is_inside & self._valid, IMPOSSIBLE, term))

    def _term(self, raw: tf.Tensor, deviations: tf.Tensor) -> tf.Tensor:
        """The log-prob [..., 1] of `raw`, which lies `deviations` [..., C, A] from the means."""
        noise = clamp(deviations * tf.exp(-self._log_scale), -_MOST_SIGMAS, _MOST_SIGMAS)
        normals = self._squash.drop_fixed(normal_log_density(noise, self.log_sigma))
        # Far in the tails a log-density is so large that adding a log-weight to it would round the
        # weight away. So the densities lose their peak first, and the sums then lose theirs.
        best, by_component = _less_peak(tf.reduce_sum(normals, -1))
        peak, joint = _less_peak(by_component + self.choice.log_probs())
        mixed = best + peak + tf.math.log(tf.reduce_sum(tf.exp(joint), -1, keepdims=True))
        term = choose(mixed <= IMPOSSIBLE, IMPOSSIBLE, mixed + self._squash.correction(raw))
        return keep_where(self._valid, term, math.nan)

    def check_comparable(self, other: Self) -> None:
        check_same_size(self.size, other.size)
        self._squash.require_same(other._squash)

    def valid_terms(self) -> tf.Tensor:
        return self._valid

    def off_bounds(self, action: TensorLike) -> tf.Tensor:
        return off_ends(self.as_action(action, self.size), self._squash.low, self._squash.high)

    def diagnostics(self, raw_sample: TensorLike) -> dict[str, tf.Tensor]:
        raw = self.as_action(raw_sample, self.size, "raw_sample")
        return {
            "mu": self.mu,
            "log_sigma": self.log_sigma,
            "squash_correction": self._squash.correction(raw),
            "choice_entropy": self.choice.entropy(),
        }

    def _components(self) -> Gaussian:
        """The squashed components, as rows [..., C]."""
        low, high = self._squash.low, self._squash.high
        return Gaussian(self.mu, self.log_sigma, tanh_squash=True, low=low, high=high)

    def _average(self, values: tf.Tensor) -> tf.Tensor:
        """The mean of `values` [..., C, A] under the components' weights."""
        return tf.reduce_sum(self.choice.probs()[..., None] * values, -2)

    def mean(self) -> tf.Tensor:
        """The mean action, [..., A]. It may lie between the modes, so don't act on it."""
        return self._average(self._components().mean())

    def variance(self) -> tf.Tensor:
        """The action's variance, [..., A]: that within the components, plus that between them."""
        components = self._components()
        means = components.mean()
        between = tf.square(means - _for_each_component(self._average(means)))
        return self._average(components.variance() + between)

    def to_tfp(self) -> Any:
        """A `MixtureSameFamily` of the components. It refuses the bounds that `Gaussian` does."""
        from tensorflow_probability import distributions as tfd

        choice = tfd.Categorical(self.choice.params)
        return tfd.MixtureSameFamily(choice, self._components().to_tfp())


def split_mixture(params: TensorLike, components: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Cuts `params` [..., C + 2CA] into logits [..., C], and mu and log-sigma, each [..., C, A]."""
    params, count = parameter_vector(params, "params"), positive_int(components, "components")
    size, rest = divmod(params.shape[-1] - count, 2 * count)
    if rest or size < 1:
        raise ValueError(
            f"`params` must have width C + 2CA for C = {count} components of A dimensions: logits, "
            f"mu, then log-sigma. Received shape {params.shape}."
        )
    logits, mu, log_sigma = tf.split(params, [count, count * size, count * size], -1)
    shape = [*leading_shape(params), count, size]
    return logits, tf.reshape(mu, shape), tf.reshape(log_sigma, shape)


def _for_each_component(values: tf.Tensor) -> tf.Tensor:
    """[..., A] as [..., 1, A]. LiteRT can't convert `[..., None, :]` with several open sizes."""
    return tf.expand_dims(values, -2)


def _less_peak(values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The largest of `values` [..., C], as [..., 1] with no gradient, and `values` minus that."""
    peak = tf.stop_gradient(tf.reduce_max(values, -1, keepdims=True))
    return peak, values - peak
