"""Gamma draws, from which Beta and Dirichlet actions are made. Everything here is float64."""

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
        return tf.split(tf.cast(values, tf.float64), values.shape[-1] // width, -1)

    normals = proposals(noise.normal(like, _PROPOSALS * width))
    uniforms = proposals(noise.uniform(like, (_PROPOSALS + 1) * width))
    log_scale, *log_uniforms = map(tf.math.log, uniforms)
    shape = concentration + 1 + tf.zeros_like(log_scale)
    centre = tf.stop_gradient(shape) - 1 / 3
    step = tf.math.rsqrt(9 * centre)
    log_ratio = tf.zeros_like(centre)
    for normal, log_uniform in zip(normals, log_uniforms, strict=True):
        root = 1 + step * normal
        log_cube = 3 * tf.math.log(choose(root <= 0, 1.0, root))
        log_acceptance = tf.square(normal) / 2 + centre * (1 - root * root * root + log_cube)
        log_ratio = tf.where((root > 0) & (log_uniform < log_acceptance), log_cube, log_ratio)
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
