"""A fixed action, with optional exploration noise."""

import math
import numbers
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import (
    TensorLike,
    check_member_shape,
    leading_shape,
    parameter_vector,
    rows_of,
    scalar_like,
    uncast_tensor,
)
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.continuous.gaussian import squash_bounds
from tf_policy_dists.distributions.draw import Draw, greedy_draw
from tf_policy_dists.distributions.math.censored_normal import CensoredNormal
from tf_policy_dists.distributions.math.numerics import choose, clamp, is_finite, keep_where
from tf_policy_dists.distributions.math.squash import Squash
from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.specs.numbers import IMPOSSIBLE, python_number

# How far a scored action may lie from the greedy one. The same weights give slightly different
# floats in eager mode, under XLA and in an export.
_TOLERANCE = 1e-4


def clamp_bounds(tanh_squash: bool, low: TensorLike, high: TensorLike) -> tuple[Any, Any]:
    """`low` and `high` or, if both are None, -1 and 1 with `tanh_squash` and no bounds without."""
    return squash_bounds(tanh_squash, None, None) if low is None and high is None else (low, high)


def check_noise(noise_sigma: TensorLike, noise_clip: TensorLike = None) -> None:
    """Raises unless each is None or one number of at least 0. A tensor's value isn't checked."""
    if noise_sigma is None and noise_clip is not None:
        raise ValueError(
            f"`noise_clip` limits the noise, so it needs `noise_sigma`. Received: {noise_clip}."
        )
    for name, given in (("noise_sigma", noise_sigma), ("noise_clip", noise_clip)):
        value = python_number(given)
        is_number = isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
        if not (value is None or is_number or (tf.is_tensor(value) and not len(value.shape))):
            raise ValueError(
                f"`{name}` must be one finite number of at least 0, or None. Received: {value!r}."
            )


