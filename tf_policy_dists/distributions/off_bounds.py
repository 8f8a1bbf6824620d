"""Moves logged actions off the bounds that a distribution only approaches, to clone them.

A keyboard or a clipped controller gives actions exactly on a bound. A squashed Gaussian would need
an infinite mean to explain one, and a Beta or a Dirichlet has a density of 0 or infinity there.
"""

import functools
import math
from typing import Any

import tensorflow as tf

from tf_policy_dists.distributions.arguments import action_tensor
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.continuous.beta import Beta
from tf_policy_dists.distributions.continuous.dirichlet import Dirichlet
from tf_policy_dists.distributions.continuous.gaussian import Gaussian
from tf_policy_dists.distributions.math.numerics import choose, is_finite, keep_where
from tf_policy_dists.distributions.structured.composite import Composite
from tf_policy_dists.distributions.structured.reshaped import Reshaped
from tf_policy_dists.distributions.tfp.bridge import TfpDistribution

# Shares of the range. An action at most ROUNDING past a bound, or NEAR short of it, ends up MARGIN
# inside. NEAR covers a 16-bit controller, whose full deflection is 32767 / 32768.
ROUNDING, NEAR, MARGIN = 1e-5, 1e-4, 0.005

# TFP families with a finite density on their bounds, which therefore needn't be left.
_CLOSED_FAMILIES = {
    *("Uniform", "TruncatedNormal", "TruncatedCauchy", "VonMises", "Pareto", "GeneralizedPareto"),
    *("Exponential", "HalfNormal", "HalfCauchy", "HalfStudentT", "ContinuousBernoulli"),
}

# The lowest and highest value of each entry; or None for shares that sum to 1.
_Support = tuple[Any, Any] | None


def off_bounds(distribution: Distribution, action: Any) -> Any:
    """`action`, with each entry that lies on an open bound moved inside. Others are unchanged.

    A bound that holds a probability mass, as the clipped Gaussian's does, is not open.
    """
    support: _Support
    if isinstance(distribution, Composite):
        pairs = distribution._zip_parts(action, "action")
        return distribution._nesting.pack(off_bounds(*pair) for pair in pairs)
    if isinstance(distribution, Reshaped) and distribution._format.dtype.is_floating:
        members, dtype = distribution._format, distribution.params.dtype
        flat = members.back_on_bounds(members.flatten(distribution._as_member(action)), dtype)
        return members.unflatten(off_bounds(distribution.flat, flat))
    if isinstance(distribution, Gaussian) and not distribution._is_plain():
        action = action_tensor(action, "action", distribution.mu)
        support = distribution._squash.low, distribution._squash.high
    elif isinstance(distribution, Beta):
        action = action_tensor(action, "action", distribution.alpha)
        support = distribution._bounds.low, distribution._bounds.high
    elif isinstance(distribution, Dirichlet):
        action, support = action_tensor(action, "action", distribution.params), None
    elif isinstance(distribution, TfpDistribution) and distribution.to_tfp().dtype.is_floating:
        in_tfp = distribution.to_tfp()
        action, _ = distribution._as_value(action, "action", in_tfp, distribution._family.shape)
        support = _tfp_support(in_tfp, action.dtype)
    else:
        return action
    return _off_faces(action) if support is None else _off_ends(action, *support)


def _off_ends(action: tf.Tensor, low: Any, high: Any) -> tf.Tensor:
    """With one infinite end there is no range: only the bound itself moves, by MARGIN of 1."""
    low, high = (tf.stop_gradient(tf.cast(end, action.dtype)) for end in (low, high))
    has_range = is_finite(high - low)
    span, unit = (keep_where(has_range, high - low, otherwise) for otherwise in (0.0, 1.0))

    def is_on_bound(depth: tf.Tensor) -> tf.Tensor:
        return (depth >= -ROUNDING * span) & (depth <= NEAR * span)

    action = tf.where(is_on_bound(action - low), low + MARGIN * unit, action)
    return tf.where(is_on_bound(high - action), high - MARGIN * unit, action)


