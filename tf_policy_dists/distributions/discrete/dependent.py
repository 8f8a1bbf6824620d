"""Categorical branches that are conditioned on the actions of earlier branches."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import (
    TensorLike,
    float_tensor,
    leading_shape,
    rows_of,
    with_width,
)
from tf_policy_dists.distributions.discrete.branches import (
    OptionalBranches,
    branch_layout,
    branch_sizes,
    optional_indices,
)
from tf_policy_dists.distributions.discrete.categorical import MultiCategorical
from tf_policy_dists.distributions.discrete.chain import Chain
from tf_policy_dists.distributions.discrete.mask_tables import MaskTables, table_parents
from tf_policy_dists.distributions.draw import Draw
from tf_policy_dists.distributions.math.numerics import choose, is_finite
from tf_policy_dists.distributions.random.noise import Noise


class DependentCategorical(Chain):
    """K branches sampled in order, as int64 [..., K], each conditioned on the earlier ones.

    A later branch depends on them through its mask, through an embedding, or both:

    - Branch j's mask is a table that the actions of `mask_parents[j]` index. An action that leaves
      no legal continuation, however many branches later, is itself masked.
    - With embeddings, branch j > 0 adds to its logits its columns of
      relu(context + the sum of the earlier actions' embeddings) @ kernel.

    Log-probs condition on the action that is scored, with one term per branch. The greedy action
    takes each branch's argmax in turn, so it need not be the most likely joint action. In a row
    with no legal action, `valid` is false, each branch keeps to its own table, and one with nothing
    allowed gives its first action and adds 0. Logits of -inf or NaN are as in `MultiCategorical`.

    `entropy`, `kl`, `mean` and `variance` are exact up to 4096 joint actions (the product of the
    branch sizes). Past that, `has_exact_entropy` is false and they raise: use `estimate_entropy`
    and `estimate_kl`.

    Args:
        params: [..., N + H]: the branches' logits side by side, then the context. Without
            embeddings, H is 0.
        branches: The K branch sizes, which sum to N.
        action_mask: 1 or True where allowed. A list with, for each branch, None or a table
            [..., *its parents' sizes, its size]; or flat, the tables flattened and joined.
        mask_parents: For each branch, the earlier ones that index its table, in ascending order,
            such as [[], [0], [0, 1]]. By default none do, and the mask is [..., N].
        embeddings: [..., N - last size, H], a row for each action of every branch but the last.
        kernel: [..., H, N - first size], a column for each action of every branch but the first.
        validate_args: Whether to raise for an invalid row. See `assert_valid`.
        optional_branches: True, or the indices of the branches that may be out of play, as in
            `MultiCategorical`. A row of such a branch's table that allows nothing is no dead end,
            and later branches are conditioned on its action 0.

    Example:
        >>> squares = [[1, 0, 1], [0, 1, 0]]  # For each piece.
        >>> dist = tpd.DependentCategorical(tf.zeros(5), [2, 3], [None, squares], [[], [0]])
        >>> np.exp(dist.log_prob([[0, 0], [0, 1], [1, 1]])).round(2)
        array([0.25, 0.  , 0.5 ], dtype=float32)
    """

    def __init__(
        self,
        params: TensorLike,
        branches: Sequence[int],
        action_mask: TensorLike = None,
        mask_parents: Sequence[Sequence[int]] | None = None,
        embeddings: TensorLike = None,
        kernel: TensorLike = None,
        validate_args: bool = False,
        optional_branches: OptionalBranches = False,
    ) -> None:
        params = float_tensor(params, "params")
        self.branches = branch_sizes(branches)
        self._optional = optional_indices(optional_branches, len(self.branches))
        self._starts = [0, *itertools.accumulate(self.branches)]
        self._weights = _checked_weights(embeddings, kernel, self.branches, params)
        total = sum(self.branches)
        width = total + (self._weights[0].shape[-1] if self._weights else 0)
        meaning = f"the sum of the branches {list(self.branches)}, plus any embedding size"
        self.params = params = with_width(params, width, "params", meaning)

        logits = params[..., :total]
        if self._weights:
            self._context = params[..., total:]
            # The sum is finite only if the context and every weight are.
            checksum = tf.reduce_sum(self._context, -1, keepdims=True)
            for weight in self._weights:
                checksum += tf.reduce_sum(weight, [-2, -1])[..., None]
            is_usable = is_finite(checksum) | tf.equal(logits, -math.inf)
            logits = tf.where(is_usable, logits, tf.constant(math.nan, logits.dtype))
        self._branch_logits = tf.split(logits, self.branches, -1)
        parents = table_parents(mask_parents, self.branches)
        self._tables = MaskTables(
            action_mask, self.branches, parents, self._branch_logits, self._optional
        )
        ever_allowed = tf.concat(self._tables.ever_allowed, -1)
        super().__init__(self.branches, choose(~ever_allowed, -math.inf, logits))
        if validate_args:
            self.assert_valid()

    def _next_logits(self, earlier: tf.Tensor) -> tf.Tensor:
        branch = earlier.shape[-1]
        logits = self._branch_logits[branch]
        if self._weights and branch:
            embeddings, kernel = self._weights
            # Multiply by one-hots, because the gradient of a gather would be sparse.
            chosen = branch_layout(self.branches[:branch]).one_hot(earlier, logits.dtype)
            embedded = _product(chosen, embeddings[..., : chosen.shape[-1], :])
            hidden = tf.nn.relu(self._context + embedded)
            first = self._starts[branch] - self.branches[0]
            logits += _product(hidden, kernel[..., first : first + self.branches[branch]])
        return choose(~self._tables.allowed(earlier), -math.inf, logits)

    def draw_from(self, noise: Noise, pathwise: bool) -> Draw:
        row_noise = _NoiseForRows(noise, self._logits)
        return self._draw_branches(lambda branch: branch.draw(seed=row_noise))

    def deterministic_draw(self) -> Draw:
        return self._draw_branches(MultiCategorical.deterministic_draw)

    def _draw_branches(self, pick: Callable[[MultiCategorical], Draw]) -> Draw:
        draws = [pick(MultiCategorical(self._logits[..., : self.branches[0]]))]
        while len(draws) < len(self.branches):
            earlier = tf.cast(tf.concat([draw.sample for draw in draws], -1), tf.int32)
            draws.append(pick(MultiCategorical(self._next_logits(earlier))))
        sample = tf.concat([draw.sample for draw in draws], -1)
        return Draw(sample, sample, tf.concat([draw.log_prob_terms for draw in draws], -1))

    def conditional(self, action: TensorLike) -> MultiCategorical:
        """Each branch's distribution, given the earlier branches' entries of `action` [..., K]."""
        index = self._as_indices(action, "one index per branch")[1]
        index = tf.clip_by_value(index, 0, np.array(self.branches, np.int32) - 1)
        logits, count = [], len(self.branches)
        for branch in range(count):
            logits.append(self._next_logits(index[..., :branch]))
            if branch in self._optional:
                is_out = tf.reduce_all(tf.equal(logits[-1], -math.inf), -1, keepdims=True)
                index = choose(is_out & (np.arange(count) == branch), 0, index)
        return MultiCategorical(
            tf.concat(logits, -1), self.branches, optional_branches=self._optional
        )

    def score(self, action: TensorLike) -> Draw:
        """Scores indices [..., K]. One that is masked, out of range or fractional is impossible."""
        return self.conditional(action).score(action)

    def head_outputs(self, draw: Draw) -> dict[str, Any]:
        return self.conditional(draw.sample).head_outputs(draw)

    def valid_terms(self) -> tf.Tensor:
        is_nan = tf.cast(tf.not_equal(self._logits, self._logits), self._logits.dtype)
        return ~self._tables.blocked & tf.equal(branch_layout(self.branches).sums(is_nan), 0)

    def enumerate_support(self) -> tf.Tensor:
        """Every joint action, masked ones too, as int64 [M, 1, ..., 1, K]. M is at most 2^20."""
        return MultiCategorical(self._logits, self.branches).enumerate_support()

    def mean(self) -> tf.Tensor:
        """The mean index of each branch, [..., K]."""
        steps = self._steps("mean", "the mean of many samples")
        return tf.stack(self._expect(steps, (step.mean()[..., 0] for step in steps)), -1)

    def variance(self) -> tf.Tensor:
        """The variance of each branch's index, [..., K]."""
        steps = self._steps("variance", "the variance of many samples")
        squares = (
            step.variance()[..., 0] + tf.square(step.mean()[..., 0] - mean)
            for step, mean in zip(steps, tf.unstack(self.mean(), axis=-1), strict=True)
        )
        return tf.stack(self._expect(steps, squares), -1)


class _NoiseForRows(Noise):
    """Draws noise for the rows of `like`, whatever rows are asked for.

    With several draws per row, a later branch's logits already have the axes of those draws, and
    the noise source would add them a second time.
    """

    def __init__(self, source: Noise, like: tf.Tensor) -> None:
        self._source, self._like = source, like

    def uniform(self, like: tf.Tensor, width: int) -> tf.Tensor:
        return self._source.uniform(self._like, width)


def _product(vectors: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    """`vectors` [..., X] times `matrix`, which is [X, Y] or has one for each row, [..., X, Y]."""
    if matrix.shape.rank > 2:
        # Einsum joins the axes that only `vectors` has into one product for each row.
        extra = "abcdefgh"[: max(vectors.shape.rank + 1 - matrix.shape.rank, 0)]
        return tf.einsum(f"{extra}...x,...xy->{extra}...y", vectors, matrix)
    product = tf.matmul(tf.reshape(vectors, [-1, matrix.shape[0]]), matrix)
    return tf.reshape(product, [*leading_shape(vectors), matrix.shape[1]])


def _checked_weights(
    embeddings: TensorLike, kernel: TensorLike, branches: Sequence[int], like: tf.Tensor
) -> tuple[tf.Tensor, ...]:
    if embeddings is None and kernel is None:
        return ()
    rows, columns = sum(branches[:-1]), sum(branches[1:])
    weights = {
        name: None if weight is None else float_tensor(weight, name, like.dtype)
        for name, weight in (("embeddings", embeddings), ("kernel", kernel))
    }
    shapes = [None if each is None else each.shape.as_list()[-2:] for each in weights.values()]
    size = shapes[0] and shapes[0][-1]
    if shapes != [[rows, size], [size, columns]]:
        raise ValueError(
            f"For the branches {list(branches)}, `embeddings` must be [{rows}, H] and `kernel` "
            f"[H, {columns}]. Received shapes {shapes[0]} and {shapes[1]}. Give both or neither."
        )
    return tuple(rows_of(weight, like, name, member_rank=2) for name, weight in weights.items())
