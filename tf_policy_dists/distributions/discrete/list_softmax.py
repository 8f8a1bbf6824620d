"""A masked softmax over a list whose length may be unknown or 0, and exact draws from it."""

import math
from typing import Any

import tensorflow as tf

from tf_policy_dists.arguments import last_size, leading_shape
from tf_policy_dists.distributions.discrete import served
from tf_policy_dists.distributions.discrete.blocks import Block
from tf_policy_dists.distributions.discrete.softmax import BlockSoftmax, invert_cdf
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.math.numerics import choose
from tf_policy_dists.distributions.math.rows import gather_in_rows, pad_rows
from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.distributions.random.runtime_noise import StatefulNoise
from tf_policy_dists.specs.numbers import IMPOSSIBLE

# A draw picks a chunk of this many items, and then an item within it.
_CHUNK = 64


class _ListBlock(Block):
    """One branch that keeps its shape, [..., N]. Its `width`, at least 1, may be a tensor."""

    axis, is_transposed = -1, False

    def __init__(self, width: Any) -> None:
        self.width, self.actions = width, tf.range(width)

    def max(self, values: tf.Tensor) -> tf.Tensor:
        peak = super().max(values)
        # A row that has only impossible logits has no peak, like one that is wholly masked.
        return choose(peak <= IMPOSSIBLE, -math.inf, peak) if peak.dtype.is_floating else peak

    def pick(self, values: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        if values.shape.rank == action.shape.rank == 2 and values.shape[-1] is not None:
            return super().pick(values, action)
        return gather_in_rows(values, tf.clip_by_value(action, 0, self.width - 1))

    def pick_in_range(self, values: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        return gather_in_rows(values, action)


class ListSoftmax(BlockSoftmax):
    """The choice of one item by the softmax of `logits` [..., N], with -1 if none is possible.

    A logit at or below `IMPOSSIBLE` is masked. Indices are [..., 1].
    """

    def __init__(self, logits: tf.Tensor) -> None:
        self._logits = logits = tf.minimum(logits, logits.dtype.max)
        if not logits.shape[-1]:  # The list may be empty, so give the gathers an item to read.
            logits = pad_rows(logits, 1, -math.inf)
        super().__init__(_ListBlock(last_size(logits)), logits, None)

    def drawn(self, noise: Noise) -> Draw:
        """A draw from two uniforms for each row, however long the list is.

        One long float32 CDF would be slow, and would round small probabilities away. Chunks start
        at the same items in any list, so masked items at its end change nothing.
        """
        if isinstance(noise, StatefulNoise) and self._logits.shape.rank == 2:
            return served.list_draw(self._logits)
        weights, size = tf.stop_gradient(self._weights), self.block.width
        of_chunk, of_item = tf.split(noise.uniform(weights, 2), 2, -1)
        if isinstance(size, int) and size <= _CHUNK:
            return self._draw_of_allowed(invert_cdf(weights, of_item))
        width = _CHUNK if isinstance(size, int) else tf.minimum(size, _CHUNK)
        count, rows = (size + (_CHUNK - 1)) // _CHUNK, leading_shape(weights)
        chunks = tf.reshape(pad_rows(weights, count * width - size, 0.0), [*rows, count, width])
        chunk = invert_cdf(tf.reduce_sum(chunks, -1), of_chunk, actions=tf.range(count))
        item = invert_cdf(_take(chunks, chunk[..., 0]), of_item, actions=tf.range(width))
        return self._draw_of_allowed(chunk * _CHUNK + item)

    def greedy_draw(self) -> Draw:
        """The first of the likeliest items."""
        return self._draw_of_allowed(self.greedy())

    def _draw_of_allowed(self, index: tf.Tensor) -> Draw:
        sample = tf.cast(choose(self.empty, -1, index), tf.int64)
        return Draw(sample, sample, self.log_prob_of_allowed(index))

    def scored(self, index: tf.Tensor, given: tf.Tensor) -> Draw:
        """The draw for any int32 `index`, whose int64 form is `given`."""
        sample = choose(self.empty, -1, given)
        return Draw(sample, sample, self.log_prob(index))

    def log_probs(self) -> tf.Tensor:
        log_probs = choose(self._impossible, IMPOSSIBLE, self._shifted - self._log_total)
        return log_probs if self._logits.shape[-1] else log_probs[..., :-1]

    def one_hot(self, index: tf.Tensor) -> tf.Tensor:
        """`index` as floats [..., N]. They are all 0 for -1."""
        items = tf.cast(tf.range(last_size(self._logits)), index.dtype)
        return tf.cast(tf.equal(index, items), self._shifted.dtype)


def _take(chunks: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    """The chunk [..., w] at each `index` [...], which may have axes of draws in front."""
    *rows, count = leading_shape(chunks)
    total = math.prod(rows)
    starts = count * tf.reshape(tf.range(total), rows)
    return tf.gather(tf.reshape(chunks, [total * count, last_size(chunks)]), index + starts)
