"""Moves logged actions off the bounds that a distribution only approaches, to clone them.

A keyboard or a clipped controller gives actions exactly on a bound. A squashed Gaussian would need
an infinite mean to explain such an action, and a Beta or a Dirichlet has a density of 0 or infinity
there. Each family applies one of these rules in its `off_bounds` method.
"""

from typing import Any

import tensorflow as tf

from tf_policy_dists.distributions.math.numerics import clamp, is_finite, keep_where

# Shares of the range. An action at most ROUNDING past a bound, or NEAR short of it, ends up MARGIN
# inside. NEAR covers a 16-bit controller, whose full deflection is 32767 / 32768.
ROUNDING, NEAR, MARGIN = 1e-5, 1e-4, 0.005


def off_ends(action: tf.Tensor, low: Any, high: Any) -> tf.Tensor:
    """`action`, with the entries on or near `low` or `high` moved inside the interval.

    An interval with an infinite end has no range to take a share of. There, only an entry exactly
    on the finite end moves, by MARGIN itself.
    """
    low, high = (tf.stop_gradient(tf.cast(end, action.dtype)) for end in (low, high))
    has_range = is_finite(high - low)
    span, unit = (keep_where(has_range, high - low, otherwise) for otherwise in (0.0, 1.0))

    def is_on_bound(depth: tf.Tensor) -> tf.Tensor:
        return (depth >= -ROUNDING * span) & (depth <= NEAR * span)

    action = tf.where(is_on_bound(action - low), low + MARGIN * unit, action)
    return tf.where(is_on_bound(high - action), high - MARGIN * unit, action)


def onto_ends(action: tf.Tensor, low: Any, high: Any) -> tf.Tensor:
    """For finite bounds that have a mass: moves only what rounding put past a bound, onto it."""
    inside = clamp(action, low, high)
    return tf.where(tf.abs(action - inside) <= ROUNDING * (high - low), inside, action)


def off_faces(shares: tf.Tensor) -> tf.Tensor:
    """Raises each 0 in `shares` [..., A], and keeps their sum. A share of 1 falls by MARGIN."""
    raised = tf.cast(tf.equal(shares, 0), shares.dtype) * (MARGIN / max(shares.shape[-1] - 1, 1))
    return shares * (1 - tf.reduce_sum(raised, -1, keepdims=True)) + raised
