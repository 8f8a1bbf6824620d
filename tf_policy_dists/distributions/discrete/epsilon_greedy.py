"""Greedy actions from scores, with uniform exploration."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import TensorLike, float_tensor, scalar_like
from tf_policy_dists.distributions.discrete.branches import OptionalBranches, branch_layout
from tf_policy_dists.distributions.discrete.categorical import MultiCategorical
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.math.numerics import choose
from tf_policy_dists.masks.tensors import flat_mask


def check_epsilon(epsilon: TensorLike) -> None:
    """Raises unless `epsilon` is one number from 0 to 1. A tensor's value isn't checked."""
    is_tensor = tf.is_tensor(epsilon)
    if len(epsilon.shape if is_tensor else np.shape(epsilon)) or not (
        is_tensor or (epsilon is not None and 0 <= epsilon <= 1)
    ):
        raise ValueError(
            f"`epsilon` must be one number from 0 to 1. Received: {epsilon}. "
            "For a greedy policy, give 0."
        )


class EpsilonGreedy(MultiCategorical):
    """In each of K branches, the best allowed action, or with probability epsilon any allowed one.

    With n allowed actions, the best has probability 1 - epsilon + epsilon / n and each other one
    epsilon / n. Log-probs are always those of this exploring policy: the greedy action scores
    log(1 - epsilon + epsilon / n), not 0, even if it was asked for with `deterministic=True`.

    Branches explore independently, and ties go to the lowest index. A score of -inf acts as a mask.
    No gradient reaches the scores. Masks and invalid rows are as in `MultiCategorical`.

    Args:
        scores: [..., N], such as Q-values, the branches side by side.
        branches: The K branch sizes, which sum to N. By default there is one branch.
        action_mask: 1 or True where allowed. Flat, [..., N], or a list with one array per branch.
        epsilon: A scalar from 0 (greedy) to 1 (uniform). It may be a variable; one that has left
            this range makes every row invalid.
        validate_args: Whether to raise for an invalid row. See `assert_valid`.
        optional_branches: True, or the indices of the branches that may be out of play. See
            `MultiCategorical`.

    Example:
        >>> dist = tpd.EpsilonGreedy([5.0, 2.0, 1.0], action_mask=[0, 1, 1], epsilon=0.2)
        >>> dist.probs().numpy().round(3)
        array([0. , 0.9, 0.1], dtype=float32)
    """

    has_density = False

    def __init__(
        self,
        scores: TensorLike,
        branches: Sequence[int] | None = None,
        action_mask: TensorLike = None,
        epsilon: TensorLike = 0.1,
        validate_args: bool = False,
        optional_branches: OptionalBranches = False,
    ) -> None:
        check_epsilon(epsilon)
        scores = float_tensor(scores, "scores")
        epsilon = scalar_like(epsilon, scores)
        ranked = MultiCategorical(tf.stop_gradient(scores), branches, action_mask)
        layout = branch_layout(ranked.branches)
        self._best = ranked.deterministic_sample()

        allowed = tf.not_equal(ranked.params, -math.inf)
        if action_mask is not None:
            allowed &= flat_mask(action_mask, ranked.branches, scores)
        count = tf.maximum(layout.sums(tf.cast(allowed, scores.dtype)), 1)
        usable = ranked.valid_terms() & (epsilon >= 0) & (epsilon <= 1)
        share = layout.spread(choose(~usable, math.nan, epsilon / count))
        probs = share + (1 - epsilon) * layout.one_hot(self._best, scores.dtype)
        # LiteRT's logarithm turns NaN into a number.
        logits = tf.where(tf.equal(share, share), tf.math.log(probs), share)
        super().__init__(logits, ranked.branches, allowed, None, validate_args, optional_branches)
        self.params = scores

    def deterministic_draw(self) -> Draw:
        """The best allowed action of each branch, whatever epsilon is, with its log-prob."""
        return self.score(self._best)
