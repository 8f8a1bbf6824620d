"""A masked softmax over each branch of one block, and exact draws from it."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_policy_dists.distributions.discrete.blocks import SHORT_WIDTH, Block, reshape_rows
from tf_policy_dists.distributions.math.export_ops import transpose
from tf_policy_dists.distributions.math.numerics import choose, exp_remainder
from tf_policy_dists.specs.numbers import IMPOSSIBLE

# XLA fuses a concatenation of up to this many tensors. Past that, each gets its own kernel.
_FUSED_PLANES = 8


class BlockSoftmax:
    """softmax(logits / temperature) for each branch of a block, where -inf marks a masked action.

    All tensors have the block's layout. A branch with no action left is `empty`: it gives its
    first action and adds 0 to everything. NaN spreads only through its own branch.
    """

    def __init__(self, block: Block, logits: tf.Tensor, temperature: tf.Tensor | None) -> None:
        self.block = block
        self._shifted = tf.maximum(shifted_logits(block, logits, temperature), IMPOSSIBLE)
        self._impossible = self._shifted <= IMPOSSIBLE
        self._weights = tf.exp(self._shifted)
        total = block.sum(self._weights)
        # This equals `total > 0`, since a total is 0 or at least 1. It avoids `>` because a graph
        # rewrites `~(total > 0)` as `total <= 0`, which misses NaN.
        self.valid = tf.equal(tf.maximum(total, 0.5), total)
        self.empty = tf.equal(total, 0)
        # The peak's weight is 1, so this changes only the total of an empty branch.
        self._total = tf.maximum(total, 1)
        self._log_total = tf.math.log(self._total)

    def log_probs(self) -> tf.Tensor:
        """The log-prob of every action."""
        log_probs = choose(self._impossible, IMPOSSIBLE, self._shifted - self._log_total)
        return choose(self.empty & (self.block.actions == 0), 0.0, log_probs)

    def log_prob(self, action: tf.Tensor) -> tf.Tensor:
        """The log-prob of one int32 action per branch. An index out of range is impossible."""
        block = self.block
        shifted = block.pick(self._shifted, action)
        impossible = (shifted <= IMPOSSIBLE) | (action < 0) | (action >= block.width)
        return choose(impossible & self.valid, IMPOSSIBLE, self._normalized(shifted))

    def log_prob_of_allowed(self, action: tf.Tensor) -> tf.Tensor:
        """`log_prob` without its checks, for an action from `draw` or `greedy`."""
        return self._normalized(self.block.pick_in_range(self._shifted, action))

    def _normalized(self, shifted: tf.Tensor) -> tf.Tensor:
        return choose(self.empty, 0.0, shifted - self._log_total)

    def entropy(self) -> tf.Tensor:
        """The entropy of each branch."""
        terms = choose(self._impossible, 0.0, self._weights * self._shifted)
        return self._log_total - self.block.sum(terms) / self._total

    def kl(self, other: "BlockSoftmax") -> tf.Tensor:
        """The KL of each branch, as a sum of the terms q - p - p log(q / p), which are all >= 0."""
        p, q = self._weights / self._total, other._weights / other._total
        log_ratio = (other._shifted - self._shifted) - (other._log_total - self._log_total)
        log_ratio = choose(self._impossible | other._impossible, 0.0, log_ratio)
        far = (tf.abs(log_ratio) > 1) | self._impossible
        near = p * exp_remainder(choose(far, 0.0, log_ratio))
        terms = tf.where(far, q - p - p * log_ratio, near)
        terms = choose(other._impossible & ~self._impossible, math.inf, terms)
        return choose(self.empty | other.empty, 0.0, self.block.sum(terms))

    def greedy(self) -> tf.Tensor:
        """The first of each branch's most likely actions."""
        return self.block.first_except(self._shifted < 0)

    def draw(self, uniforms: Sequence[tf.Tensor], has_many_rows: bool) -> tf.Tensor:
        """One action per branch, from the first `search_depth(block.width)` of `uniforms`."""
        block, weights = self.block, tf.stop_gradient(self._weights)
        depth = search_depth(block.width)
        if depth == 1:
            return invert_cdf(weights, uniforms[0], block.axis, block.actions_in_range)
        flat = [reshape_rows(uniform, [1]) for uniform in uniforms[:depth]]
        action = _search(reshape_rows(weights, [block.width]), flat, has_many_rows)
        action = reshape_rows(action, self._total.shape[1:])
        # A padding cell can be drawn if it copied a NaN from its branch's last action. Map it back.
        return tf.minimum(action, block.actions_in_range[:, -1:]) if block.padding.any() else action