def _zero_or(value: float, is_zero: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """0 where `is_zero` holds, and `value` elsewhere."""
    return tf.where(is_zero, tf.zeros((), dtype), tf.constant(value, dtype))


class Deterministic(Distribution):
    """One action per row, with optional exploration noise and clamping, as in DDPG and TD3.

    greedy = clamp(action), and sample = clamp(greedy + noise), where the noise is
    `noise_sigma` * normal, limited to +-`noise_clip`. `raw_sample` is greedy + noise.

    The noise isn't scored (`ClippedGaussian` scores it). The log-prob is 0 for any action that can
    occur, to within 1e-4 (relative above 1), and -1e30 for any other. The entropy is 0. KL is 0
    between equal greedy actions and infinite otherwise. Where `action` isn't finite it counts as 0,
    the log-prob is NaN and `valid` is false.

    Args:
        action: [..., A], from a network or a planner. Integers stay integers if no other argument
            changes them.
        tanh_squash: Whether to squash `action` onto the bounds as `Gaussian` does, by default
            -1 to 1, instead of clamping it.
        reparameterize: Whether gradients flow through samples.
        low, high: Numbers, arrays [A] or tensors [..., A]. Either side may be infinite.
        noise_sigma: A scalar in the units of the action, which may be a variable. One that is
            below 0 or not finite makes every row invalid.
        noise_clip: The largest size of the noise, as in TD3's target smoothing.
        validate_args: Whether to raise for an invalid row. See `assert_valid`.

    Example:
        >>> dist = tpd.Deterministic([[0.5, 3.0]], low=-1.0, high=1.0)
        >>> [x.numpy().tolist() for x in dist.sample_and_log_prob()]
        [[[0.5, 1.0]], [0.0]]
    """

    has_density = False
    has_pathwise_draw = True
    _bounds: Squash | None = None
    _noise_sigma: tf.Tensor | None = None
    _noise_limit: TensorLike = 0.0

    def __init__(
        self,
        action: TensorLike,
        tanh_squash: bool = False,
        reparameterize: bool = True,
        low: TensorLike = None,
        high: TensorLike = None,
        noise_sigma: TensorLike = None,
        noise_clip: float | None = None,
        validate_args: bool = False,
    ) -> None:
        check_noise(noise_sigma, noise_clip)
        self.params = parameter_vector(action, "action")
        self.reparameterize = reparameterize
        self._valid = is_finite(self.params)
        greedy = tf.where(self._valid, self.params, tf.zeros_like(self.params))
        if tanh_squash or any(option is not None for option in (low, high, noise_sigma)):
            self._bounds = Squash(*clamp_bounds(tanh_squash, low, high), self.params)
            self._valid &= self._bounds.ordered
            greedy = self._bounds.action(greedy) if tanh_squash else self._clamp(greedy)
        elif (given := tf.convert_to_tensor(action)).dtype.is_integer:
            greedy = given
        self._greedy = greedy
        if noise_sigma is not None:
            sigma = scalar_like(noise_sigma, greedy)
            limit = scalar_like(math.inf if noise_clip is None else noise_clip, greedy)
            is_usable = (sigma >= 0) & (sigma < math.inf) & (limit >= 0)
            self._valid &= is_usable
            self._noise_sigma = keep_where(is_usable, sigma, 0.0)
            self._noise_limit = keep_where(self._noise_sigma > 0, limit, 0.0)
        self._zero_terms = _zero_or(math.nan, self._valid, self.params.dtype)
        if validate_args:
            self.assert_valid()

    @property
    def _action_shape(self) -> tuple[int, ...]:
        return tuple(self._greedy.shape[self._valid.shape.rank - 1 :])

    def _flatten(self, action: tf.Tensor) -> tf.Tensor:
        """The entries of each row's action side by side, [..., D]."""
        rows = leading_shape(action[..., None])[: action.shape.rank - len(self._action_shape)]
        return tf.reshape(action, [*rows, math.prod(self._action_shape)])

    def _clamp(self, raw: tf.Tensor) -> tf.Tensor:
        return raw if self._bounds is None else clamp(raw, self._bounds.low, self._bounds.high)

    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        if self._noise_sigma is None:
            # No noise is needed, but a request of width 0 reveals any axes for several draws.
            rows = leading_shape(noise.uniform(self.params, 0))
            if len(rows) < self.params.shape.rank:
                return self._from_raw(self._greedy, self._zero_terms, pathwise)
            raw = tf.broadcast_to(self._greedy, [*rows, *self._action_shape])
            terms = tf.broadcast_to(self._zero_terms, [*rows, self._zero_terms.shape[-1]])
            return self._from_raw(raw, terms, pathwise)
        offset = self._noise_sigma * noise.normal(self.params, self.params.shape[-1])
        raw = self._greedy + clamp(offset, -self._noise_limit, self._noise_limit)
        return self._from_raw(raw, self._zero_terms + tf.zeros_like(raw), pathwise)

    def deterministic_draw(self) -> Draw:
        return self._from_raw(self._greedy, self._zero_terms, self.reparameterize)

    def _from_raw(self, raw: tf.Tensor, terms: tf.Tensor, pathwise: bool) -> Draw:
        raw = raw if pathwise else tf.stop_gradient(raw)
        return Draw(self._clamp(raw), raw, terms)

    def _as_member(self, value: TensorLike, name: str) -> tf.Tensor:
        dtype = self._greedy.dtype
        action = uncast_tensor(value, dtype)
        check_member_shape(action, self._action_shape, self.params, name)
        action = rows_of(action, self.params, name, len(self._action_shape))
        return tf.cast(action, dtype) if dtype.is_floating else action

    def _is_near(self, action: tf.Tensor, distance: TensorLike = 0.0) -> tf.Tensor:
        """Bool [..., D]: whether each entry is within `distance` of the greedy action."""
        greedy = self._greedy
        if not greedy.dtype.is_floating:
            return self._flatten(tf.cast(action, tf.float64) == tf.cast(greedy, tf.float64))
        slack = distance + _TOLERANCE * tf.maximum(tf.abs(greedy), 1)
        return self._flatten(tf.abs(action - greedy) <= slack)

    def score(self, action: TensorLike) -> Draw:
        action = self._as_member(action, "action")
        possible = self._is_near(action, self._noise_limit)
        if self._bounds is not None:
            possible &= self._bounds.contains(action)
        terms = self._zero_terms + _zero_or(IMPOSSIBLE, possible, self.params.dtype)
        return Draw(action, action, terms)

    def score_raw(self, raw_sample: TensorLike) -> Draw:
        raw = self._as_member(raw_sample, "raw_sample")
        return self.score(self._clamp(raw))._replace(raw_sample=raw)

    def entropy(self) -> tf.Tensor:
        """Zeros, [...]. The exploration noise doesn't count."""
        return tf.reduce_sum(self._zero_terms, -1)

    def check_comparable(self, other: Self) -> None:
        if self._bounds is not None and other._bounds is not None:
            self._bounds.require_same(other._bounds)

    def kl_formula(self, other: Self) -> tf.Tensor:
        same = self._is_near(self._as_member(other._greedy, "other"))
        nan_rows = self.entropy() + other.entropy()
        return tf.reduce_sum(_zero_or(math.inf, same, self.params.dtype), -1) + nan_rows

    def valid_terms(self) -> tf.Tensor:
        return self._valid

    def mean(self) -> tf.Tensor:
        """The mean of `sample` as floats, noise and clamping included."""
        return self._moments()[0]

    def variance(self) -> tf.Tensor:
        """The variance of `sample`: 0 without noise."""
        return self._moments()[1]

    def _moments(self) -> tuple[tf.Tensor, tf.Tensor]:
        dtype = self.params.dtype
        if self._noise_sigma is None:
            return tf.cast(self._greedy, dtype), tf.zeros_like(self._greedy, dtype)
        # Clipping the noise equals clamping to narrower bounds, which meet if sigma is 0.
        low, high = (self._clamp(self._greedy + side * self._noise_limit) for side in (-1, 1))
        sigma = tf.maximum(tf.cast(self._noise_sigma, tf.float64), np.finfo(np.float32).tiny)
        censored = CensoredNormal(tf.cast(self._greedy, tf.float64), tf.math.log(sigma), low, high)
        mean, variance = censored.moments()
        return tf.cast(mean, dtype), tf.cast(variance, dtype)

    def to_tfp(self) -> Any:
        """An `Independent` point mass. TFP has no form for the exploration noise."""
        if self._noise_sigma is not None:
            return super().to_tfp()
        from tensorflow_probability import distributions as tfd

        return tfd.Independent(tfd.Deterministic(self._greedy), len(self._action_shape))


def point_mass(distribution: Distribution) -> Deterministic:
    """A `Deterministic` on the greedy action of `distribution`, whatever its dtype and shape."""
    sample, _, terms = greedy_draw(distribution)
    size = sample.shape[terms.shape.rank - 1 :].num_elements()
    flat = tf.reshape(tf.cast(sample, terms.dtype), [*leading_shape(terms), size])
    point = Deterministic(flat, reparameterize=distribution.reparameterize)
    # The constructor takes only a vector, and can't know which rows of the source were invalid.
    point._greedy = sample
    point._valid = distribution.valid[..., None] & tf.ones_like(flat, tf.bool)
    has_nan = tf.math.is_nan(tf.reduce_sum(terms, -1, keepdims=True))
    point._zero_terms = choose(has_nan, math.nan, tf.zeros_like(flat))
    return point
