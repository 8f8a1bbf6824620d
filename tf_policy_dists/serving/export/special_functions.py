"""The special functions that LiteRT or ONNX lacks, or computes less exactly, in ops that both have.

`rewrites.py` puts them in the place of TensorFlow's ops. docs/formats.md gives their accuracy.
"""

import functools
import math
import statistics
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_policy_dists.distributions.math.censored_normal import log_normal_cdf
from tf_policy_dists.distributions.math.numerics import HALF_LOG_TWO_PI, choose
from tf_policy_dists.distributions.math.simplex import stirling_remainder

# sqrt(-2 log q) at the median, and past the smallest float32.
_RADII = (math.sqrt(2 * math.log(2)), 14.5)


def as_series(op_type: str, x: tf.Tensor) -> tf.Tensor:
    """One of `SPECIAL_FUNCTIONS` at x. NaN stays NaN, though LiteRT's exp makes it a number."""
    return tf.where(x <= math.inf, SPECIAL_FUNCTIONS[op_type](x), x)


def _log1p(x: tf.Tensor) -> tf.Tensor:
    """Both converters would write log(1 + x), which loses a small x. This is 2 artanh(s)."""
    s = x / (2 + x)
    series = s * tf.math.polyval([2 / 7, 2 / 5, 2 / 3, 2.0], s * s)
    return tf.where(tf.abs(x) < 0.25, series, tf.math.log(1 + x))


def _expm1(x: tf.Tensor) -> tf.Tensor:
    series = x * tf.math.polyval([1 / math.factorial(n) for n in range(7, 0, -1)], x)
    return tf.where(tf.abs(x) < 0.35, series, tf.exp(x) - 1)


def _softplus(x: tf.Tensor) -> tf.Tensor:
    """Both formats would overflow for a large x."""
    return choose(x < 0, 0.0, x) + _log1p(tf.exp(-tf.abs(x)))


def _erfc(x: tf.Tensor) -> tf.Tensor:
    return 2 * tf.exp(log_normal_cdf(-math.sqrt(2) * x))


def _erf(x: tf.Tensor) -> tf.Tensor:
    terms = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(5, -1, -1)]
    series = 2 / math.sqrt(math.pi) * x * tf.math.polyval(terms, x * x)
    return tf.where(tf.abs(x) < 0.5, series, 1 - _erfc(x))


@functools.cache
def _quantile_polynomial() -> list[float]:
    """The coefficients of a polynomial in log(r) - 1.5 that approximates -ndtri(q) / (r - r0).

    Here r = sqrt(-2 log q) for q <= 1/2, and r0 is its value at 1/2. That function is smooth.
    """
    low, high = np.log(_RADII)
    logs = low + (high - low) * (np.polynomial.chebyshev.chebpts1(200) + 1) / 2
    quantiles = np.vectorize(statistics.NormalDist().inv_cdf)(np.exp(-np.exp(2 * logs) / 2))
    return np.polyfit(logs - 1.5, -quantiles / (np.exp(logs) - _RADII[0]), 9).tolist()


def _normal_distance(outside: tf.Tensor, log_outside: tf.Tensor) -> tf.Tensor:
    """The z >= 0 at which a standard normal's two tails hold the probability `outside`."""
    radius = tf.sqrt(_RADII[0] ** 2 - 2 * log_outside)
    # This equals radius - r0, but is exact near the median.
    excess = -2 * log_outside / (radius + _RADII[0])
    distance = excess * tf.math.polyval(_quantile_polynomial(), tf.math.log(radius) - 1.5)
    return choose(tf.equal(outside, 0), math.inf, distance)


def _ndtri(p: tf.Tensor) -> tf.Tensor:
    outside = 2 * tf.where(p < 0.5, p, 1 - p)
    distance = _normal_distance(outside, tf.math.log(outside))
    return tf.where(p < 0.5, -distance, distance)


def _erfinv(x: tf.Tensor) -> tf.Tensor:
    distance = _normal_distance(1 - tf.abs(x), _log1p(-tf.abs(x))) / math.sqrt(2)
    return tf.where(x < 0, -distance, distance)


def _lgamma(x: tf.Tensor) -> tf.Tensor:
    positive = tf.abs(x)
    stirling = (positive - 0.5) * tf.math.log(positive) - positive + HALF_LOG_TWO_PI
    value = stirling + stirling_remainder(positive)
    # Euler's reflection formula.
    sine = tf.sin(math.pi * tf.abs(x - tf.round(x)))
    reflected = math.log(math.pi) - tf.math.log(positive) - tf.math.log(sine) - value
    return choose(tf.equal(x, 0), math.inf, tf.where(x < 0, reflected, value))


SPECIAL_FUNCTIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "Log1p": _log1p,
    "Expm1": _expm1,
    "Softplus": _softplus,
    "Erf": _erf,
    "Erfc": _erfc,
    "Erfinv": _erfinv,
    "Ndtri": _ndtri,
    "Lgamma": _lgamma,
}
