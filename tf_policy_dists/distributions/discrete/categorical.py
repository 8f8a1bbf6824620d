"""Independent masked categorical branches."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import (
    TensorLike,
    check_rows_broadcast,
    float_tensor,
    leading_shape,
    rows_of,
    scalar_like,
    with_width,
)
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.discrete import served
from tf_policy_dists.distributions.discrete.branches import (
    OptionalBranches,
    branch_sizes,
    optional_indices,
    softmax_layout,
)
from tf_policy_dists.distributions.discrete.softmax import BlockSoftmax, search_depth
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.math import large_batches
from tf_policy_dists.distributions.math.numerics import choose, keep_where, unless_nan
from tf_policy_dists.distributions.math.rows import as_index
from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.distributions.random.runtime_noise import StatefulNoise
from tf_policy_dists.masks.tensors import flat_mask
from tf_policy_dists.specs.numbers import IMPOSSIBLE

MAX_SUPPORT = 2**20


def check_temperature(temperature: TensorLike) -> None:
    """Raises unless `temperature` is one positive number. A tensor's value isn't checked."""
    is_tensor = tf.is_tensor(temperature)
    if len(temperature.shape if is_tensor else np.shape(temperature)) or not (
        is_tensor or 0 < temperature < math.inf
    ):
        raise ValueError(
            f"`temperature` must be one number above 0. Received: {temperature}. "
            "For the argmax, ask for the deterministic action."
        )


class MultiCategorical(Distribution):
    """K independent actions, each from softmax(logits / temperature) over its allowed actions.

    An action is int64 [..., K]. A masked action, or one whose logit is -inf, has probability
    exactly 0 and log-prob -1e30, and its logit is ignored. A wholly masked branch gives its first
    action, adds 0 to log-prob, entropy and KL, and makes the row invalid. A NaN logit also makes
    the row invalid: its branch gives an allowed action, with a log-prob of NaN. Greedy ties go to
    the lowest index.

    An optional branch is out of play where it is wholly masked, and the row stays valid. Whatever
    a scored action holds for it, such as -1, is read as 0.

    Args:
        logits: [..., N], the branches' logits side by side.
        branches: The K branch sizes, which sum to N. By default there is one branch.
        action_mask: 1 or True where allowed. Flat, [..., N], or a list with one array per branch.
            Its leading axes broadcast. For logits [B, T, N], a mask per sequence is [B, 1, N].
        temperature: A positive scalar, by default 1. It may be a variable; one that has left this
            range makes every row invalid.
        validate_args: Whether to raise for an invalid row. See `assert_valid`.
        optional_branches: True if every branch is optional, or a list of branch indices.

    Example:
        >>> dist = tpd.MultiCategorical([30.0, 2.0, 0.0], action_mask=[0, 1, 1])
        >>> dist.probs().numpy().round(3)
        array([0.   , 0.881, 0.119], dtype=float32)
    """

    def __init__(
        self,
        logits: TensorLike,
        branches: Sequence[int] | None = None,
        action_mask: TensorLike = None,
        temperature: TensorLike = None,
        validate_args: bool = False,
        optional_branches: OptionalBranches = False,
    ) -> None:
        logits = float_tensor(logits, "logits")
        self.branches = branch_sizes([logits.shape[-1]] if branches is None else branches)
        self._optional = optional_indices(optional_branches, len(self.branches))
        self._layout = softmax_layout(self.branches, logits)
        meaning = f"the sum of the branches {list(self.branches)}"
        self.params = logits = with_width(logits, self._layout.total, "logits", meaning)
        mask = None if action_mask is None else flat_mask(action_mask, self.branches, logits)
        if temperature is not None:
            check_temperature(temperature)
            temperature = scalar_like(temperature, logits)
            is_usable = (temperature > 0) & (temperature < math.inf)
            temperature = keep_where(is_usable, temperature, math.nan)
        self._temperature = temperature
        self._normalize(logits, mask)
        if validate_args:
            self.assert_valid()

    @classmethod
    def from_probs(
        cls,
        probs: TensorLike,
        branches: Sequence[int] | None = None,
        action_mask: TensorLike = None,
        **options: Any,
    ) -> Self:
        """Takes `probs` [..., N], rescaled to sum to 1 over each branch's allowed actions.

        A zero acts as a mask, and a negative entry makes its row invalid.
        """
        probs = float_tensor(probs, "probs")
        is_zero = tf.equal(probs, 0)
        logits = choose(is_zero, -math.inf, tf.math.log(choose(is_zero, 1.0, probs)))
        return cls(logits, branches, action_mask, **options)

    def _normalize(self, logits: tf.Tensor, allowed: tf.Tensor | None) -> None:
        self._logits = logits if allowed is None else keep_where(allowed, logits, -math.inf)
        by_block = self._layout.split_logits(self._logits, logits, allowed)
        parts = zip(self._layout.blocks, by_block, strict=True)
        self._softmaxes = [BlockSoftmax(block, part, self._temperature) for block, part in parts]

    def _with_rows_of(self, tensor: tf.Tensor) -> Self:
        """This distribution, broadcast to any further rows that `tensor` [..., X] has."""
        if not _has_more_rows(tensor, self._logits):
            return self
        wider = copy.copy(self)
        wider._normalize(_broadcast_rows(self._logits, tensor), None)
        return wider

    def _per_branch(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        return self._layout.join_branches(parts, self._logits)

    def _as_draw(self, actions: Sequence[tf.Tensor]) -> Draw:
        """Joins and scores the actions that the blocks drew or picked greedily."""
        pairs = zip(self._softmaxes, actions, strict=True)
        terms = [softmax.log_prob_of_allowed(action) for softmax, action in pairs]
        sample = tf.cast(self._per_branch(actions), tf.int64)
        return Draw(sample, sample, self._per_branch(terms))

    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        is_large = large_batches.expects_many_rows(self._logits)
        if isinstance(noise, StatefulNoise):
            is_grid = is_large and len(self._optional) == len(self.branches)
            draw = served.grid_draw if is_grid else served.branches_draw
            return draw(self._logits, self.branches, self._temperature, noise)
        layout = self._layout
        levels = [
            noise.uniform(self._logits, layout.count)
            for _ in range(search_depth(max(self.branches)))
        ]
        has_sample_axes = levels[0].shape.rank > self._logits.shape.rank
        dist = self._with_rows_of(levels[0]) if has_sample_axes else self
        by_block = zip(*(layout.split_branches(level) for level in levels), strict=True)
        pairs = zip(dist._softmaxes, by_block, strict=True)
        return dist._as_draw([softmax.draw(uniforms, is_large) for softmax, uniforms in pairs])

    def deterministic_draw(self) -> Draw:
        return self._as_draw([softmax.greedy() for softmax in self._softmaxes])

    def score(self, action: TensorLike) -> Draw:
        """Scores indices [..., K]. A masked, out-of-range or fractional index is impossible."""
        action = tf.convert_to_tensor(action)
        meaning = "one index per branch; for a single branch, use action[..., None]"
        if action.shape.as_list() == [None] and self._logits.shape.rank > 1:
            raise ValueError(f"`action` needs a last axis ({meaning}). Received shape (None,).")
        action = with_width(action, len(self.branches), "action", meaning)
        action = rows_of(action, self._logits, "action")
        dist = self._with_rows_of(action)
        sample = tf.cast(_broadcast_rows(action, dist._logits), tf.int64)
        indices = self._layout.split_branches(as_index(sample, action))
        terms = [each.log_prob(i) for each, i in zip(dist._softmaxes, indices, strict=True)]
        if self._optional:
            sample = choose(dist._per_branch(dist._out_of_play()), 0, sample)
        return Draw(sample, sample, dist._per_branch(terms))

    def _out_of_play(self) -> list[tf.Tensor]:
        """For each block, whether each of its branches is optional and allows nothing."""
        return [each.empty & each.block.is_among(self._optional) for each in self._softmaxes]

    def log_probs(self) -> tf.Tensor:
        """The log-prob of every action, [..., N]."""
        return self._layout.join([each.log_probs() for each in self._softmaxes], self._logits)

    def probs(self) -> tf.Tensor:
        """The probability of every action, [..., N]."""
        return tf.exp(self.log_probs())

    def branch_probs(self) -> list[tf.Tensor]:
        """The probabilities as K tensors, [..., branch size]."""
        return tf.split(self.probs(), self.branches, -1)

    def branch_sums(self, values: TensorLike) -> tf.Tensor:
        """Sums `values` [..., N] over each branch, to [..., K]. Use it for exact expectations."""
        values = tf.convert_to_tensor(values)
        return self._layout.sums(with_width(values, self._layout.total, "values", "one per action"))

    def branch_entropies(self) -> tf.Tensor:
        """The entropy of each branch, [..., K]."""
        return self._per_branch([softmax.entropy() for softmax in self._softmaxes])

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self.branch_entropies(), -1)

    def check_comparable(self, other: Self) -> None:
        if self.branches != other.branches:
            raise ValueError(
                f"KL needs the same `branches` in both distributions. "
                f"Received: {list(self.branches)} and {list(other.branches)}."
            )
        check_rows_broadcast(other._logits, self._logits, "other")

    def kl_formula(self, other: Self) -> tf.Tensor:
        p, q = self._with_rows_of(other._logits), other._with_rows_of(self._logits)
        if q._layout is not p._layout:
            q = copy.copy(q)
            q._layout = p._layout
            q._normalize(q._logits, None)
        terms = [a.kl(b) for a, b in zip(p._softmaxes, q._softmaxes, strict=True)]
        return tf.reduce_sum(p._per_branch(terms), -1)

    def valid_terms(self) -> tf.Tensor:
        valid = [softmax.valid for softmax in self._softmaxes]
        if self._optional:
            valid = list(map(tf.logical_or, valid, self._out_of_play()))
        return unless_nan(self._per_branch(valid), self._logits)

    def head_outputs(self, draw: Draw) -> dict[str, Any]:
        return {
            "log_probs": self.log_probs(),
            "sample_onehot": self._layout.one_hot(draw.raw_sample, self._logits.dtype),
            "branch_log_probs": draw.log_prob_terms,
        }

    def enumerate_support(self) -> tf.Tensor:
        """Every joint action, masked ones too, as int64 [M, 1, ..., 1, K] for `log_prob`.

        M is the product of the branch sizes, and may be at most 2^20. Actions that differ only
        in a branch that is out of play all have the log-prob of the one action that they stand for.
        """
        count = math.prod(self.branches)
        if count > MAX_SUPPORT:
            raise ValueError(
                f"Branches {list(self.branches)} have {count} joint actions, and at most "
                f"{MAX_SUPPORT} can be listed. Use `branch_probs`, as the branches are independent."
            )
        actions = np.stack(np.unravel_index(np.arange(count), self.branches), -1)
        ones = [1] * (self._logits.shape.rank - 1)
        return tf.constant(actions.reshape([count, *ones, -1]), tf.int64)

    def _indices(self) -> tf.Tensor:
        return tf.constant(self._layout.index_in_branch, self._logits.dtype)

    def mean(self) -> tf.Tensor:
        """The mean index of each branch, [..., K]."""
        return self.branch_sums(self.probs() * self._indices())

    def variance(self) -> tf.Tensor:
        """The variance of each branch's index, [..., K]."""
        deviations = self._indices() - self._layout.spread(self.mean())
        return self.branch_sums(self.probs() * tf.square(deviations))

    def to_tfp(self) -> Any:
        """An `Independent` categorical over [..., K], padded to the largest branch."""
        import tensorflow_probability as tfp

        log_probs = self.log_probs()
        logits = self._layout.padded(choose(log_probs <= IMPOSSIBLE, -math.inf, log_probs))
        return tfp.distributions.Independent(
            tfp.distributions.Categorical(logits, dtype=tf.int64), 1
        )


def _has_more_rows(tensor: tf.Tensor, than: tf.Tensor) -> bool:
    """Whether broadcasting against the rows of `tensor` may enlarge those of `than`."""
    if tensor.shape.rank > than.shape.rank:
        return True
    # An unknown size of `than` may turn out to be 1, and then need broadcasting. With a single
    # leading axis that can be ignored, because the blocks' own ops broadcast along it.
    stretchable = (1, None) if than.shape.rank > 2 else (1,)
    pairs = zip(reversed(tensor.shape[:-1]), reversed(than.shape[:-1]), strict=False)
    return any(other in stretchable and size != 1 for size, other in pairs)


def _broadcast_rows(tensor: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    if not _has_more_rows(like, tensor):
        return tensor
    return tensor + tf.zeros([*leading_shape(like), 1], tensor.dtype)
