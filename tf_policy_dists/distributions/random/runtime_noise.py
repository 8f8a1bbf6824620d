"""Noise that a runtime supplies in place of seeds: a SavedModel's random ops, or a block input."""

import math

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import leading_shape
from tf_policy_dists.distributions.random.noise import Noise

_SMALLEST_UNIFORM = 2.0**-24


class StatefulNoise(Noise):
    """Noise that differs for each load of a graph, and for each run. It can't be replayed.

    A raw op whose two seeds are 0 is seeded by the operating system at each load, whatever
    `tf.random.set_seed` said while it was traced. Its kernel hands out numbers under a lock.
    """

    def uniform(self, like: tf.Tensor, width: int) -> tf.Tensor:
        return _open_uniform(_shape(like, width), like.dtype)

    def uniform_like(self, like: tf.Tensor) -> tf.Tensor:
        """Uniform values in the shape of `like`, whose rows may lie on any axis."""
        return _open_uniform(tf.shape(like), like.dtype)

    def normal(self, like: tf.Tensor, width: int) -> tf.Tensor:
        shape = _shape(like, width)
        return tf.raw_ops.RandomStandardNormal(shape=shape, dtype=like.dtype, seed=0, seed2=0)


def _open_uniform(shape: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    # The op gives multiples of epsilon in [0, 1). Adding half of epsilon is exact, and gives the
    # same midpoints as seeded noise has: never 0 or 1.
    values = tf.raw_ops.RandomUniform(shape=shape, dtype=dtype, seed=0, seed2=0)
    return values + np.finfo(dtype.as_numpy_dtype).eps / 2


def _shape(like: tf.Tensor, width: int) -> tf.Tensor:
    if like.shape[-1] == width:  # One op, where the general case takes three.
        return tf.shape(like)
    return tf.stack([*leading_shape(like), width])


class BlockNoise(Noise):
    """Cuts every draw from successive columns of one block of uniforms, [B, width] in [0, 1].

    Separate random ops would give correlated noise: tf2onnx merges equal ops, and ONNX Runtime
    gives unequal ones neighbouring seeds of a linear generator. A single block also lets a caller
    supply all the noise as one input.

    With no block, every value is 0.5. Tracing a model that way leaves in `columns_used` the width
    that its block needs.
    """

    def __init__(self, block: tf.Tensor | None = None) -> None:
        self.columns_used = 0
        self._block = block

    def uniform(self, like: tf.Tensor, width: int) -> tf.Tensor:
        inner_shape = [*like.shape[1:-1], width]
        if not all(isinstance(size, int) for size in inner_shape):
            raise ValueError(
                "In LiteRT and ONNX, only the batch axis of a head's input may be unknown. "
                f"Received shape {like.shape}. Fix the other sizes with `input_signature`."
            )
        start = self.columns_used
        self.columns_used += math.prod(inner_shape)
        if self._block is None:
            return tf.fill([tf.shape(like)[0], *inner_shape], tf.constant(0.5, like.dtype))
        columns = self._block[:, start : self.columns_used]
        inside = tf.clip_by_value(columns, _SMALLEST_UNIFORM, 1 - _SMALLEST_UNIFORM)
        return tf.cast(tf.reshape(inside, [-1, *inner_shape]), like.dtype)

    def normal(self, like: tf.Tensor, width: int) -> tf.Tensor:
        # Box-Muller, since neither format has an inverse normal CDF.
        radius = tf.sqrt(-2 * tf.math.log(self.uniform(like, width)))
        return radius * tf.cos(2 * math.pi * self.uniform(like, width))