def shifted_logits(block: Block, logits: tf.Tensor, temperature: tf.Tensor | None) -> tf.Tensor:
    """(logits - peak) / temperature for each branch. A masked logit stays -inf."""
    peak = tf.stop_gradient(block.max(logits))
    # Shifting by -inf or NaN would turn the masked logits into NaN.
    shifted = logits - tf.where(peak > -math.inf, peak, tf.zeros((), peak.dtype))
    if temperature is None:
        return shifted
    masked = shifted <= IMPOSSIBLE
    return choose(masked, -math.inf, choose(masked, 0.0, shifted) / temperature)


def search_depth(width: int) -> int:
    """How many uniforms a draw from `width` actions takes."""
    return 1 if width <= SHORT_WIDTH else 1 + search_depth(math.ceil(width / SHORT_WIDTH))


def _search(weights: tf.Tensor, uniforms: list[tf.Tensor], has_many_rows: bool) -> tf.Tensor:
    """Draws [M, 1] from `weights` [M, w]: first a chunk of actions, then an action within it.

    One long float32 CDF would be slow, and would round small probabilities away.
    """

    def pick(weights: tf.Tensor) -> tf.Tensor:
        if not has_many_rows:
            return invert_cdf(weights, uniforms[0])
        # With the rows innermost it takes more ops, but a third of the time for each row.
        actions = np.arange(weights.shape[1], dtype=np.int32)[:, None]
        return transpose(invert_cdf(transpose(weights), transpose(uniforms[0]), 0, actions))

    if len(uniforms) == 1:
        return pick(weights)
    chunks = chunked(weights)
    chunk = _search(tf.reduce_sum(chunks, 2), uniforms[1:], has_many_rows)
    _, count, size = chunks.shape
    place = tf.range(tf.shape(chunks)[0]) * count + chunk[:, 0]
    return chunk * size + pick(tf.gather(tf.reshape(chunks, [-1, size]), place))


def chunked(weights: tf.Tensor) -> tf.Tensor:
    """`weights` [M, w] as [M, count, size], padded with zeros. A chunk is a short branch."""
    width = weights.shape[1]
    # Chunks that divide the width save a padded copy.
    size = min(range(SHORT_WIDTH, SHORT_WIDTH // 2, -1), key=lambda size: width % size > 0)
    count = math.ceil(width / size)
    if width % size:
        weights = tf.pad(weights, [[0, 0], [0, count * size - width]])
    return tf.reshape(weights, [-1, count, size])


def invert_cdf(
    weights: tf.Tensor, uniform: tf.Tensor, axis: int = -1, actions: np.ndarray | None = None
) -> tf.Tensor:
    """The last action of nonzero weight whose CDF interval starts at or below uniform * total.

    So neither rounding nor NaN can pick an action of zero weight. With no weight at all, it is 0.
    `actions` gives the index of each cell along `axis`, by default its position.
    """
    target = uniform * tf.reduce_sum(weights, axis, keepdims=True)
    if actions is None:
        actions = np.arange(weights.shape[-1], dtype=np.int32)

    def last_reached(starts: tf.Tensor, weights: tf.Tensor, actions: np.ndarray) -> tf.Tensor:
        passed_over = (starts > target) | tf.equal(weights, 0)
        return tf.reduce_max(tf.where(passed_over, 0, actions), axis, keepdims=True)

    if axis != 0:
        return last_reached(tf.cumsum(weights, axis, exclusive=True), weights, actions)
    # Adding the actions' planes [1, k, R] one by one is several times faster than `tf.cumsum`.
    found, start = [], tf.zeros_like(target)
    for first in range(0, weights.shape[0], _FUSED_PLANES):
        group = slice(first, first + _FUSED_PLANES)
        part = weights[group] if len(actions) > _FUSED_PLANES else weights
        starts = itertools.accumulate(tf.split(part, part.shape[0])[:-1], initial=start)
        found.append(last_reached(tf.concat([*starts], 0), part, actions[group]))
        start += tf.reduce_sum(part, 0, keepdims=True)
    return functools.reduce(tf.maximum, found)
