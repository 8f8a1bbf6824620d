"""Sources of noise. A draw is a pure function of its parameters and what a source supplies."""

import abc
import contextlib
import contextvars
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import leading_shape, per_row
from tf_policy_dists.distributions.random.counter import fresh_seed
from tf_policy_dists.specs.numbers import python_number

# None, one integer, one integer per row, or a `Noise`.
Seed: TypeAlias = Any

# Each row owns this many outputs of its seed's stream.
_ROW_STRIDE = 2**32
# The step from one state of SplitMix64 to the next.
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15


class Noise(abc.ABC):
    """The random numbers that `Distribution.draw_from` turns into an action.

    Each request gives new, independent values: `width` of them for each row of `like` [..., X],
    which is the distribution's `params` or a tensor with the same rows. For several draws per row,
    the values have extra axes in front. Row seeds, XLA and every export work through this class, so
    a family takes no other randomness, and asks for a fixed number of values.
    """

    @abc.abstractmethod
    def uniform(self, like: tf.Tensor, width: int) -> tf.Tensor:
        """Uniform values [..., width] strictly inside (0, 1), in the dtype of `like`."""

    def normal(self, like: tf.Tensor, width: int) -> tf.Tensor:
        """Standard normal values [..., width], in the dtype of `like`."""
        return tf.math.ndtri(self.uniform(like, width))

    def for_items(self, like: tf.Tensor) -> "Noise":
        """The source for the items, such as candidates or units, in each row of `like` [..., X].

        Ask it for values as if the items were rows: for [..., N, 1], where N may be unknown. With
        a seed, an item's values don't depend on how many items come after it.
        """
        return self


class SeededNoise(Noise):
    """Counter-based noise: a value depends only on its seed and its place under that seed.

    Args:
        seed: Integers whose shape starts the parameters' leading shape. Rows that share a seed
            (all, for a scalar; a sequence's steps, for [B] with [B, T]) get different noise.
        sample_shape: Axes of independent draws, put in front of the leading shape.
    """

    def __init__(self, seed: Any, sample_shape: Sequence[int] = ()) -> None:
        self._seed = _as_uint64(seed)
        self._sample_shape = list(sample_shape)
        self._used = 0

    def uniform(self, like: tf.Tensor, width: int) -> tf.Tensor:
        return unit_interval(self._bits(like, width, self._sample_shape), like.dtype)

    def for_items(self, like: tf.Tensor) -> Noise:
        # A column of seeds, [B, 1], would be read as one seed for each item.
        self._seed = per_row(self._seed, like, "seed")
        if self._seed.shape.rank == like.shape.rank - 1 and not self._sample_shape:
            return self
        # Items that share a seed are numbered across rows and draws, so a longer list would shift
        # the noise of all but the first. Give each row a seed, and each draw columns, of its own.
        return as_noise(SeededNoise(self._bits(like, 1, [])[..., 0]), self._sample_shape)

    def _bits(self, like: tf.Tensor, width: int, sample_shape: list[int]) -> tf.Tensor:
        """The next `width` uint64 of each row."""
        seed = per_row(self._seed, like, "seed")
        rows = leading_shape(like)
        seeded, shared = rows[: seed.shape.rank], rows[seed.shape.rank :]
        # Hashing the seed first keeps the streams of related seeds unrelated.
        state = splitmix64(seed, tf.constant(1, tf.uint64))
        state = tf.reshape(state, [*seeded, *[1] * len(shared), 1])

        position = tf.constant(np.arange(self._used + 1, self._used + width + 1, dtype=np.uint64))
        self._used += width
        if shared or sample_shape:
            places = [*sample_shape, *[1] * len(seeded), *shared, 1]
            place = tf.cast(tf.reshape(tf.range(math.prod(places)), places), tf.uint64)
            # Advance the state by each row's offset. Adding the offsets to `position` instead would
            # make XLA store a constant as large as the result.
            state = advance(state, place * tf.constant(_ROW_STRIDE, tf.uint64))
        return splitmix64(state, position)


class UnseededNoise(SeededNoise):
    """Noise from a seed that the caller didn't choose, so a second run can't repeat it."""

    def uniform(self, like: tf.Tensor, width: int) -> tf.Tensor:
        # Inside `unseeded_draws_from`, this draw must be in a nested graph. The model's inspection
        # refuses that with a better message, so skip the check.
        if width and _unseeded_source.get() is None and _is_gradient_recording_off():
            raise ValueError(
                "Rematerialisation runs a draw again for the gradient, and without a seed it "
                "draws a different action, so the gradient would be wrong. Rematerialise only the "
                "layers before the head; or, inside the rematerialised function, give the head a "
                "`seed` or a `given_action`. An eager `tf.init_scope` gets this error too."
            )
        return super().uniform(like, width)

    def for_items(self, like: tf.Tensor) -> Noise:
        return self


