"""Noise that a runtime supplies in place of seeds: a SavedModel's random ops, or a block input."""

import math

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import leading_shape
from tf_policy_dists.distributions.random.noise import Noise

_SMALLEST_UNIFORM = 2.0**-24
# The three largest primes below 2^31, so that the square of a remainder fits int64.
_PRIMES = (2**31 - 1, 2**31 - 19, 2**31 - 61)
# The ranges of a hash's keys: where its counter starts, and what each round adds. With so low a
# start, no two counters sum to the first prime, which would give them the same square.
_KEY_RANGES = (2**29, *_PRIMES)


class StatefulNoise(Noise):
    """Noise that differs for each load of a graph, and for each run. It can't be replayed.

    A raw op whose two seeds are 0 is seeded by the operating system at each load, whatever
    `tf.random.set_seed` said while it was traced. Its kernel hands out numbers under a lock.
    """

    def uniform(self, like: tf.Tensor, width: int) -> tf.Tensor:
        if like.shape[-1] == width:  # One op, where the general case takes three.
            return self.uniform_like(like)
        return _open_uniform(tf.stack([*leading_shape(like), width]), like.dtype)

    def uniform_like(self, like: tf.Tensor) -> tf.Tensor:
        """Uniform values in the shape of `like`, whose rows may lie on any axis."""
        return _open_uniform(tf.shape(like), like.dtype)


def _open_uniform(shape: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    # The op gives multiples of epsilon in [0, 1). Adding half of epsilon is exact, and gives the
    # same midpoints as seeded noise has: never 0 or 1.
    values = tf.raw_ops.RandomUniform(shape=shape, dtype=dtype, seed=0, seed2=0)
    return values + np.finfo(dtype.as_numpy_dtype).eps / 2


class BlockNoise(Noise):
    """Cuts every draw from successive columns of one block of uniforms, [B, width] in [0, 1].

    Separate random ops would give correlated noise: tf2onnx merges equal ops, and ONNX Runtime
    gives unequal ones neighbouring seeds of a linear generator. A single block also lets a caller
    supply all the noise as one input.

    Where a size past the batch's is unknown, as for a list of candidates, the width can't depend on
    it. Such a draw takes four columns as the keys of a hash, and hashes each value's position.

    With no block, every value is 0.5. Tracing a model that way leaves in `columns_used` the width
    that its block needs.
    """

    def __init__(self, block: tf.Tensor | None = None) -> None:
        self.columns_used = 0
        self._block = None if block is None else _inside_unit_interval(block)

    def uniform(self, like: tf.Tensor, width: int) -> tf.Tensor:
        shape = [*leading_shape(like), width]
        is_open = None in like.shape.as_list()[1:-1]
        start = self.columns_used
        self.columns_used += len(_KEY_RANGES) if is_open else math.prod(shape[1:])
        if self._block is None:
            return tf.fill(shape, tf.constant(0.5, like.dtype))
        values = self._block[:, start : self.columns_used]
        if not is_open:
            return tf.cast(tf.reshape(values, [-1, *shape[1:]]), like.dtype)
        # Each outer item gets keys of its own, so that no value depends on the size of an axis.
        for size in shape[1:-2]:
            values = tf.reshape(_hashed(values, size * len(_KEY_RANGES)), [-1, len(_KEY_RANGES)])
        return tf.cast(tf.reshape(_hashed(values, shape[-2] * width), shape), like.dtype)

    def normal(self, like: tf.Tensor, width: int) -> tf.Tensor:
        # Box-Muller, since neither format has an inverse normal CDF.
        radius = tf.sqrt(-2 * tf.math.log(self.uniform(like, width)))
        return radius * tf.cos(2 * math.pi * self.uniform(like, width))


def _hashed(keys: tf.Tensor, count: tf.Tensor | int) -> tf.Tensor:
    """Stretches the uniforms `keys` [R, 4] into [R, count], in ops that LiteRT and ONNX have.

    Neither has SplitMix64's unsigned bit operations. So a counter goes through three rounds of
    x^2 + key, each modulo another prime, which leaves no polynomial relation between neighbours.
    """
    columns = tf.split(keys * np.array(_KEY_RANGES, np.float32), len(_KEY_RANGES), 1)
    start, *addends = (tf.cast(column, tf.int64) for column in columns)
    state = start + tf.cast(tf.range(count), tf.int64)
    for addend, prime in zip(addends, _PRIMES, strict=True):
        state = (state * state + addend) % prime
    # Rounding to float32 can give 0 or 1.
    return _inside_unit_interval(tf.cast(state, tf.float32) * 2.0**-31)


def _inside_unit_interval(values: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(values, _SMALLEST_UNIFORM, 1 - _SMALLEST_UNIFORM)
