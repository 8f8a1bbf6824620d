"""Gumbel noise, whose sum with log-probs has a categorical argmax."""

import math

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import leading_shape
from tf_policy_dists.distributions.math.numerics import softplus
from tf_policy_dists.distributions.math.rows import gather_in_rows
from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.specs.numbers import IMPOSSIBLE

_FINE_WIDTH = 64
_MOST_SORTED_DIRECTLY = 256


def gumbel_noise(noise: Noise, like: tf.Tensor) -> tf.Tensor:
    """Finite standard Gumbel values, one for each entry of `like` [..., N]."""
    width, limits = like.shape[-1], np.finfo(like.dtype.as_numpy_dtype)
    # Float32 uniforms lie on a grid of 2^23 points, so an item rarer than 2^-23 could never be
    # drawn, and among 100,000 items that bias adds up. `fine` moves each uniform within its grid
    # cell. Items can share these offsets, so at most `_FINE_WIDTH` are drawn.
    fine = (noise.uniform(like, min(width, _FINE_WIDTH)) - 0.5) * limits.eps
    if width > _FINE_WIDTH:
        fine = tf.gather(fine, np.arange(width) % _FINE_WIDTH, axis=fine.shape.rank - 1)
    uniform = tf.clip_by_value(noise.uniform(like, width) + fine, limits.tiny, 1 - limits.eps)
    # -log(1 - u), by its series where u is small: the converters have no true log1p.
    series = uniform * (1 + uniform * (1 / 2 + uniform / 3))
    return -tf.math.log(tf.where(uniform < 0.01, series, -tf.math.log(1 - uniform)))


def gumbel_top_k(noise: Noise, logits: tf.Tensor, top_k: int) -> tf.Tensor:
    """The int32 indices [..., k] of the largest of `logits` [..., N] + Gumbel noise, best first.

    Logits must be finite. Those that equal `IMPOSSIBLE` come last, lowest index first.
    """
    size = logits.shape[-1]
    width = max(top_k, math.isqrt(size // top_k))
    if size <= _MOST_SORTED_DIRECTLY or size < 4 * top_k * width:
        return tf.math.top_k(logits + gumbel_noise(noise, logits), top_k).indices

    # Noise costs far more than sums do, so cut the items into chunks and draw each chunk's maximum
    # first: it is a Gumbel around the chunk's log-sum-exp. The best k items lie in the k chunks
    # with the best maxima, and only the items of those chunks need noise.
    count, rows = math.ceil(size / width), leading_shape(logits)
    if padding := count * width - size:
        filler = tf.fill([*rows, padding], tf.constant(IMPOSSIBLE, logits.dtype))
        logits = tf.concat([logits, filler], -1)
    chunks = tf.reshape(logits, [*rows, count, width])
    tops = tf.reduce_max(chunks, -1)
    maxima = tops + tf.math.log(tf.reduce_sum(tf.exp(chunks - tops[..., None]), -1))
    maxima += gumbel_noise(noise, maxima)
    best = tf.math.top_k(maxima, top_k).indices
    best = -tf.math.top_k(-best, top_k).values  # Sorted, so that ties go to the lowest index.

    items = best[..., None] * width + np.arange(width, dtype=np.int32)
    items = tf.reshape(items, [*leading_shape(best), top_k * width])
    keys = gather_in_rows(logits, items) + gumbel_noise(noise, logits[..., : top_k * width])
    keys = tf.reshape(keys, [*leading_shape(best), top_k, width])
    keys = _with_maximum(keys, gather_in_rows(maxima, best)[..., None])
    keys = tf.reshape(keys, [*leading_shape(best), top_k * width])
    return gather_in_rows(items, tf.math.top_k(keys, top_k).indices)


def _with_maximum(keys: tf.Tensor, maximum: tf.Tensor) -> tf.Tensor:
    """Turns Gumbel `keys` [..., w] into a draw given their `maximum` (Kool et al., 2019).

    Each exp(-key) is exponential, and so memoryless. Its excess over the smallest one therefore
    stays as it was drawn, and is added to exp(-maximum).
    """
    log_delay = tf.math.log(1 - tf.exp(keys - tf.reduce_max(keys, -1, keepdims=True))) - keys
    return maximum - softplus(maximum + log_delay)