def _is_gradient_recording_off() -> bool:
    """Whether even a new tape records nothing, as in the first pass of `keras.remat`."""
    if tf.executing_eagerly() and tf.inside_function():
        return False  # A trace has paused for `tf.init_scope`, as it does to build a model.
    probe = tf.constant(0.0)
    with tf.GradientTape() as tape:
        tape.watch(probe)
        result = tf.identity(probe)
    return tape.gradient(result, probe) is None


def _as_uint64(seed: Any) -> tf.Tensor:
    seed = python_number(seed)
    if isinstance(seed, numbers.Integral) and not isinstance(seed, bool):
        return tf.constant(int(seed) % 2**64, tf.uint64)
    tensor = tf.convert_to_tensor(seed)
    if not tensor.dtype.is_integer:
        raise TypeError(
            f"`seed` must be an integer, or one int64 per row. Received dtype {tensor.dtype.name}. "
            'For a model input, use keras.Input((), dtype="int64").'
        )
    if tensor.dtype == tf.uint64:
        return tensor
    return tf.bitcast(tf.cast(tensor, tf.int64), tf.uint64)


_unseeded_source: contextvars.ContextVar[tuple[Noise, tf.Graph] | None] = contextvars.ContextVar(
    "unseeded_source", default=None
)


@contextlib.contextmanager
def unseeded_draws_from(noise: Noise) -> Iterator[None]:
    """Makes distributions take `noise` where their caller gives no seed. Exports need this.

    It doesn't reach into a nested graph: a `tf.function` would keep the noise for later calls.
    """
    token = _unseeded_source.set((noise, tf.compat.v1.get_default_graph()))
    try:
        yield
    finally:
        _unseeded_source.reset(token)


def as_noise(seed: Seed, sample_shape: Sequence[int] = ()) -> Noise:
    """The source that `seed` stands for. With None, it differs on every call."""
    if seed is None and (source := _unseeded_source.get()):
        noise, graph = source
        seed = noise if graph is tf.compat.v1.get_default_graph() else None
    if seed is None:
        return UnseededNoise(fresh_seed(), sample_shape)
    if not isinstance(seed, Noise):
        return SeededNoise(seed, sample_shape)
    return _RepeatedNoise(seed, sample_shape) if sample_shape else seed


class _RepeatedNoise(Noise):
    """Puts axes of independent draws in front of what another source supplies."""

    def __init__(self, source: Noise, sample_shape: Sequence[int]) -> None:
        self._source = source
        self._sample_shape = list(sample_shape)

    def uniform(self, like: tf.Tensor, width: int) -> tf.Tensor:
        return self._to_front(self._source.uniform, like, width)

    def normal(self, like: tf.Tensor, width: int) -> tf.Tensor:
        return self._to_front(self._source.normal, like, width)

    def for_items(self, like: tf.Tensor) -> Noise:
        return _RepeatedNoise(self._source.for_items(like), self._sample_shape)

    def _to_front(self, supply: Any, like: tf.Tensor, width: int) -> tf.Tensor:
        count, rows = math.prod(self._sample_shape), leading_shape(like)
        values = tf.reshape(supply(like, count * width), [math.prod(rows), count, width])
        return tf.reshape(tf.transpose(values, [1, 0, 2]), [*self._sample_shape, *rows, width])


def _u64(value: int) -> tf.Tensor:
    return tf.constant(value, tf.uint64)


def _fold(bits: tf.Tensor, shift: int) -> tf.Tensor:
    return tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, _u64(shift)))


def advance(state: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    """SplitMix64's state after this many outputs. All uint64."""
    return state + outputs * _u64(_GOLDEN_GAMMA)


def splitmix64(state: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
    """Output number `position` (from 1) of SplitMix64, started at `state`. All uint64.

    The generator (Steele, Lea and Flood, 2014) has only integer ops, so its bits are the same on
    every device and under XLA.
    """
    bits = advance(state, position)
    bits = _fold(bits, 30) * _u64(0xBF58476D1CE4E5B9)
    bits = _fold(bits, 27) * _u64(0x94D049BB133111EB)
    return _fold(bits, 31)


def unit_interval(bits: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Maps uint64 to the midpoints of 2^23 (float64: 2^52) equal cells, so never to 0 or 1."""
    kept, integer = (52, tf.int64) if dtype == tf.float64 else (23, tf.int32)
    cell = tf.cast(tf.bitwise.right_shift(bits, _u64(64 - kept)), integer)
    return (tf.cast(cell, dtype) + 0.5) * 2.0**-kept
