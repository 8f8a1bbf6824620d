"""Exact expectations for actions whose parts are sampled one after another."""

import abc
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import (
    TensorLike,
    check_rows_broadcast,
    leading_shape,
)
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.discrete.categorical import MultiCategorical
from tf_policy_dists.distributions.math.numerics import choose
from tf_policy_dists.distributions.math.rows import given_indices
from tf_policy_dists.specs.numbers import IMPOSSIBLE

# Exact entropy and KL enumerate every joint action, so they stop at this many.
MAX_ENUMERATED = 4096


class Chain(Distribution):
    """A sequence of categorical steps, each conditioned on those before it.

    Args:
        sizes: How many actions each step has.
        logits: [..., X], with the distribution's whole leading shape.
    """

    def __init__(self, sizes: Sequence[int], logits: tf.Tensor) -> None:
        self._sizes = tuple(sizes)
        self._logits = logits
        # Stop multiplying the sizes once they pass the limit: a long ranking's product is huge.
        counts = itertools.accumulate(sizes, operator.mul)
        self.has_exact_entropy = len(sizes) == 1 or all(n <= MAX_ENUMERATED for n in counts)

    @abc.abstractmethod
    def _next_logits(self, earlier: tf.Tensor) -> tf.Tensor:
        """Step j's logits [..., size], -inf where masked, after the actions `earlier` [..., j]."""

    def _as_indices(self, action: TensorLike, meaning: str) -> tuple[tf.Tensor, tf.Tensor]:
        """`action` broadcast to every row: as int64, and as int32 with -1 for what is no index."""
        return given_indices(action, self._logits, len(self._sizes), meaning)

    def entropy(self) -> tf.Tensor:
        """The exact entropy, [...]. It raises unless `has_exact_entropy`."""
        steps = self._steps("entropy", "`estimate_entropy`")
        return tf.add_n(self._expect(steps, (step.entropy() for step in steps)))

    def check_comparable(self, other: Self) -> None:
        if self._sizes != other._sizes:
            raise ValueError(
                f"KL needs the same number of choices, of the same sizes, in both distributions. "
                f"Received sizes {list(self._sizes)} and {list(other._sizes)}."
            )
        check_rows_broadcast(other._logits, self._logits, "other")

    def kl_formula(self, other: Self) -> tf.Tensor:
        rank = other._logits.shape.rank
        steps = self._steps("KL", "`estimate_kl`", rank)
        others = other._steps("KL", "`estimate_kl`", self._logits.shape.rank)
        return tf.add_n(self._expect(steps, (p.kl(q) for p, q in zip(steps, others, strict=True))))

    def _steps(self, quantity: str, remedy: str, rank: int = 1) -> list[MultiCategorical]:
        """Each step's distribution after every sequence of earlier actions, on a new first axis."""
        if not self.has_exact_entropy:
            raise NotImplementedError(
                f"The exact {quantity} of {type(self).__name__} sums over every joint action, and "
                f"this one has more than {MAX_ENUMERATED}. Use {remedy}."
            )
        ones = [1] * (max(rank, self._logits.shape.rank) - 1)
        steps = []
        for step in range(len(self._sizes)):
            earlier = np.array(list(np.ndindex(self._sizes[:step])), np.int32)
            earlier = tf.constant(earlier.reshape([len(earlier), *ones, step]))
            steps.append(MultiCategorical(self._next_logits(earlier)))
        return steps

    def _expect(
        self, steps: Sequence[MultiCategorical], values: Iterable[tf.Tensor]
    ) -> list[tf.Tensor]:
        """For each step, the mean [...] of its value [M, ...] over the M earlier sequences."""
        means = []
        prefix_log_prob = tf.zeros_like(steps[0].params[..., 0])
        for step, value in zip(steps, values, strict=True):
            value = choose(prefix_log_prob <= IMPOSSIBLE, 0.0, value)
            # An infinite value counts even where its probability underflows.
            weights = choose(tf.equal(value, math.inf), 1.0, tf.exp(prefix_log_prob))
            means.append(tf.reduce_sum(weights * value, 0))
            if step is not steps[-1]:
                prefix_log_prob = _extend(prefix_log_prob, step.log_probs())
        return means


def _extend(prefix_log_prob: tf.Tensor, log_probs: tf.Tensor) -> tf.Tensor:
    """Extends M sequences [M, ...] by each of their next actions [M, ..., n], to [M * n, ...]."""
    extended = (
        choose(prefix_log_prob[..., None] <= IMPOSSIBLE, 0.0, log_probs)
        + prefix_log_prob[..., None]
    )
    last = extended.shape.rank - 1
    shape = [extended.shape[0] * extended.shape[-1], *leading_shape(extended)[1:]]
    return tf.reshape(tf.transpose(extended, [0, last, *range(1, last)]), shape)
