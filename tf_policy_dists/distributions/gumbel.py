"""Gumbel noise, whose sum with log-probs has a categorical argmax."""

import numpy as np
import tensorflow as tf

from tf_policy_dists.distributions.noise import Noise

_FINE_WIDTH = 64


def gumbel_noise(noise: Noise, like: tf.Tensor) -> tf.Tensor:
    """Finite standard Gumbel values, one for each entry of `like` [..., N]."""
    width, limits = like.shape[-1], np.finfo(like.dtype.as_numpy_dtype)
    # Float32 uniforms lie on a grid of 2^23 points, so an item rarer than that could never win,
    # and among 100,000 items such ones add up. A few shared uniforms spread them over their cells.
    fine = (noise.uniform(like, min(width, _FINE_WIDTH)) - 0.5) * limits.eps
    if width > _FINE_WIDTH:
        fine = tf.gather(fine, np.arange(width) % _FINE_WIDTH, axis=fine.shape.rank - 1)
    uniform = tf.clip_by_value(noise.uniform(like, width) + fine, limits.tiny, 1 - limits.eps)
    # -log(1 - u) is at least u, but the converters' log1p rounds a small u to 0.
    return -tf.math.log(tf.maximum(-tf.math.log1p(-uniform), uniform))
