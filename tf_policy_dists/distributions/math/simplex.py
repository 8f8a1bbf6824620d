"""The Dirichlet's maths, which the Beta shares. Shares of a whole lie along the last axis.

Concentrations are float64: at a concentration of 1e4, subtracting lgamma terms in float32 would
give an error of 1e-2.
"""

import math

import tensorflow as tf

from tf_policy_dists.distributions.math.numerics import choose, is_finite, non_negative

# How far rounding may take the sum of the shares from 1.
_SUM_TOLERANCE = 1e-4


def contains(shares: tf.Tensor) -> tf.Tensor:
    """Bool [..., 1]: whether `shares` [..., A], of any dtype, are at least 0 and sum to 1."""
    inside = tf.reduce_all(shares >= 0, -1, keepdims=True)
    return inside & (tf.abs(tf.reduce_sum(shares, -1, keepdims=True) - 1) <= _SUM_TOLERANCE)


def usable_concentration(concentration: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """`concentration` as float64 with 1 for each invalid entry, and which entries are valid."""
    valid = is_finite(concentration) & (concentration > 0)
    return tf.cast(choose(~valid, 1.0, concentration), tf.float64), valid


def log_density(concentration: tf.Tensor, log_shares: tf.Tensor) -> tf.Tensor:
    """The log-density at shares that sum to 1, given as finite logs."""
    return tf.reduce_sum((concentration - 1) * log_shares, -1) - _log_beta(concentration)


def entropy(concentration: tf.Tensor) -> tf.Tensor:
    """The entropy. The log-density is linear in the log-shares, so it needs only their mean."""
    return -log_density(concentration, _mean_log_shares(concentration))


def kl(concentration: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    """KL(concentration || other). Never negative."""
    mean = _mean_log_shares(concentration)
    return non_negative(log_density(concentration, mean) - log_density(other, mean))


def moments(concentration: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The mean and the variance of each share."""
    total = tf.reduce_sum(concentration, -1, keepdims=True)
    mean = concentration / total
    return mean, mean * (1 - mean) / (total + 1)


def rounded(values: tf.Tensor, valid: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """`values` in the distribution's own dtype, with NaN where they aren't `valid`."""
    return choose(~valid, math.nan, tf.cast(values, dtype))


def _log_beta(concentration: tf.Tensor) -> tf.Tensor:
    total = tf.reduce_sum(concentration, -1)
    return tf.reduce_sum(tf.math.lgamma(concentration), -1) - tf.math.lgamma(total)


def _mean_log_shares(concentration: tf.Tensor) -> tf.Tensor:
    total = tf.reduce_sum(concentration, -1, keepdims=True)
    return tf.math.digamma(concentration) - tf.math.digamma(total)
