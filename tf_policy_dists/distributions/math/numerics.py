"""Numerical building blocks, each with its behaviour at the extremes."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.distributions.math.export_ops import export_target

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


def in_density_dtype(x: tf.Tensor) -> tf.Tensor:
    """`x` in float64, or for a converter in float32: LiteRT has no float64, and ONNX no lgamma.

    That can round a float64 `x`, so it suits a density and not an action.
    """
    return tf.cast(x, tf.float32 if export_target() == "converter" else tf.float64)


def unless_nan(valid: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """A softmax's `valid` [..., K], also false in a converted graph if `logits` [..., N] has NaN.

    TensorFlow's softmax notices NaN by itself, but LiteRT's minimum and maximum make it a number.
    """
    if export_target() != "converter":
        return valid
    return valid & tf.reduce_all(logits <= math.inf, -1, keepdims=True)


def choose(condition: tf.Tensor, if_true: tf.Tensor | float, if_false: tf.Tensor) -> tf.Tensor:
    """`tf.where` in the dtype of `if_false`, also when `if_true` is a Python number."""
    return tf.where(condition, tf.convert_to_tensor(if_true, if_false.dtype), if_false)


def keep_where(condition: tf.Tensor, values: tf.Tensor, otherwise: float) -> tf.Tensor:
    """`values` where `condition` holds, and the number `otherwise` elsewhere."""
    is_zero_or_nan = otherwise == 0 or math.isnan(otherwise)
    if export_target() == "session" and values.dtype.is_floating and is_zero_or_nan:
        # A session runs this arithmetic faster than a `tf.where` that broadcasts a number.
        flags = tf.cast(condition, values.dtype)
        kept = tf.math.multiply_no_nan(values, flags)
        return kept if otherwise == 0 else kept + tf.sqrt(flags - 1)  # The root of -1 is NaN.
    return tf.where(condition, values, tf.constant(otherwise, values.dtype))


def clamp(x: tf.Tensor, low: Any, high: Any) -> tf.Tensor:
    """`x` within bounds that broadcast against it. The gradient is 1 on a bound, 0 past it."""
    return tf.maximum(tf.minimum(x, high), low)


def is_finite(x: tf.Tensor) -> tf.Tensor:
    """False at NaN and at either infinity, in ops that LiteRT and ONNX have."""
    return tf.abs(x) < math.inf


def _magnitude(x: tf.Tensor) -> tf.Tensor:
    # |x|, with a gradient of 1 at 0. With the 0 that `tf.abs` has there, the derivative of
    # `softplus` at 0 would be 1 instead of 1/2.
    return tf.maximum(x, -x)


def softplus(x: tf.Tensor) -> tf.Tensor:
    """log(1 + e^x). Unlike the softplus of LiteRT and ONNX, it never overflows."""
    return choose(x < 0, 0.0, x) + tf.math.log1p(tf.exp(-_magnitude(x)))


def log_tanh_derivative(x: tf.Tensor) -> tf.Tensor:
    """log(1 - tanh(x)^2), exact where tanh(x) rounds to 1: it tends to log(4) - 2|x|."""
    return 2 * (tf.math.log(1 + _magnitude(tf.tanh(x))) - _magnitude(x))


def exp_remainder(x: tf.Tensor) -> tf.Tensor:
    """e^x - 1 - x. Never negative, and with full relative precision near 0."""
    is_small = tf.abs(x) < 0.1
    small = tf.where(is_small, x, tf.zeros_like(x))
    terms = [tf.constant(1 / math.factorial(n), x.dtype) for n in range(10, 1, -1)]
    series = tf.math.polyval(terms, small)
    return tf.where(is_small, tf.square(small) * series, tf.math.expm1(x) - x)


def smooth_clip(x: tf.Tensor, low: float, high: float) -> tf.Tensor:
    """(low + high + sqrt((x - low)^2 + 1) - sqrt((x - high)^2 + 1)) / 2, within (low, high).

    Past a limit the gradient fades as 1 / (4 distance^2), not exponentially, so it stays usable.
    """
    x = tf.clip_by_value(x, -1e15, 1e15)  # Keeps the squares finite.
    roots = tf.sqrt(tf.square(x - low) + 1) + tf.sqrt(tf.square(x - high) + 1)
    centre = (low + high) / 2
    return centre + (high - low) * (x - centre) / roots


def normal_log_density(noise: tf.Tensor, log_sigma: tf.Tensor) -> tf.Tensor:
    """The log-density of a normal, `noise` sigmas from its mean. It is -inf if that overflows."""
    return -0.5 * tf.square(noise) - log_sigma - HALF_LOG_TWO_PI


def normal_quadrature(dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
    """Nodes and weights, each [513], of the trapezoid rule for E[f(z)] with a standard normal z."""
    nodes = np.linspace(-8, 8, 513)
    weights = np.exp(-(nodes**2) / 2)
    return tf.constant(nodes, dtype), tf.constant(weights / weights.sum(), dtype)


def non_negative(x: tf.Tensor) -> tf.Tensor:
    """max(x, 0) with the derivatives of x, for a quantity that only rounding can make negative.

    `tf.maximum` would zero the Hessian of a KL wherever two close distributions round below 0, and
    that Hessian is the Fisher information that natural-gradient methods need.
    """
    return x - tf.stop_gradient(tf.minimum(x, 0))


def with_gradient(
    forward: Callable[..., tuple[Any, list[tf.Tensor]]],
    gradient: Callable[..., Any],
    *inputs: tf.Tensor,
) -> Any:
    """Runs `value, kept = forward(*inputs)`, and returns `value` with a custom gradient.

    The gradient is `gradient(*kept, *upstream)`. That function must close over no tensor:
    TensorFlow never frees it once traced, so the tensor's graph and weights would stay in memory.
    """

    @tf.custom_gradient
    def function(*inputs: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
        value, kept = forward(*inputs)
        if tf.executing_eagerly():
            return value, lambda *upstream: gradient(*kept, *upstream)
        held = [weakref.ref(tensor) for tensor in kept]  # The graph owns these tensors.
        return value, lambda *upstream: gradient(*(each() for each in held), *upstream)

    return function(*inputs)
