"""The map from an unbounded raw value onto an action's bounds."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import (
    TensorLike,
    rows_of,
    static_bounds,
)
from tf_policy_dists.distributions.math import large_batches
from tf_policy_dists.distributions.math.numerics import choose, clamp, log_tanh_derivative, softplus

_Value = Callable[[], tf.Tensor]

# A least-squares fit of sigmoid(y) by sum_i weight_i * Phi(y / scale_i), on 0 <= y <= 30.
_WEIGHTS = (0.0507541843, 0.3146920901, 0.4267343785, 0.1891628697, 0.0186564774)
_SCALES = (0.9026571708, 1.2664610126, 1.7733415536, 2.4897324507, 3.505119376)


def _select(condition: Any, if_true: _Value, if_false: _Value) -> tf.Tensor:
    """A `tf.where` that builds only the side it needs when `condition` is a NumPy array."""
    if isinstance(condition, np.ndarray) and condition.all():
        return if_true()
    if isinstance(condition, np.ndarray) and not condition.any():
        return if_false()
    return tf.where(condition, if_true(), if_false())


def _compact(values: Any) -> Any:
    """A NumPy array of equal entries as one number, which is faster to broadcast."""
    is_uniform = isinstance(values, np.ndarray) and (values == values.flat[0]).all()
    return values.flat[0] if is_uniform else values


class Squash:
    """Maps raw values x [..., A] onto [low, high], each dimension by the bounds that it has.

    | bounds | action |
    |---|---|
    | both | centre + half_range * tanh(x) |
    | one | low + softplus(x), or high - softplus(-x) |
    | none | x |
    | equal | that value; the dimension is `fixed`, and its derivative is unused |

    Args:
        low, high: Numbers, arrays [A], or tensors that broadcast against `like`.
        like: The raw means [..., A].

    Attributes:
        ordered: Bool: false where tensor bounds are NaN or swapped. The action is then 0.
    """

    def __init__(self, low: TensorLike, high: TensorLike, like: tf.Tensor) -> None:
        dtype = like.dtype.as_numpy_dtype
        self.is_static = not (tf.is_tensor(low) or tf.is_tensor(high))
        if self.is_static:
            where = np.where
            low, high = (x.astype(dtype) for x in static_bounds(low, high, like.shape[-1]))
        else:
            where = tf.where
            low, high = (_bound_tensor(low, "low", like), _bound_tensor(high, "high", like))
        zero, one = dtype(0), dtype(1)
        self.ordered = (low <= high) & (low < math.inf) & (high > -math.inf)
        self.low, self.high = where(self.ordered, low, zero), where(self.ordered, high, zero)
        self.fixed = self.low >= self.high
        has_low, has_high = self.low > -math.inf, self.high < math.inf
        self._two_sided, self._one_sided = has_low & has_high, has_low ^ has_high

        # Every formula runs on every dimension before `tf.where` picks one. Infinite bounds become
        # 0 here, so that the unused formulas don't make the gradient NaN.
        low, high = where(has_low, self.low, zero), where(has_high, self.high, zero)
        self._finite_low, self._finite_high = low, high
        self._centre = low / 2 + high / 2
        self._half_range = where(self._two_sided & ~self.fixed, high / 2 - low / 2, one)
        self._edge = where(has_low, low, high)
        self._inward = where(has_low, one, -one)
        self._smallest_gap = np.finfo(dtype).epsneg

    def transposed(self) -> "Squash":
        """This map for raw values [A, rows]. The bounds must be static."""
        squash = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                setattr(squash, name, value[:, None])
        return squash

    def _by_bounds(self, two_sided: _Value, one_sided: _Value, unbounded: _Value) -> tf.Tensor:
        return _select(
            self._two_sided, two_sided, lambda: _select(self._one_sided, one_sided, unbounded)
        )

    def action(self, raw: tf.Tensor) -> tf.Tensor:
        """The action for `raw`. It is within the bounds, rounding included."""

        def two_sided() -> tf.Tensor:
            scaled = tf.tanh(raw) * _compact(self._half_range) + _compact(self._centre)
            return clamp(scaled, _compact(self.low), _compact(self.high))

        return self._by_bounds(
            two_sided, lambda: softplus(raw * self._inward) * self._inward + self._edge, lambda: raw
        )

    def log_derivative(self, raw: tf.Tensor) -> tf.Tensor:
        """log(d action / d raw)."""
        return self._by_bounds(
            lambda: log_tanh_derivative(raw) + tf.math.log(_compact(self._half_range)),
            lambda: -softplus(-raw * self._inward),
            lambda: tf.zeros_like(raw),
        )

    def correction(self, raw: tf.Tensor) -> tf.Tensor:
        """What the map adds to the log-prob of a whole action, [..., 1]."""
        return tf.reduce_sum(self.drop_fixed(-self.log_derivative(raw)), -1, keepdims=True)

    def expected_log_derivative(self, mu: tf.Tensor, log_sigma: tf.Tensor) -> tf.Tensor:
        """The mean of `log_derivative` over a normal raw value, within 3e-6."""
        return self._by_bounds(
            lambda: (
                math.log(4)
                - expected_softplus_pair(2 * mu, log_sigma + math.log(2))
                + tf.math.log(self._half_range)
            ),
            lambda: (mu * self._inward - expected_softplus_pair(mu, log_sigma)) / 2,
            lambda: tf.zeros_like(mu),
        )

    def contains(self, action: tf.Tensor) -> tf.Tensor:
        """Whether each entry is within its bounds. NaN is not."""
        return (action >= self.low) & (action <= self.high)

    def raw(self, action: tf.Tensor) -> tf.Tensor:
        """The inverse of `action`, finite on and past the bounds.

        Such an action counts as lying 2^-24 (float64: 2^-53) of half the range inside the bound.
        With only one bound, half the range is taken as 1.
        """

        def gap(distance: tf.Tensor) -> tf.Tensor:
            return tf.where(distance > 0, distance, self._smallest_gap * self._half_range)

        def two_sided() -> tf.Tensor:
            above, below = gap(action - self._finite_low), gap(-action + self._finite_high)
            return (tf.math.log(above) - tf.math.log(below)) / 2

        def one_sided() -> tf.Tensor:
            distance = gap((action - self._edge) * self._inward)
            return (distance + tf.math.log(-tf.math.expm1(-distance))) * self._inward

        return self._by_bounds(two_sided, one_sided, lambda: action)

    def drop_fixed(self, terms: tf.Tensor) -> tf.Tensor:
        """Zeroes the entries of `terms` [..., A] whose dimension is fixed."""
        if self.is_static and not self.fixed.any():
            return terms
        return choose(self.fixed, 0.0, terms)

    def require_same(self, other: "Squash") -> None:
        """Raises unless `other` has the same bounds."""
        rule = "KL needs the same bounds (`low`, `high` and any `tanh_squash`) on both sides."
        if not (self.is_static and other.is_static):
            tf.debugging.assert_equal(self.low, other.low, rule)
            tf.debugging.assert_equal(self.high, other.high, rule)
        elif not (
            np.allclose(self.low, other.low, 1e-7, 0)
            and np.allclose(self.high, other.high, 1e-7, 0)
        ):
            raise ValueError(
                f"{rule} Received bounds {self.low} to {self.high}, and {other.low} to "
                f"{other.high}."
            )


def _bound_tensor(bound: TensorLike, name: str, like: tf.Tensor) -> tf.Tensor:
    if bound is None:
        raise ValueError(f"`low` and `high` go together, but `{name}` is None. Give both.")
    tensor = tf.cast(bound if tf.is_tensor(bound) else np.asarray(bound), like.dtype)
    if tensor.shape.rank and tensor.shape[-1] not in (None, 1, like.shape[-1]):
        raise ValueError(
            f"`{name}` must have width {like.shape[-1]} (one per dimension) or 1. "
            f"Received shape {tensor.shape}."
        )
    return rows_of(tensor, like, name)


def expected_softplus_pair(mean: tf.Tensor, log_sigma: tf.Tensor) -> tf.Tensor:
    """E[softplus(y) + softplus(-y)] for a normal y, within 3e-6, at any mean and sigma.

    With the sigmoid written as a mixture of normal CDFs, the pair is a mixture of E|y + scale * z|
    for a standard normal z. The mean of a folded normal has a closed form. So have its
    derivatives, which cost half as much as automatic differentiation.
    """
    return large_batches.elementwise(_mixture, mean, log_sigma)


def _mixture(mean: tf.Tensor, log_sigma: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """The value, and its derivatives in `mean` and in `log_sigma`."""
    twice_variance = 2 * tf.exp(2 * log_sigma)

    def component(weight: Any, scale: Any) -> list[tf.Tensor]:
        inverse_spread = tf.math.rsqrt(twice_variance + 2 * scale**2)
        ratio = mean * inverse_spread
        bell = weight / math.sqrt(math.pi) * tf.exp(-tf.square(ratio))
        return [bell / inverse_spread, weight * tf.math.erf(ratio), bell * inverse_spread]

    constants = (_WEIGHTS, _SCALES)
    value, d_mean, d_variance = large_batches.sums_over(component, constants, mean, log_sigma)
    return value + mean * d_mean, [d_mean, d_variance * twice_variance]
