"""Ordered slates from the Plackett-Luce distribution."""

import math
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import TensorLike, parameter_vector
from tf_policy_dists.distributions.discrete.chain import Chain
from tf_policy_dists.distributions.discrete.plackett_luce import PlackettLuce
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.math.numerics import choose
from tf_policy_dists.distributions.random.gumbel import gumbel_top_k
from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.masks.tensors import flat_mask
from tf_policy_dists.specs.numbers import positive_int


class Ranking(Chain):
    """A slate of k distinct items out of N, best first, as int64 [..., k] (Plackett-Luce).

    Each place goes to one of the allowed items that are left, by the softmax of their logits. A
    draw sorts logits + Gumbel noise, which is the same as Fréchet sort on exp(logits). The greedy
    slate sorts the logits, with ties to the lowest index. Log-probs are exact, one term per place,
    and take memory in proportion to N whatever k is.

    If fewer than k items are allowed, the slate is short: the remaining places hold -1, and add 0
    to log-prob and entropy. What a given slate holds there is ignored. With no item allowed,
    `valid` is false. A logit of -inf acts as a mask. A NaN logit gives a slate of allowed items,
    NaN log-probs and `valid` false.

    `entropy` and `kl` are exact if k is 1 or N^k is at most 4096. Otherwise `has_exact_entropy` is
    false and they raise: use `estimate_entropy` and `estimate_kl`.

    Args:
        logits: [..., N], the log of each item's weight. For an N that varies, use `Pointer`.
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
        self.top_k = self.size if top_k is None else positive_int(top_k, "top_k")
        self._has_mask = action_mask is not None
        if self._has_mask:
            logits = choose(~flat_mask(action_mask, [self.size], logits), -math.inf, logits)
        super().__init__([self.size] * self.top_k, logits)
        self._law = PlackettLuce(logits, self.top_k)
        if validate_args:
            self.assert_valid()

    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        return self._law.scored(gumbel_top_k(noise, self._law.keys(), self.top_k))

    def deterministic_draw(self) -> Draw:
        return self._law.greedy_draw()

    def score(self, action: TensorLike) -> Draw:
        """Scores slates [..., k]. A masked, repeated or out-of-range item makes one impossible."""
        given, slate = self._as_indices(action, "one item per place")
        return self._law.scored(slate, given)

    def _next_logits(self, earlier: tf.Tensor) -> tf.Tensor:
        taken = tf.equal(earlier[..., None], np.arange(self.size, dtype=np.int32))
        return choose(tf.reduce_any(taken, -2), -math.inf, self._logits)

    def kl_formula(self, other: Self) -> tf.Tensor:
        # Where `other` has an item left for a place that is unfilled here, it can't give our slate.
        is_shorter = tf.reduce_any(self._law.unfilled & ~other._law.unfilled, -1)
        return choose(is_shorter & self.valid & other.valid, math.inf, super().kl_formula(other))

    def valid_terms(self) -> tf.Tensor:
        return self._law.valid

    def to_tfp(self) -> Any:
        """A `PlackettLuce`, which exists only for a ranking of every item, with no mask."""
        if self._has_mask or self.top_k != self.size:
            raise NotImplementedError(
                "TensorFlow Probability's PlackettLuce ranks every item, so it can't express a "
                "Ranking with `top_k` or `action_mask`."
            )
        import tensorflow_probability as tfp

        return tfp.distributions.PlackettLuce(tf.nn.softmax(self._logits), dtype=tf.int64)
