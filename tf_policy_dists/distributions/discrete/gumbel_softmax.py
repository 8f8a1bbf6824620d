"""Categorical actions with a differentiable relaxation."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_policy_dists.arguments import (
    TensorLike,
    float_tensor,
    rows_of,
    scalar_like,
    with_width,
)
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.discrete.branches import OptionalBranches, branch_layout
from tf_policy_dists.distributions.discrete.categorical import MultiCategorical, check_temperature
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.math.numerics import choose
from tf_policy_dists.distributions.random.gumbel import gumbel_noise
from tf_policy_dists.distributions.random.noise import Noise, Seed
from tf_policy_dists.specs.numbers import IMPOSSIBLE


class GumbelSoftmax(MultiCategorical):
    """K categorical branches that gradients can pass through (Jang et al.; Maddison et al., 2017).

    With standard Gumbel noise g, a draw has three forms:

    - `sample`, int64 [..., K]: argmax(logits + g) in each branch. It follows softmax(logits) at
      any temperature. Log-probs, entropy, KL and `to_tfp` are those of this action.
    - `raw_sample`, [..., N]: the relaxed softmax((logits + g) / temperature), exactly 0 where
      masked. For a greedy draw, g is 0.
    - `straight_through(raw_sample)`, [..., N]: the action's one-hots, with the relaxed gradient.

    A reparameterised draw's log-prob has the gradient of sum(straight-through * log-probs), which
    is biased, and less so at a low temperature. Masks and invalid rows are as in
    `MultiCategorical`; a branch with NaN logits relaxes to its action's one-hot.

    Args:
        logits: [..., N], the branches' logits side by side.
        branches: The K branch sizes, which sum to N. By default there is one branch.
        action_mask: 1 or True where allowed. Flat, [..., N], or a list with one array per branch.
        temperature: Of the relaxation: a positive scalar. It may be a variable; one that has left
            this range makes every row invalid.
        reparameterize: Whether gradients flow through `raw_sample`.
        validate_args: Whether to raise for an invalid row. See `assert_valid`.
        optional_branches: True, or the indices of the branches that may be out of play. See
            `MultiCategorical`.

    Example:
        >>> dist = tpd.GumbelSoftmax([0.0, 0.0, 1.0], action_mask=[1, 0, 1], temperature=0.5)
        >>> one_hot = dist.straight_through(dist.draw().raw_sample)
        >>> print(f"{dist.log_prob([2]):.4f} {dist.log_prob([0, 0, 1]):.4f}")
        -0.3133 -0.3133
    """

    has_pathwise_draw = True

    def __init__(
        self,
        logits: TensorLike,
        branches: Sequence[int] | None = None,
        action_mask: TensorLike = None,
        temperature: TensorLike = 1.0,
        reparameterize: bool = True,
        validate_args: bool = False,
        optional_branches: OptionalBranches = False,
    ) -> None:
        check_temperature(temperature)
        logits = float_tensor(logits, "logits")
        self.temperature = scalar_like(temperature, logits)
        # The categorical action has a temperature of 1. If the relaxation's temperature is out of
        # range, the base class gets 0 instead, which makes every row invalid.
        is_usable = (self.temperature > 0) & (self.temperature < math.inf)
        one_or_zero = tf.cast(is_usable, logits.dtype)
        super().__init__(
            logits, branches, action_mask, one_or_zero, validate_args, optional_branches
        )
        self.reparameterize = reparameterize

    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        logits = self._normalized_logits()
        softened = self._soften(logits + gumbel_noise(noise, logits))
        return self._relax(softened.deterministic_sample(), softened, pathwise)

    def deterministic_draw(self) -> Draw:
        softened = self._soften(self._normalized_logits())
        return self._relax(super().deterministic_draw().sample, softened, self.reparameterize)

    def _normalized_logits(self) -> tf.Tensor:
        # Noise added to large logits would be lost to rounding, so use the log-probs.
        log_probs = self.log_probs()
        return choose(log_probs <= IMPOSSIBLE, -math.inf, log_probs)

    def _soften(self, logits: tf.Tensor) -> MultiCategorical:
        return MultiCategorical(logits, self.branches, temperature=self.temperature)

    def _relax(self, sample: tf.Tensor, softened: MultiCategorical, pathwise: bool) -> Draw:
        is_valid = branch_layout(self.branches).spread(softened.valid_terms())
        relaxed = tf.where(is_valid, softened.probs(), self._one_hot(sample))
        return self._score_vector(sample, relaxed if pathwise else tf.stop_gradient(relaxed))

    def _score_vector(self, sample: tf.Tensor, vector: tf.Tensor) -> Draw:
        scored = super().score(sample)
        if self._optional:
            is_ignored = self._layout.spread(self._per_branch(self._out_of_play()))
            vector = tf.where(is_ignored, self._one_hot(scored.sample), vector)
        log_probs = tf.stop_gradient(self.log_probs())
        # `through_sample` is 0, and has the gradient of sum(vector * log_probs) in the vector.
        weights = choose(log_probs <= IMPOSSIBLE, 0.0, log_probs)
        through_sample = self.branch_sums(weights * (vector - tf.stop_gradient(vector)))
        vector += tf.zeros_like(log_probs)
        return Draw(scored.sample, vector, scored.log_prob_terms + through_sample)

    def score(self, action: TensorLike) -> Draw:
        """Scores indices [..., K], or one-hots or relaxed samples [..., N] by their argmax.

        A branch with no entry above 0 is impossible. If every branch has one action, so that K
        equals N, integers are read as indices and floats as one-hots.
        """
        action = tf.convert_to_tensor(action)
        count, total = len(self.branches), sum(self.branches)
        width = action.shape[-1] if action.shape.rank else None
        if width not in (count, total):
            raise ValueError(
                f"`action` must have width {count} (one index per branch) or {total} (one-hots) on "
                f"its last axis. Received shape {action.shape}."
            )
        if width == count and (count < total or action.dtype.is_integer):
            scored = super().score(action)
            return scored._replace(raw_sample=self._one_hot(scored.sample))
        vector = tf.cast(action, self.params.dtype)
        vector = rows_of(vector, self.params, "action")
        return self._score_vector(self._argmax(vector), vector)

    def straight_through(self, raw_sample: TensorLike) -> tf.Tensor:
        """The exact one-hots [..., N] of a relaxed sample's argmax, with that sample's gradient."""
        relaxed = float_tensor(raw_sample, "raw_sample", self.params.dtype)
        relaxed = with_width(relaxed, sum(self.branches), "raw_sample", "one entry per action")
        return self._one_hot(self._argmax(relaxed)) + (relaxed - tf.stop_gradient(relaxed))

    def _argmax(self, vector: tf.Tensor) -> tf.Tensor:
        """Each branch's argmax, or -1 if the branch has no entry above 0."""
        entries = MultiCategorical(tf.stop_gradient(vector), self.branches, vector > 0)
        return choose(~entries.valid_terms(), -1, entries.deterministic_sample())

    def _one_hot(self, sample: tf.Tensor) -> tf.Tensor:
        return branch_layout(self.branches).one_hot(sample, self.params.dtype)

    def head_outputs(self, draw: Draw) -> dict[str, Any]:
        described = super().head_outputs(draw._replace(raw_sample=draw.sample))
        described["sample_onehot"] += draw.raw_sample - tf.stop_gradient(draw.raw_sample)
        return described

    def estimate_entropy(self, seed: Seed = None) -> tf.Tensor:
        """The exact entropy. An estimate through the relaxed draw would have a biased gradient."""
        return self.entropy()

    def estimate_kl(self, other: Distribution, seed: Seed = None) -> tf.Tensor:
        """The exact KL. An estimate through the relaxed draw would have a biased gradient."""
        return self.kl(other)
