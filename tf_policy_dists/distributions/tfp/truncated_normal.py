"""A truncated normal's quantile. TFP's is infinite when the mean lies far outside the bounds."""

import math

import tensorflow as tf

from tf_policy_dists.distributions.math.numerics import clamp

# A bound that is this many sigmas past the mean, or past the other bound, cuts off nothing.
_OUT_OF_REACH = 40.0


def truncated_normal_quantile(
    p: tf.Tensor, loc: tf.Tensor, scale: tf.Tensor, low: tf.Tensor, high: tf.Tensor
) -> tf.Tensor:
    """The quantile at 0 < p < 1, within the bounds, in ops that LiteRT and ONNX can be given."""
    # Not far beyond this many sigmas from the mean, the normal's CDF underflows.
    tail_start = 30.0 if p.dtype == tf.float64 else 10.0

    def in_sigmas(gap: tf.Tensor, least: float, most: float) -> tf.Tensor:
        # Limits also keep the branch that isn't chosen, and so the gradient, finite.
        return clamp(gap, least * scale, most * scale) / scale

    start = in_sigmas(low - loc, -_OUT_OF_REACH, tail_start)
    end = in_sigmas(high - loc, -tail_start, _OUT_OF_REACH)
    central = loc + scale * _by_cdf(p, start, end)

    is_above = low > loc
    distance = tf.where(is_above, low - loc, loc - high)
    depth = scale * _depth_in_tail(
        tf.where(is_above, p, 1 - p),
        in_sigmas(distance, tail_start, 1e15),
        in_sigmas(high - low, 0.0, _OUT_OF_REACH),
    )
    in_tail = tf.where(is_above, low + depth, high - depth)
    return clamp(tf.where(distance > tail_start * scale, in_tail, central), low, high)


def _by_cdf(p: tf.Tensor, start: tf.Tensor, end: tf.Tensor) -> tf.Tensor:
    """A standard normal's quantile between `start` and `end`, from the smaller of its two tails."""

    def mass_above(z: tf.Tensor) -> tf.Tensor:
        return tf.math.erfc(z / math.sqrt(2)) / 2

    below = (1 - p) * mass_above(-start) + p * mass_above(-end)
    above = (1 - p) * mass_above(start) + p * mass_above(end)
    z = tf.math.ndtri(tf.where(below < above, below, above))
    return tf.where(below < above, z, -z)


def _depth_in_tail(p: tf.Tensor, start: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    """The same between a large `start` and `start + width`, measured from `start`.

    Over a depth d, the log of the tail's mass falls by h d + h' d^2 / 2, where the hazard h is
    density / mass at `start`. The next term is about 1 / (3 start^6).
    """
    excess = 1 / (start + 2 / (start + 3 / start))  # Laplace's continued fraction for h - start.
    hazard = start + excess
    slope = hazard * excess
    whole_fall = width * (hazard + slope * width / 2)
    fall = -tf.math.log1p(p * tf.math.expm1(-whole_fall))
    return 2 * fall / (hazard + tf.sqrt(tf.square(hazard) + 2 * slope * fall))