def _off_faces(shares: tf.Tensor) -> tf.Tensor:
    """Raises each share of 0, at the others' cost. A share of 1 falls by MARGIN."""
    raised = tf.cast(tf.equal(shares, 0), shares.dtype) * (MARGIN / max(shares.shape[-1] - 1, 1))
    return shares * (1 - tf.reduce_sum(raised, -1, keepdims=True)) + raised


def _tfp_support(dist: Any, dtype: tf.DType, all_open: bool = False) -> _Support:
    """The open bounds of a TFP distribution, which broadcast against its draws."""
    from tensorflow_probability import distributions as tfd

    event = dist.event_shape
    infinite = tf.fill(event, tf.constant(math.inf, dtype))
    if isinstance(dist, tfd.Independent | tfd.Sample):
        support = _tfp_support(dist.distribution, dtype, all_open)
        if support and isinstance(dist, tfd.Sample):
            inner_rank = dist.distribution.event_shape.rank
            new_axes = (..., *[None] * (event.rank - inner_rank), *[slice(None)] * inner_rank)
            support = support[0][new_axes], support[1][new_axes]
    elif isinstance(dist, tfd.MixtureSameFamily):
        support = _tfp_support(dist.components_distribution, dtype, all_open)
        if support:
            low, high = (end + tf.zeros([1, *event], dtype) for end in support)
            support = tf.reduce_min(low, -1 - event.rank), tf.reduce_max(high, -1 - event.rank)
    elif isinstance(dist, tfd.Mixture):
        # One family's closed bound may be another's open one.
        all_open |= any(type(x).__name__ not in _CLOSED_FAMILIES for x in dist.components)
        parts = [_tfp_support(component, dtype, all_open) for component in dist.components]
        if not all(parts):
            return None
        lows, highs = zip(*filter(None, parts), strict=True)
        support = functools.reduce(tf.minimum, lows), functools.reduce(tf.maximum, highs)
    elif isinstance(dist, tfd.Blockwise):
        ends = zip(*(_flat_support(part, dtype) for part in dist.distributions), strict=True)
        low, high = (tf.concat(parts, -1) for parts in ends)
        support = low, high
    elif type(dist) is tfd.TransformedDistribution:
        inner = _tfp_support(dist.distribution, dtype, all_open)
        support = _image(dist.bijector, *inner) if inner else (-infinite, infinite)
    else:
        support = -infinite, infinite
        if isinstance(dist, tfd.Dirichlet):
            return None
        if not event.rank and (all_open or type(dist).__name__ not in _CLOSED_FAMILIES):
            onto_support = _default_bijector(dist)
            support = support if onto_support is None else _image(onto_support, *support)
    return support and (support[0] + tf.zeros(event, dtype), support[1] + tf.zeros(event, dtype))


def _flat_support(dist: Any, dtype: tf.DType) -> list[tf.Tensor]:
    """The open bounds of one part of a `Blockwise`, each [..., its size]."""
    rows, event = dist.batch_shape_tensor(), dist.event_shape_tensor()
    zeros = tf.zeros(tf.concat([rows, event], 0), dtype)
    support = _tfp_support(dist, dtype) or (-math.inf, math.inf)
    return [tf.reshape(end + zeros, tf.concat([rows, [-1]], 0)) for end in support]


def _default_bijector(dist: Any) -> Any:
    try:
        return dist.experimental_default_event_space_bijector()
    except NotImplementedError:
        return None


def _image(bijector: Any, low: tf.Tensor, high: tf.Tensor) -> _Support:
    """The bounds that `bijector` maps `low` and `high` to."""
    from tensorflow_probability import bijectors as tfb

    if isinstance(bijector, tfb.SoftmaxCentered | tfb.IteratedSigmoidCentered):
        return None
    if isinstance(bijector, tfb.Chain):
        support: _Support = low, high
        for step in reversed(bijector.bijectors):
            support = support and _image(step, *support)
        return support
    one, other = bijector.forward(low), bijector.forward(high)
    # A matrix product of infinities is NaN, and leaves the entry unbounded.
    is_unbounded = tf.math.is_nan(one) | tf.math.is_nan(other)
    return (
        choose(is_unbounded, -math.inf, tf.minimum(one, other)),
        choose(is_unbounded, math.inf, tf.maximum(one, other)),
    )
