"""The Dirichlet's maths, which the Beta shares. Shares of a whole lie along the last axis.

Concentrations are float64: at a concentration of 1e4, subtracting lgamma terms in float32 would
give an error of 1e-2. LiteRT and ONNX get float32, and a log-density that avoids the subtraction.
"""

import math

import tensorflow as tf

from tf_policy_dists.distributions.math.numerics import (
    HALF_LOG_TWO_PI,
    choose,
    exp_remainder,
    in_density_dtype,
    is_finite,
    non_negative,
)

# How far rounding may take the sum of the shares from 1.
_SUM_TOLERANCE = 1e-4


def contains(shares: tf.Tensor) -> tf.Tensor:
    """Bool [..., 1]: whether `shares` [..., A], of any dtype, are at least 0 and sum to 1."""
    inside = tf.reduce_all(shares >= 0, -1, keepdims=True)
    return inside & (tf.abs(tf.reduce_sum(shares, -1, keepdims=True) - 1) <= _SUM_TOLERANCE)


def usable_concentration(concentration: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """`concentration` in the density's dtype, with 1 for each invalid entry; and the valid ones."""
    concentration = in_density_dtype(concentration)
    valid = is_finite(concentration) & (concentration > 0)
    return choose(~valid, 1.0, concentration), valid


def log_density(concentration: tf.Tensor, log_shares: tf.Tensor) -> tf.Tensor:
    """The log-density at shares that sum to 1, given as finite logs."""
    if concentration.dtype == tf.float64:
        return _by_lgamma(concentration, log_shares)
    # With Stirling's formula for each lgamma, the large terms cancel on paper (Loader, 2000). What
    # is left depends on how far each share is from its mean. It takes several times as many ops.
    total = tf.reduce_sum(concentration, -1, keepdims=True)
    distance = concentration * exp_remainder(log_shares - tf.math.log(concentration / total))
    both = tf.concat([concentration, total], -1)
    log_scales = tf.math.log(both) / 2 - HALF_LOG_TWO_PI - stirling_remainder(both)
    return tf.reduce_sum(log_scales[..., :-1] - distance - log_shares, -1) - log_scales[..., -1]


def stirling_remainder(x: tf.Tensor) -> tf.Tensor:
    """lgamma(x) - (x - 1/2) log(x) + x - log(2 pi) / 2 for x > 0, as exact as float32."""
    # The series needs an argument of 3 or more, so a smaller x uses Gamma(x + 1) = x Gamma(x).
    is_small = x < 3
    shifted = tf.where(is_small, x + 3, x)
    series = tf.math.polyval([-1 / 1680, 1 / 1260, -1 / 360, 1 / 12], 1 / tf.square(shifted))
    product = tf.square(shifted) / ((x + 1) * (x + 2))
    shift = tf.math.log(product) - (x + 0.5) * tf.math.log(x / shifted) - 3
    return series / shifted + choose(~is_small, 0.0, shift)


def entropy(concentration: tf.Tensor) -> tf.Tensor:
    """The entropy. The log-density is linear in the log-shares, so it needs only their mean."""
    return -_by_lgamma(concentration, _mean_log_shares(concentration))


def kl(concentration: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    """KL(concentration || other). Never negative."""
    mean = _mean_log_shares(concentration)
    return non_negative(_by_lgamma(concentration, mean) - _by_lgamma(other, mean))


def moments(concentration: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The mean and the variance of each share."""
    total = tf.reduce_sum(concentration, -1, keepdims=True)
    mean = concentration / total
    return mean, mean * (1 - mean) / (total + 1)


def rounded(values: tf.Tensor, valid: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """`values` in the distribution's own dtype, with NaN where they aren't `valid`."""
    return choose(~valid, math.nan, tf.cast(values, dtype))


def _by_lgamma(concentration: tf.Tensor, log_shares: tf.Tensor) -> tf.Tensor:
    """The log-density's plain formula, which is linear in `log_shares` whatever their sum."""
    total = tf.reduce_sum(concentration, -1)
    log_beta = tf.reduce_sum(tf.math.lgamma(concentration), -1) - tf.math.lgamma(total)
    return tf.reduce_sum((concentration - 1) * log_shares, -1) - log_beta


def _mean_log_shares(concentration: tf.Tensor) -> tf.Tensor:
    total = tf.reduce_sum(concentration, -1, keepdims=True)
    return tf.math.digamma(concentration) - tf.math.digamma(total)
