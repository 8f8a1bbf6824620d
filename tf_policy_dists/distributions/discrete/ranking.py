"""Ordered slates from the Plackett-Luce distribution."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import TensorLike, parameter_vector
from tf_policy_dists.distributions.discrete.chain import Chain
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.math.numerics import choose, is_finite
from tf_policy_dists.distributions.math.rows import gather_in_rows, scatter_in_rows
from tf_policy_dists.distributions.random.gumbel import gumbel_top_k
from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.masks.tensors import flat_mask
from tf_policy_dists.specs.numbers import IMPOSSIBLE, positive_int

# Gumbel noise swaps two logits this far apart with probability e^-64: in effect, never.
_WIDEST_GAP = 64.0


def slate_length(top_k: Any, size: int) -> int:
    """Returns `top_k`, or `size` if it is None. Raises if `top_k` is larger than `size`."""
    length = size if top_k is None else positive_int(top_k, "top_k")
    if length > size:
        raise ValueError(
            f"`top_k` must be at most the number of items, {size}. Received: {top_k}. "
            "Leave it out to rank every item."
        )
    return length


class Ranking(Chain):
    """A slate of k distinct items out of N, best first, as int64 [..., k] (Plackett-Luce).

    Each place goes to one of the allowed items that are left, by the softmax of their logits. A
    draw sorts logits + Gumbel noise, which is the same as Fréchet sort on exp(logits). The greedy
    slate sorts the logits, with ties to the lowest index. Log-probs are exact, one term per place,
    and take memory in proportion to N whatever k is.

    If fewer than k items are allowed, they come first. The other places get masked items, lowest
    index first. Whatever they hold, they add 0 to log-prob, entropy and KL, and `valid` is false.
    A logit of -inf acts as a mask. A NaN logit gives a slate of allowed items, NaN log-probs and
    `valid` false.

    `entropy` and `kl` are exact if k is 1 or N^k is at most 4096. Otherwise `has_exact_entropy` is
    false and they raise: use `estimate_entropy` and `estimate_kl`.

    Args:
        logits: [..., N], the log of each item's weight.
        top_k: The number of places, k. By default every item is ranked.
        action_mask: [..., N], 1 or True for the items that may appear.
        validate_args: Whether to raise for an invalid row. See `assert_valid`.

    Example:
        >>> dist = tpd.Ranking(np.log([0.5, 0.3, 0.2]), top_k=2)
        >>> print(f"{np.exp(dist.log_prob([0, 1])):.2f}")
        0.30
    """

    def __init__(
        self,
        logits: TensorLike,
        top_k: int | None = None,
        action_mask: TensorLike = None,
        validate_args: bool = False,
    ) -> None:
        self.params = logits = parameter_vector(logits, "logits")
        self.size: int = logits.shape[-1]
        self.top_k = slate_length(top_k, self.size)
        self._has_mask = action_mask is not None
        if self._has_mask:
            logits = choose(~flat_mask(action_mask, [self.size], logits), -math.inf, logits)
        super().__init__([self.size] * self.top_k, logits)

        self._masked = tf.equal(logits, -math.inf)
        self._has_nan = tf.reduce_any(tf.not_equal(logits, logits), -1, keepdims=True)
        allowed = self.size - tf.reduce_sum(tf.cast(self._masked, tf.int32), -1, keepdims=True)
        self._unfilled = allowed <= np.arange(self.top_k, dtype=np.int32)
        if validate_args:
            self.assert_valid()

    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        keys = choose(self._masked, IMPOSSIBLE, _narrow_gaps(self._sort_keys(), self.top_k))
        return self._scored(gumbel_top_k(noise, keys, self.top_k))

    def deterministic_draw(self) -> Draw:
        keys = choose(self._masked, -math.inf, self._sort_keys())
        return self._scored(tf.math.top_k(keys, self.top_k).indices)

    def _sort_keys(self) -> tf.Tensor:
        """The logits, made finite."""
        logits = tf.stop_gradient(self._logits)
        extremes = choose(logits > 0, logits.dtype.max, tf.constant(logits.dtype.min, logits.dtype))
        return tf.where(is_finite(logits), logits, extremes)

    def _scored(self, slate: tf.Tensor) -> Draw:
        sample = tf.cast(slate, tf.int64)
        return Draw(sample, sample, self._terms(slate))

    def score(self, action: TensorLike) -> Draw:
        """Scores slates [..., k]. A masked, repeated or out-of-range item makes one impossible."""
        sample, slate = self._as_indices(action, "one item per place")
        return Draw(sample, sample, self._terms(slate))

    def _terms(self, slate: tf.Tensor) -> tf.Tensor:
        """The log-prob of each place of int32 `slate` [..., k], already broadcast to every row."""
        items = tf.clip_by_value(slate, 0, self.size - 1)
        is_listed, is_repeated = self._find_listed_and_repeated(items)
        listed = choose(self._unfilled, -math.inf, gather_in_rows(self._logits, items))
        listed = choose(listed > listed.dtype.max, listed.dtype.max, listed)
        top, total = _denominators(listed, *_unlisted_denominator(self._logits, is_listed))

        shifted = listed - top
        impossible = (shifted < IMPOSSIBLE) | tf.not_equal(items, slate) | is_repeated
        log_total = tf.math.log(choose(tf.equal(total, 0), 1.0, total))
        terms = choose(self._unfilled, 0.0, choose(impossible, IMPOSSIBLE, shifted - log_total))
        return choose(self._has_nan, math.nan, terms)

    def _find_listed_and_repeated(self, items: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Which items [..., N] are in the slate, and which places [..., k] hold a repeat."""
        counts = scatter_in_rows(choose(self._unfilled, 0, tf.ones_like(items)), items, self.size)
        return counts > 0, gather_in_rows(counts, items) > 1

    def _next_logits(self, earlier: tf.Tensor) -> tf.Tensor:
        taken = tf.equal(earlier[..., None], np.arange(self.size, dtype=np.int32))
        return choose(tf.reduce_any(taken, -2), -math.inf, self._logits)

    def valid_terms(self) -> tf.Tensor:
        """Bool [..., k]: whether each place has an allowed item left for it, and no NaN."""
        return ~(self._unfilled | self._has_nan)

    def to_tfp(self) -> Any:
        """A `PlackettLuce`, which exists only for a ranking of every item, with no mask."""
        if self._has_mask or self.top_k < self.size:
            raise NotImplementedError(
                "TensorFlow Probability's PlackettLuce ranks every item, so it can't express a "
                "Ranking with `top_k` or `action_mask`."
            )
        import tensorflow_probability as tfp

        return tfp.distributions.PlackettLuce(tf.nn.softmax(self._logits), dtype=tf.int64)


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
    return others + scatter_in_rows(heights, items[..., :-1], logits.shape[-1])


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
