"""One candidate, or an ordered slate, from a set whose size may be unknown when it is traced."""

import math
from typing import Any, Self

import tensorflow as tf

from tf_policy_dists.arguments import TensorLike, check_rows_broadcast, float_tensor, with_width_of
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.discrete.list_softmax import ListSoftmax
from tf_policy_dists.distributions.discrete.plackett_luce import PlackettLuce
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.math.numerics import choose, keep_where, unless_nan
from tf_policy_dists.distributions.math.rows import given_indices
from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.masks.tensors import candidate_mask
from tf_policy_dists.specs.numbers import IMPOSSIBLE, positive_int


class Pointer(Distribution):
    """One of N candidates, or an ordered slate of k, as int64 [..., k]. N may be unknown, or 0.

    Each place goes to one of the allowed candidates that are left, by the softmax of their scores.
    That is the law of `Ranking`, but here nothing depends on N: masked padding at the end changes
    no probability, gradient or seeded action. Memory grows with N, whatever k is. Greedy ties go
    to the lowest index.

    With fewer than k allowed, the remaining places hold -1 and add 0 to log-prob and entropy. What
    a given action holds there is ignored. With none allowed, `valid` is false. A masked score is
    ignored, even if it is NaN, and a score of -1e30 or below acts as a mask. NaN in an allowed
    score gives NaN log-probs and `valid` false.

    `entropy` and `kl` are exact if k is 1. For a slate they raise: use `estimate_entropy` and
    `estimate_kl`.

    Args:
        scores: [..., N], the log of each candidate's weight.
        top_k: The number of places, k.
        action_mask: [..., N], 1 or True for the candidates that may be chosen.
        validate_args: Whether to raise for an invalid row. See `assert_valid`.

    Example:
        >>> dist = tpd.Pointer([1.0, np.nan, 3.0], top_k=3, action_mask=[1, 0, 1])
        >>> dist.deterministic_sample().numpy()
        array([ 2,  0, -1])
    """

    def __init__(
        self,
        scores: TensorLike,
        top_k: int = 1,
        action_mask: TensorLike = None,
        validate_args: bool = False,
    ) -> None:
        self.params = logits = float_tensor(scores, "scores")
        self.top_k = positive_int(top_k, "top_k")
        self.has_exact_entropy = self.top_k == 1
        self.allowed = None if action_mask is None else candidate_mask(action_mask, logits)
        if self.allowed is not None:
            logits = keep_where(self.allowed, logits, -math.inf)
        self._logits = logits
        self._law: ListSoftmax | PlackettLuce
        if self.top_k == 1:
            self._law = ListSoftmax(logits)
        else:
            self._law = PlackettLuce(choose(logits <= IMPOSSIBLE, -math.inf, logits), self.top_k)
        if validate_args:
            self.assert_valid()

    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        return self._law.drawn(noise)

    def deterministic_draw(self) -> Draw:
        return self._law.greedy_draw()

    def score(self, action: TensorLike) -> Draw:
        """Scores indices [..., k]. A masked, repeated or out-of-range one is impossible."""
        meaning = "one candidate per place; for a single place, use action[..., None]"
        given, indices = given_indices(action, self._logits, self.top_k, meaning)
        return self._law.scored(indices, given)

    def _first_place(self) -> ListSoftmax:
        return self._law if isinstance(self._law, ListSoftmax) else ListSoftmax(self._logits)

    def log_probs(self) -> tf.Tensor:
        """The log-prob, [..., N], that each candidate is chosen; in a slate, that it is first."""
        return self._first_place().log_probs()

    def probs(self) -> tf.Tensor:
        """The exponential of `log_probs`."""
        return tf.exp(self.log_probs())

    def entropy(self) -> tf.Tensor:
        """The exact entropy, [...]. It raises unless k is 1."""
        self._check_one_place("entropy", "`estimate_entropy`")
        return tf.squeeze(self._first_place().entropy(), -1)

    def check_comparable(self, other: Self) -> None:
        sizes = (self.params.shape[-1], other.params.shape[-1])
        if self.top_k != other.top_k or (None not in sizes and sizes[0] != sizes[1]):
            raise ValueError(
                f"KL needs the same candidates and `top_k` in both distributions. Received "
                f"{self.top_k} of {sizes[0]}, and {other.top_k} of {sizes[1]}."
            )
        check_rows_broadcast(other._logits, self._logits, "other")

    def kl_formula(self, other: Self) -> tf.Tensor:
        self._check_one_place("KL", "`estimate_kl`")
        theirs = with_width_of(other._logits, self._logits, "other", "one score per candidate")
        return tf.squeeze(self._first_place().kl(ListSoftmax(theirs)), -1)

    def _check_one_place(self, quantity: str, remedy: str) -> None:
        if self.top_k > 1:
            raise NotImplementedError(
                f"The exact {quantity} of a Pointer with `top_k` above 1 sums over every slate. "
                f"Use {remedy}."
            )

    def valid_terms(self) -> tf.Tensor:
        return unless_nan(self._law.valid, self._logits)

    def head_outputs(self, draw: Draw) -> dict[str, Any]:
        if self.top_k > 1:
            return {"log_probs": draw.log_prob_terms, "branch_log_probs": draw.log_prob_terms}
        return {
            "log_probs": self.log_probs(),
            "sample_onehot": self._first_place().one_hot(draw.raw_sample),
            "branch_log_probs": draw.log_prob_terms,
        }
