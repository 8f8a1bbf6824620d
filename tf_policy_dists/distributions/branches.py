"""Lays ragged branches out as a few rectangular blocks, so that nothing loops over branches."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.distributions.arguments import leading_shape, positive_int
from tf_policy_dists.distributions.numerics import choose

# Up to this width, reductions are faster with the rows on the innermost axis.
SHORT_WIDTH = 32


class Block:
    """k branches of similar size, padded to one width w, over R rows.

    Its tensors are [w, k, R] if the branches are short, else [R, k, w]. A value per branch keeps
    the action axis, with size 1.

    Attributes:
        members: [k], the branches that it holds.
        axis: The axis along which a branch's actions lie.
        actions: The int32 indices 0 to w - 1, along `axis`.
    """

    def __init__(self, members: np.ndarray, sizes: np.ndarray, starts: np.ndarray) -> None:
        self.members = members
        self.width = int(sizes.max())
        self.is_short = self.width <= SHORT_WIDTH
        self.axis = 0 if self.is_short else 2
        actions = np.arange(self.width, dtype=np.int32)
        self.actions = self._orient(actions[None])
        self._padding = self._orient(actions >= sizes[:, None])
        self._columns = starts[:, None] + np.minimum(actions, sizes[:, None] - 1)
        self.real_cells = (actions < sizes[:, None]).ravel()
        self.columns = self._columns.ravel()[self.real_cells]

    def _orient(self, per_action: np.ndarray) -> np.ndarray:
        return per_action.T[:, :, None] if self.is_short else per_action[None]

    def take(self, flat: tf.Tensor, fill: Any) -> tf.Tensor:
        """This block's part of `flat` [R, N], with `fill` as padding."""
        block = self._take_columns(flat, self._columns)
        return choose(self._padding, fill, block) if self._padding.any() else block

    def take_branches(self, per_branch: tf.Tensor) -> tf.Tensor:
        """This block's part of `per_branch` [R, K]."""
        return self._take_columns(per_branch, self.members[:, None])

    def _take_columns(self, matrix: tf.Tensor, columns: np.ndarray) -> tf.Tensor:
        first, last = int(columns.min()), int(columns.max())
        if last - first + 1 < matrix.shape[1]:
            matrix = matrix[:, first : last + 1]
        columns = columns - first
        if np.array_equal(columns.ravel(), np.arange(columns.size)):
            block = tf.reshape(matrix, [-1, *columns.shape])
            return tf.transpose(block) if self.is_short else block
        if self.is_short:
            # Gathering on axis 0 would make the gradient sparse.
            return tf.gather(tf.transpose(matrix)[None], columns.T, axis=1)[0]
        return tf.gather(matrix, columns, axis=1)

    def sum(self, values: tf.Tensor) -> tf.Tensor:
        """The sum over each branch."""
        return tf.reduce_sum(values, self.axis, keepdims=True)

    def max(self, values: tf.Tensor) -> tf.Tensor:
        """The maximum over each branch."""
        return tf.reduce_max(values, self.axis, keepdims=True)

    def first_except(self, excluded: tf.Tensor) -> tf.Tensor:
        """The index of each branch's first action that isn't `excluded`, or 0 if all are.

        Callers must not negate a comparison instead: graph rewrites turn not(a < b) into a >= b,
        which differs at NaN.
        """
        countdown = self.max(tf.where(excluded, 0, self.width - self.actions))
        return tf.where(countdown > 0, self.width - countdown, 0)

    def to_rows(self, values: tf.Tensor) -> tf.Tensor:
        """Block values as [R, k * w], or values per branch as [R, k]."""
        values = tf.transpose(values) if self.is_short else values
        return tf.reshape(values, [-1, values.shape[1] * values.shape[2]])


class Branches:
    """The layout of K branches whose N actions lie side by side on a last axis.

    A branch joins the block of the next larger size while it fills more than half of it. So
    padding at most doubles the work, and there are at most log2(largest size) + 1 blocks.
    """

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.sizes = sizes
        self.count, self.total = len(sizes), sum(sizes)
        size = np.array(sizes)
        starts = np.cumsum(size) - size
        self.blocks: list[Block] = []
        left = np.ones(self.count, bool)
        while left.any():
            members = np.flatnonzero(left & (2 * size > size[left].max()))
            self.blocks.append(Block(members, size[members], starts[members]))
            left[members] = False

        self._branch_order = np.argsort(np.concatenate([block.members for block in self.blocks]))
        cells = np.flatnonzero(np.concatenate([block.real_cells for block in self.blocks]))
        self._action_order = cells[np.argsort(np.concatenate([b.columns for b in self.blocks]))]
        self._branch_of_action = np.repeat(np.arange(self.count), size)
        self.index_in_branch = np.arange(self.total) - starts[self._branch_of_action]

    def split(self, flat: tf.Tensor, fill: Any) -> list[tf.Tensor]:
        """Cuts `flat` [..., N] into one tensor per block, padded with `fill`."""
        matrix = tf.reshape(flat, [-1, self.total])
        return [block.take(matrix, fill) for block in self.blocks]

    def split_branches(self, per_branch: tf.Tensor) -> list[tf.Tensor]:
        """Cuts `per_branch` [..., K] into one tensor per block."""
        matrix = tf.reshape(per_branch, [-1, self.count])
        return [block.take_branches(matrix) for block in self.blocks]

    def join(self, parts: Sequence[tf.Tensor], like: tf.Tensor) -> tf.Tensor:
        """The inverse of `split`: [..., N], with the leading shape of `like`."""
        return self._join(parts, self._action_order, like)

    def join_branches(self, parts: Sequence[tf.Tensor], like: tf.Tensor) -> tf.Tensor:
        """The inverse of `split_branches`: [..., K], with the leading shape of `like`."""
        return self._join(parts, self._branch_order, like)

    def _join(self, parts: Sequence[tf.Tensor], order: np.ndarray, like: tf.Tensor) -> tf.Tensor:
        rows = [block.to_rows(part) for block, part in zip(self.blocks, parts, strict=True)]
        matrix = tf.concat(rows, 1)
        if not np.array_equal(order, np.arange(matrix.shape[1])):
            matrix = tf.gather(matrix, order, axis=1)
        return tf.reshape(matrix, [*leading_shape(like), len(order)])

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


branch_layout = functools.lru_cache(maxsize=256)(Branches)
