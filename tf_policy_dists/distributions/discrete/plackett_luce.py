"""The Plackett-Luce law of ordered slates, which `Ranking` and `Pointer` share."""

import math

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import last_size
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.math.numerics import choose, is_finite
from tf_policy_dists.distributions.math.rows import gather_in_rows, pad_rows, scatter_in_rows
from tf_policy_dists.distributions.random.gumbel import gumbel_noise
from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.specs.numbers import IMPOSSIBLE

# Gumbel noise swaps two logits this far apart with probability e^-64: in effect, never.
_WIDEST_GAP = 64.0


class PlackettLuce:
    """Fills k places in turn, each by the softmax over the allowed items that are left.

    Args:
        logits: [..., N], with -inf for a masked item. N may be unknown, and may be below k.
        top_k: The number of places, k.

    Attributes:
        unfilled: Bool [..., k], true for the places that no allowed item is left for.
        valid: Bool [..., k], all false in a row with NaN or with no allowed item.
    """

    def __init__(self, logits: tf.Tensor, top_k: int) -> None:
        # Masked items make up the k that `tf.math.top_k` needs.
        self._logits = logits = pad_rows(logits, top_k - (logits.shape[-1] or 0), -math.inf)
        self._top_k, self._size = top_k, last_size(logits)
        self._masked = tf.equal(logits, -math.inf)
        self._has_nan = tf.reduce_any(tf.not_equal(logits, logits), -1, keepdims=True)
        allowed = self._size - tf.reduce_sum(tf.cast(self._masked, tf.int32), -1, keepdims=True)
        self.unfilled = allowed <= np.arange(top_k, dtype=np.int32)
        self.valid = (allowed > np.zeros(top_k, np.int32)) & ~self._has_nan

    def keys(self) -> tf.Tensor:
        """Finite keys for the items. Sorting them with Gumbel noise added draws a slate."""
        return choose(self._masked, IMPOSSIBLE, _narrow_gaps(self._finite_logits(), self._top_k))

    def drawn(self, noise: Noise) -> Draw:
        """A draw in which an item's noise doesn't depend on how many items follow it."""
        keys = self.keys()
        keys += tf.squeeze(gumbel_noise(noise.for_items(keys), tf.expand_dims(keys, -1)), -1)
        return self.scored(tf.math.top_k(keys, self._top_k).indices)

    def greedy_draw(self) -> Draw:
        """The items with the largest logits. Ties go to the lowest index."""
        keys = choose(self._masked, -math.inf, self._finite_logits())
        return self.scored(tf.math.top_k(keys, self._top_k).indices)

    def _finite_logits(self) -> tf.Tensor:
        logits = tf.stop_gradient(self._logits)
        extremes = choose(logits > 0, logits.dtype.max, tf.constant(logits.dtype.min, logits.dtype))
        return tf.where(is_finite(logits), logits, extremes)

    def scored(self, slate: tf.Tensor, given: tf.Tensor | None = None) -> Draw:
        """The draw for int32 `slate` [..., k], which has every row, with -1 in unfilled places.

        `given` is the caller's own int64 form of the slate, to return in its place.
        """
        sample = tf.cast(choose(self.unfilled, -1, slate if given is None else given), tf.int64)
        items = tf.clip_by_value(slate, 0, self._size - 1)
        is_void = self.unfilled
        if given is not None:
            is_void |= tf.not_equal(items, slate) | _repeats(slate)
        return Draw(sample, sample, self._terms(items, is_void))

    def _terms(self, items: tf.Tensor, is_void: tf.Tensor) -> tf.Tensor:
        """The log-prob of each place. A void place takes no item, and so changes no other place."""
        is_listed = scatter_in_rows(choose(is_void, 0, tf.ones_like(items)), items, self._size) > 0
        listed = choose(is_void, -math.inf, gather_in_rows(self._logits, items))
        listed = choose(listed > listed.dtype.max, listed.dtype.max, listed)
        top, total = _denominators(listed, *_unlisted_denominator(self._logits, is_listed))

        shifted = listed - top
        impossible = shifted < IMPOSSIBLE
        log_total = tf.math.log(choose(tf.equal(total, 0), 1.0, total))
        terms = choose(self.unfilled, 0.0, choose(impossible, IMPOSSIBLE, shifted - log_total))
        return choose(self._has_nan, math.nan, terms)


def _repeats(slate: tf.Tensor) -> tf.Tensor:
    """Which places of `slate` [..., k] hold the same item as an earlier one."""
    top_k = slate.shape[-1]
    if top_k == 1:
        return tf.zeros_like(slate, tf.bool)
    items, places = tf.math.top_k(slate, top_k)  # Equal items stay in the order of their places.
    is_repeat = tf.cast(tf.equal(items[..., 1:], items[..., :-1]), tf.int32)
    return scatter_in_rows(is_repeat, places[..., 1:], top_k) > 0


def _narrow_gaps(logits: tf.Tensor, top_k: int) -> tf.Tensor:
    """Logits that give the same slates as the finite `logits`, but lie near 0.

    Noise added to a large logit is lost to rounding. Subtracting the maximum doesn't help the last
    two of [1e9, 1e9, 0, 0], so each wide gap among the best logits is narrowed instead.
    """
    best, items = tf.math.top_k(logits, top_k)
    last = best[..., -1:]
    others = tf.clip_by_value(logits - last, -_WIDEST_GAP, 0)
    if top_k == 1:
        return others
    gaps = tf.minimum(best[..., :-1] - best[..., 1:], _WIDEST_GAP)
    heights = tf.cumsum(gaps, -1, reverse=True)
    return others + scatter_in_rows(heights, items[..., :-1], last_size(logits))


def _unlisted_denominator(logits: tf.Tensor, is_listed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """For items not in the slate: the largest logit, and sum(exp(logit - largest)), [..., 1]."""
    # A logit of +inf stands for the largest float. Counting such logits needs less memory than a
    # clipped copy of them all.
    is_infinite = tf.equal(logits, math.inf) & ~is_listed
    infinities = tf.reduce_sum(tf.cast(is_infinite, logits.dtype), -1, keepdims=True)
    unlisted = choose(is_listed | is_infinite, -math.inf, logits)
    top = tf.maximum(tf.reduce_max(tf.stop_gradient(unlisted), -1, keepdims=True), logits.dtype.min)
    top = choose(infinities > 0, logits.dtype.max, top)
    return top, infinities + tf.reduce_sum(tf.exp(unlisted - top), -1, keepdims=True)


def _denominators(
    listed: tf.Tensor, unlisted_top: tf.Tensor, unlisted_total: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each place's softmax denominator, as the largest logit and sum(exp(logit - largest)).

    A place's candidates are its own item, the later items of `listed` [..., k], and every unlisted
    item. Subtracting the earlier items from a total would lose precision, so this adds up from the
    last place instead, in log2(k) rounds.
    """
    listed_top = tf.maximum(tf.stop_gradient(listed), listed.dtype.min)
    top = tf.concat([listed_top, unlisted_top], -1)
    total = tf.concat([tf.exp(listed - listed_top), unlisted_total], -1)
    for level in range(listed.shape[-1].bit_length()):
        stride = 2**level
        own_top, later_top = top[..., :-stride], top[..., stride:]
        joint_top = tf.maximum(own_top, later_top)
        joint_total = total[..., :-stride] * tf.exp(own_top - joint_top)
        joint_total += total[..., stride:] * tf.exp(later_top - joint_top)
        top = tf.concat([joint_top, top[..., -stride:]], -1)
        total = tf.concat([joint_total, total[..., -stride:]], -1)
    return top[..., :-1], total[..., :-1]
