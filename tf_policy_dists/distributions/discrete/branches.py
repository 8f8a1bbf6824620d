"""Lays ragged branches out as a few rectangular blocks, so that nothing loops over branches."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import leading_shape
from tf_policy_dists.distributions.discrete.blocks import Arrangement, Block
from tf_policy_dists.distributions.math import large_batches
from tf_policy_dists.distributions.math.numerics import choose, keep_where
from tf_policy_dists.specs.numbers import positive_int, python_number

OptionalBranches = bool | Sequence[int]

# Up to this width, padding costs less than a further block does.
_TINY_WIDTH = 8


class Branches:
    """The layout of K branches whose N actions lie side by side on a last axis.

    Each block takes the widest remaining branch, and every other branch over half as wide.
    So time and memory grow with N, and there are at most log2(largest size) + 1 blocks.

    Args:
        sizes: The size of each branch.
        transpose: Whether short blocks put their rows on the last axis. See `Block`.
    """

    def __init__(self, sizes: tuple[int, ...], transpose: bool = True) -> None:
        self.sizes = sizes
        self.count, self.total = len(sizes), sum(sizes)
        size = np.array(sizes)
        starts = np.cumsum(size) - size
        self.blocks: list[Block] = []
        left = np.ones(self.count, bool)
        while left.any():
            width = size[left].max()
            members = np.flatnonzero(left & ((2 * size > width) | (width <= _TINY_WIDTH)))
            self.blocks.append(Block(members, size[members], starts[members], transpose))
            left[members] = False

        self._actions = Arrangement(self.blocks, [block.columns for block in self.blocks])
        self._branches = Arrangement(self.blocks, [block.members[:, None] for block in self.blocks])
        self._branch_of_action = np.repeat(np.arange(self.count), size)
        self.index_in_branch = np.arange(self.total) - starts[self._branch_of_action]

    def cut(self, flat: tf.Tensor) -> list[tf.Tensor]:
        """Cuts `flat` [..., N] into one tensor per block. Padding copies a branch's last entry."""
        return self._actions.cut(flat)

    def split(self, flat: tf.Tensor, fill: Any) -> list[tf.Tensor]:
        """`cut`, with `fill` in the padding."""
        return [
            choose(block.padding, fill, part) if block.padding.any() else part
            for block, part in zip(self.blocks, self.cut(flat), strict=True)
        ]

    def split_logits(
        self, masked_logits: tf.Tensor, logits: tf.Tensor, allowed: tf.Tensor | None
    ) -> list[tf.Tensor]:
        """Like `split`, with -inf as the padding, and +inf replaced by the largest float.

        `masked_logits` is `logits` with -inf where not `allowed`. For a large batch the gradient
        isn't masked here, so the caller's gradient must be 0 wherever a logit is -inf.
        """
        return large_batches.split_logits(
            self._split_logits, self.join, masked_logits, logits, allowed
        )

    def _split_logits(self, logits: tf.Tensor, allowed: tf.Tensor | None) -> list[tf.Tensor]:
        if allowed is None:
            parts = self.cut(logits)
        else:
            pairs = zip(self.cut(logits), self.cut(allowed), strict=True)
            parts = [keep_where(mask, part, -math.inf) for part, mask in pairs]
        return [block.cap(part) for block, part in zip(self.blocks, parts, strict=True)]

    def split_branches(self, per_branch: tf.Tensor) -> list[tf.Tensor]:
        """Cuts `per_branch` [..., K] into one tensor per block."""
        return self._branches.cut(per_branch)

    def join(self, parts: Sequence[tf.Tensor], like: tf.Tensor) -> tf.Tensor:
        """The inverse of `split`: [..., N], with the leading shape of `like`."""
        return self._actions.join(parts, like)

    def join_branches(self, parts: Sequence[tf.Tensor], like: tf.Tensor) -> tf.Tensor:
        """The inverse of `split_branches`: [..., K], with the leading shape of `like`."""
        return self._branches.join(parts, like)

    def sums(self, flat: tf.Tensor) -> tf.Tensor:
        """Sums `flat` [..., N] over each branch, to [..., K]."""
        parts = zip(self.blocks, self.split(flat, 0), strict=True)
        return self.join_branches([block.sum(part) for block, part in parts], flat)

    def spread(self, per_branch: tf.Tensor) -> tf.Tensor:
        """Repeats each entry of `per_branch` [..., K] for its branch's actions, to [..., N]."""
        if self.count == 1:
            return tf.broadcast_to(per_branch, [*leading_shape(per_branch), self.total])
        return tf.gather(per_branch, self._branch_of_action, axis=per_branch.shape.rank - 1)

    def one_hot(self, indices: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        """The one-hots [..., N] of `indices` [..., K]. An index out of range gives zeros."""
        return tf.cast(tf.equal(self.spread(indices), self.index_in_branch), dtype)

    def padded(self, flat: tf.Tensor) -> tf.Tensor:
        """`flat` [..., N] as [..., K, largest size], padded with -inf."""
        index = np.full([self.count, max(self.sizes)], -1)
        index[self._branch_of_action, self.index_in_branch] = np.arange(self.total)
        return choose(index < 0, -math.inf, tf.gather(flat, np.maximum(index, 0), axis=-1))


def branch_sizes(branches: Any) -> tuple[int, ...]:
    """Returns `branches` as a tuple, or raises if it isn't a list of positive integers."""
    if not isinstance(branches, Sequence | np.ndarray) or np.ndim(branches) != 1:
        raise TypeError(
            f"`branches` must be a flat list of branch sizes, such as [3] or [3, 2, 4]. "
            f"Received: {branches!r}."
        )
    if len(branches) == 0:
        raise ValueError("`branches` must hold at least one size, such as [3]. Received: [].")
    return tuple(positive_int(size, f"branches[{i}]") for i, size in enumerate(branches))


def optional_indices(optional_branches: Any, count: int) -> tuple[int, ...]:
    """The indices that `optional_branches` names among `count` branches, in ascending order."""
    value = python_number(optional_branches)
    if isinstance(value, bool):
        return tuple(range(count)) if value else ()
    rule = (
        "`optional_branches` must be True, False or a list of branch indices from 0 to "
        f"{count - 1}, such as [{count - 1}]. Received: {optional_branches!r}."
    )
    if not isinstance(value, Sequence | np.ndarray) or isinstance(value, str):
        raise TypeError(rule)
    indices = list(map(python_number, value))
    if any(isinstance(i, bool) or not isinstance(i, numbers.Integral) for i in indices):
        raise TypeError(rule)
    if not all(0 <= i < count for i in indices):
        raise ValueError(rule)
    return tuple(sorted(set(indices)))


branch_layout = functools.lru_cache(maxsize=256)(Branches)


def softmax_layout(sizes: tuple[int, ...], logits: tf.Tensor) -> Branches:
    """The layout for `logits`: transposed, unless there is one branch and the batch is small."""
    return branch_layout(sizes, len(sizes) > 1 or large_batches.has_many_rows(logits))
