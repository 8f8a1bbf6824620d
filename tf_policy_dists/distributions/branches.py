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
# Up to this width, padding costs less than a further block does.
_TINY_WIDTH = 8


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
        self.padding = self._orient(actions >= sizes[:, None])
        # Padding repeats its branch's last column, until it is filled.
        self.columns = starts[:, None] + np.minimum(actions, sizes[:, None] - 1)
        self.is_real = actions < sizes[:, None]

    def _orient(self, per_action: np.ndarray) -> np.ndarray:
        return per_action.T[:, :, None] if self.is_short else per_action[None]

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

    A block takes the widest branch left, and every other that fills more than half of its width.
    So time and memory grow with N, and there are at most log2(largest size) + 1 blocks.
    """

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.sizes = sizes
        self.count, self.total = len(sizes), sum(sizes)
        size = np.array(sizes)
        starts = np.cumsum(size) - size
        self.blocks: list[Block] = []
        left = np.ones(self.count, bool)
        while left.any():
            width = size[left].max()
            members = np.flatnonzero(left & ((2 * size > width) | (width <= _TINY_WIDTH)))
            self.blocks.append(Block(members, size[members], starts[members]))
            left[members] = False

        self._branch_order = np.argsort(np.concatenate([block.members for block in self.blocks]))
        cells = np.flatnonzero(np.concatenate([block.is_real.ravel() for block in self.blocks]))
        columns = np.concatenate([block.columns.ravel() for block in self.blocks])
        self._action_order = cells[np.argsort(columns[cells])]
        self._branch_of_action = np.repeat(np.arange(self.count), size)
        self.index_in_branch = np.arange(self.total) - starts[self._branch_of_action]

    def split(self, flat: tf.Tensor, fill: Any) -> list[tf.Tensor]:
        """Cuts `flat` [..., N] into one tensor per block, padded with `fill`."""
        parts = self._cut(flat, [block.columns for block in self.blocks])
        return [
            choose(block.padding, fill, part) if block.padding.any() else part
            for block, part in zip(self.blocks, parts, strict=True)
        ]

    def split_branches(self, per_branch: tf.Tensor) -> list[tf.Tensor]:
        """Cuts `per_branch` [..., K] into one tensor per block."""
        return self._cut(per_branch, [block.members[:, None] for block in self.blocks])

    def _cut(self, tensor: tf.Tensor, columns: list[np.ndarray]) -> list[tf.Tensor]:
        """The entries of `tensor` at each block's `columns` [k, w], in that block's layout."""
        wide = [
            each for each, block in zip(columns, self.blocks, strict=True) if not block.is_short
        ]
        short = [each.T for each in columns[len(wide) :]]
        # All short blocks share one transpose.
        groups = wide + ([np.concatenate([each.ravel() for each in short])] if short else [])
        parts: list[tf.Tensor] = []
        for group, matrix in zip(groups, _partition(tensor, groups), strict=True):
            order = np.unique(group, return_inverse=True)[1].ravel()
            if len(parts) < len(wide):
                parts.append(tf.reshape(_reorder(matrix, order), [-1, *group.shape]))
            else:
                cells = _reorder(tf.expand_dims(tf.transpose(matrix), 0), order)
                pieces = tf.split(cells, [each.size for each in short], 1)
                rows = leading_shape(matrix)
                parts += [
                    tf.reshape(piece, [*each.shape, *rows])
                    for each, piece in zip(short, pieces, strict=True)
                ]
        return parts

    def join(self, parts: Sequence[tf.Tensor], like: tf.Tensor) -> tf.Tensor:
        """The inverse of `split`: [..., N], with the leading shape of `like`."""
        return self._join(parts, self._action_order, like)

    def join_branches(self, parts: Sequence[tf.Tensor], like: tf.Tensor) -> tf.Tensor:
        """The inverse of `split_branches`: [..., K], with the leading shape of `like`."""
        return self._join(parts, self._branch_order, like)

    def _join(self, parts: Sequence[tf.Tensor], order: np.ndarray, like: tf.Tensor) -> tf.Tensor:
        rows = [block.to_rows(part) for block, part in zip(self.blocks, parts, strict=True)]
        matrix = _reorder(tf.concat(rows, 1), order)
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


def _partition(tensor: tf.Tensor, groups: list[np.ndarray]) -> list[tf.Tensor]:
    """A matrix with each group's columns of `tensor`, in their own order.

    It splits once rather than slicing, because XLA runs the gradient of slices unvectorised.
    """
    matrix = tf.reshape(tensor, [-1, tensor.shape[-1]])
    if len(groups) == 1:
        return [matrix]
    owner = np.empty(matrix.shape[1], int)
    for index, group in enumerate(groups):
        owner[group] = index
    starts = np.flatnonzero(np.diff(owner, prepend=-1))
    runs = tf.split(matrix, np.diff(starts, append=len(owner)), 1)
    return [
        tf.concat([runs[run] for run in np.flatnonzero(owner[starts] == index)], 1)
        for index in range(len(groups))
    ]


def _reorder(tensor: tf.Tensor, order: np.ndarray) -> tf.Tensor:
    """Gathers on axis 1, where the gradient stays dense; on axis 0 it would be sparse."""
    if np.array_equal(order, np.arange(tensor.shape[1])):
        return tensor
    return tf.gather(tensor, order, axis=1)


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
