"""Independent bits."""

import math
from typing import Any

import tensorflow as tf

from tf_policy_dists.arguments import (
    TensorLike,
    float_tensor,
    leading_shape,
    parameter_vector,
)
from tf_policy_dists.distributions.discrete.branches import OptionalBranches, optional_indices
from tf_policy_dists.distributions.discrete.categorical import MultiCategorical
from tf_policy_dists.distributions.math.numerics import choose
from tf_policy_dists.masks.parser import flatten_bits, is_per_bit
from tf_policy_dists.masks.tensors import TENSORS
from tf_policy_dists.specs.numbers import IMPOSSIBLE


class Bernoulli(MultiCategorical):
    """Independent bits, each 1 with probability sigmoid(logit). An action is int64 [..., A].

    This is a `MultiCategorical` with one branch of two actions, off and on, for each bit. So
    the mask, `log_probs()` and `probs()` have width 2A: off and on for the first bit, then for the
    second. `mean()` is each bit's probability of being 1. The greedy bit is 1 if its logit is
    above 0.

    Args:
        logits: [..., A], the log-odds of each bit being 1.
        action_mask: A pair for each bit, as [..., 2A] or a list of A arrays [..., 2]: (1, 1) leaves
            the bit free, (1, 0) forces 0, and (0, 1) forces 1. Or one entry for each bit,
            [..., A], that says whether the bit may be 1. In int8 alone, [..., A] is Gymnasium's
            mask: 0 forces 0, 1 forces 1, and 2 leaves the bit free.
        validate_args: Whether to raise for an invalid row. See `assert_valid`.
        optional_branches: True, or the indices of the bits that the pair (0, 0) puts out of play.
            See `MultiCategorical`.

    Example:
        >>> dist = tpd.Bernoulli([0.0, 9.0, -9.0], action_mask=[1, 1, 1, 0, 0, 1])
        >>> dist.mean().numpy()
        array([0.5, 0. , 1. ], dtype=float32)
    """

    def __init__(
        self,
        logits: TensorLike,
        action_mask: TensorLike = None,
        validate_args: bool = False,
        optional_branches: OptionalBranches = False,
    ) -> None:
        logits = parameter_vector(logits, "logits")
        size = logits.shape[-1]
        optional = optional_indices(optional_branches, size)
        if is_per_bit(action_mask, (size,)):
            optional = ()  # Such a mask allows nothing only where its codes are wrong.
        if action_mask is not None:
            action_mask = flatten_bits(action_mask, (size,), TENSORS.for_rows_of(logits))
        pairs = tf.stack([tf.zeros_like(logits), logits], -1)
        pairs = tf.reshape(pairs, [*leading_shape(logits), 2 * size])
        super().__init__(pairs, [2] * size, action_mask, None, validate_args, optional)
        self.params = logits

    @classmethod
    def from_probs(  # type: ignore[override]
        cls, probs: TensorLike, action_mask: TensorLike = None, validate_args: bool = False
    ) -> "Bernoulli":
        """The distribution for `probs` [..., A], each bit's probability of being 1.

        A value outside 0 to 1 makes its row invalid.
        """
        probs = float_tensor(probs, "probs")
        never, always = tf.equal(probs, 0), tf.equal(probs, 1)
        inside = choose(never | always, 0.5, probs)
        logits = tf.math.log(inside) - tf.math.log1p(-inside)
        logits = choose(never, -math.inf, choose(always, math.inf, logits))
        return cls(logits, action_mask, validate_args)

    def to_tfp(self) -> Any:
        """An `Independent` Bernoulli over [..., A]."""
        import tensorflow_probability as tfp

        log_probs = self.log_probs()
        log_probs = choose(log_probs <= IMPOSSIBLE, -math.inf, log_probs)
        bits = tfp.distributions.Bernoulli(
            log_probs[..., 1::2] - log_probs[..., ::2], dtype=tf.int64
        )
        return tfp.distributions.Independent(bits, 1)
