"""Gamma draws, from which Beta and Dirichlet actions are made."""

import tensorflow as tf

from tf_policy_dists.distributions.math.numerics import choose, with_gradient
from tf_policy_dists.distributions.random.noise import Noise

# Each proposal is accepted with probability above 0.95, so fewer than 2 draws in 1e8 reject all 6.
_PROPOSALS = 6
# Above this shape parameter, TensorFlow's series for the gradient is slow and stops too early.
_LARGE_SHAPE = 1e3


def draw_log_gamma(concentration: tf.Tensor, noise: Noise, like: tf.Tensor) -> tf.Tensor:
    """The logs of Gamma(concentration, 1) draws [..., K], with pathwise gradients.

    This is Marsaglia and Tsang's (2000) rejection sampler, with a fixed number of proposals so that
    the draw is a pure function of the noise. It draws for concentration + 1 and scales the result
    down in log space, where a tiny concentration doesn't underflow.
    """
    width = concentration.shape[-1]

    def proposals(values: tf.Tensor) -> list[tf.Tensor]:
        return tf.split(tf.cast(values, concentration.dtype), values.shape[-1] // width, -1)

    normals = proposals(noise.normal(like, _PROPOSALS * width))
    uniforms = proposals(noise.uniform(like, (_PROPOSALS + 1) * width))
    log_scale, *log_uniforms = map(tf.math.log, uniforms)
    shape = concentration + 1 + tf.zeros_like(log_scale)
    centre = tf.stop_gradient(shape) - 1 / 3
    step = tf.math.rsqrt(9 * centre)
    log_ratio = tf.zeros_like(centre)
    for normal, log_uniform in zip(normals, log_uniforms, strict=True):
        t = step * normal
        log_root = tf.math.log1p(choose(t <= -1, 0.0, t))
        # This is 1 - v + log(v) for the proposal v = (1 + t)^3, in a form that suits float32 too.
        gap = 3 * (log_root - t * (1 + t * (1 + t / 3)))
        is_accepted = (t > -1) & (log_uniform < tf.square(normal) / 2 + centre * gap)
        log_ratio = tf.where(is_accepted, 3 * log_root, log_ratio)
    log_gamma = with_gradient(
        lambda shape, drawn: (tf.identity(drawn), [shape, drawn]),
        lambda *arguments: (_implicit_gradient(*arguments), None),
        shape,
        tf.math.log(centre) + log_ratio,
    )
    return log_gamma + tf.maximum(log_scale / concentration, -1e30)


def _implicit_gradient(shape: tf.Tensor, log_gamma: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
    """The gradient of `log_gamma` by `shape`, with its quantile fixed (Figurnov et al., 2018)."""
    is_large, gamma, centre = shape > _LARGE_SHAPE, tf.exp(log_gamma), shape - 1 / 3
    of_gamma = tf.raw_ops.RandomGammaGrad(
        alpha=choose(is_large, 1.0, shape), sample=choose(is_large, 1.0, gamma)
    )
    # For a large shape the sampler nearly always accepts, so use the proposal's gradient.
    of_proposal = (1.5 * (centre / gamma) ** (1 / 3) - 0.5) / centre
    return upstream * tf.where(is_large, of_proposal, of_gamma / gamma)
