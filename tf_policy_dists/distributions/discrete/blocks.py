"""Rectangular blocks of branches, and moving a tensor's columns into and out of them."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import leading_shape
from tf_policy_dists.distributions.math import export_ops, large_batches
from tf_policy_dists.distributions.math.numerics import choose

# Up to this width, reductions are faster with the rows on the innermost axis.
SHORT_WIDTH = 32


class Block:
    """k branches of similar size, padded to one width w, over R rows.

    A block's tensors are [w, k, R] if it is transposed. If not they are [R, k, w], or [R, w] for
    a single branch. A value per branch keeps the action axis, with size 1.

    Args:
        members, sizes, starts: [k], each branch's index, size and first column.
        transpose: Whether to transpose the block, if it is short enough to gain from that.

    Attributes:
        axis: The axis along which a branch's actions lie.
        actions: The int32 indices 0 to w - 1, along `axis`.
        actions_in_range: The same, but a padding cell has the index of its branch's last action.
    """

    def __init__(
        self, members: np.ndarray, sizes: np.ndarray, starts: np.ndarray, transpose: bool
    ) -> None:
        self.members = members
        self.width = int(sizes.max())
        self.is_transposed = transpose and self.width <= SHORT_WIDTH
        self.axis = 0 if self.is_transposed else -1
        actions = np.arange(self.width, dtype=np.int32)
        self.actions = self._orient(actions[None])
        self.padding = self._orient(actions >= sizes[:, None])
        # A padding cell starts as a copy of its branch's last action.
        in_range = np.minimum(actions, sizes[:, None] - 1).astype(np.int32)
        self.actions_in_range = self._orient(in_range) if self.padding.any() else self.actions
        self.columns = starts[:, None] + in_range

    def _orient(self, per_action: np.ndarray) -> np.ndarray:
        return per_action.T[:, :, None] if self.is_transposed else per_action

    def is_among(self, branches: Sequence[int]) -> np.ndarray:
        """A bool for each of the block's branches: whether its index is one of `branches`."""
        return self._orient(np.isin(self.members, branches)[:, None])

    def cap(self, logits: tf.Tensor) -> tf.Tensor:
        """`logits` with -inf in the padding and the largest float for +inf. NaN stays NaN."""
        return tf.minimum(logits, self.ceiling(logits.dtype))

    def ceiling(self, dtype: tf.DType) -> tf.Tensor:
        """The largest logit of each cell: -inf in the padding, and the largest float elsewhere."""
        largest = np.where(self.padding, -np.inf, dtype.max) if self.padding.any() else dtype.max
        return tf.constant(largest, dtype)

    def sum(self, values: tf.Tensor) -> tf.Tensor:
        """The sum over each branch."""
        return tf.reduce_sum(values, self.axis, keepdims=True)

    def max(self, values: tf.Tensor) -> tf.Tensor:
        """The maximum over each branch."""
        return tf.reduce_max(values, self.axis, keepdims=True)

    def first_except(self, excluded: tf.Tensor) -> tf.Tensor:
        """The index of each branch's first action that isn't `excluded`, or 0 if all are.

        It takes the excluded actions so that callers needn't negate a comparison: graph rewrites
        turn not(a < b) into a >= b, which differs at NaN.
        """
        countdown = self.max(tf.where(excluded, 0, self.width - self.actions))
        return tf.where(countdown > 0, self.width - countdown, 0)

    def pick(self, values: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """Each branch's value at its int32 `action`. Out of range, the result is arbitrary."""
        return large_batches.pick(self._only_at, values, action, self.axis)

    def pick_in_range(self, values: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """`pick`, for an action that is in range and has the rows of `values`."""
        if export_ops.export_target() == "session" and not self.is_transposed:
            return tf.gather(values, action, batch_dims=values.shape.rank - 1)
        return self.pick(values, action)

    def _only_at(self, action: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        return choose(tf.not_equal(action, self.actions), 0.0, values)


class Arrangement:
    """Which column of a tensor [..., X] each cell of some blocks holds.

    Args:
        blocks: The blocks, with the transposed ones last.
        columns: For each block, [k, w] or [k, 1]. Together they cover all X columns.
    """

    def __init__(self, blocks: Sequence[Block], columns: Sequence[np.ndarray]) -> None:
        pairs = list(zip(blocks, columns, strict=True))
        self._plain = [each for block, each in pairs if not block.is_transposed]
        self._transposed = [each.T for block, each in pairs if block.is_transposed]
        # Columns move in groups. The transposed blocks form one group, so that a single transpose
        # serves them all. Every other block is a group by itself.
        groups = [each.ravel() for each in self._plain]
        if self._transposed:
            groups.append(np.concatenate([each.ravel() for each in self._transposed]))
        owner = np.empty(max(group.max() for group in groups) + 1, int)
        self._cell_of_column, self._column_of_cell = [], []
        for index, group in enumerate(groups):
            owner[group] = index
            _, cells, places = np.unique(group, return_index=True, return_inverse=True)
            self._cell_of_column.append(cells)
            self._column_of_cell.append(places)
        # A run is a stretch of neighbouring columns that belong to the same group. Runs are moved
        # by splitting and concatenating, and only the order within a group needs a gather.
        starts = np.flatnonzero(np.diff(owner, prepend=-1))
        self._run_sizes = np.diff(starts, append=len(owner))
        self._runs = [np.flatnonzero(owner[starts] == index) for index in range(len(groups))]

    def cut(self, tensor: tf.Tensor) -> list[tf.Tensor]:
        """`tensor` [..., X] as one tensor per block."""
        runs = _split(reshape_rows(tensor, [tensor.shape[-1]]), self._run_sizes, 1)
        matrices = [tf.concat([runs[run] for run in each], 1) for each in self._runs]
        parts = [
            reshape_rows(_reorder(group, order, 1), _row_shape(columns))
            for columns, group, order in zip(
                self._plain, matrices, self._column_of_cell, strict=False
            )
        ]
        if self._transposed:
            cells = _reorder(export_ops.transpose(matrices[-1]), self._column_of_cell[-1], 0)
            pieces = _split(cells, [columns.size for columns in self._transposed], 0)
            parts += [
                tf.reshape(piece, [*columns.shape, -1])
                for columns, piece in zip(self._transposed, pieces, strict=True)
            ]
        return parts

    def join(self, parts: Sequence[tf.Tensor], like: tf.Tensor) -> tf.Tensor:
        """The inverse of `cut`, with the leading shape of `like`. Padding is dropped."""
        matrices = [
            _reorder(reshape_rows(part, [columns.size]), order, 1)
            for columns, part, order in zip(self._plain, parts, self._cell_of_column, strict=False)
        ]
        if self._transposed:
            pieces = [
                tf.reshape(part, [columns.size, -1])
                for columns, part in zip(self._transposed, parts[len(self._plain) :], strict=True)
            ]
            cells = _reorder(tf.concat(pieces, 0), self._cell_of_column[-1], 0)
            matrices.append(export_ops.transpose(cells))
        runs: dict[int, tf.Tensor] = {}
        for indices, matrix in zip(self._runs, matrices, strict=True):
            runs.update(zip(indices, _split(matrix, self._run_sizes[indices], 1), strict=True))
        matrix = tf.concat([runs[run] for run in sorted(runs)], 1)
        if like.shape.rank == 2:
            return matrix
        return tf.reshape(matrix, [*leading_shape(like), self._run_sizes.sum()])


def reshape_rows(tensor: tf.Tensor, row_shape: Sequence[int]) -> tf.Tensor:
    """`tensor` as [-1, *row_shape], with no op if it has that shape already."""
    if tensor.shape.as_list()[1:] == list(row_shape):
        return tensor
    return tf.reshape(tensor, [-1, *row_shape])


def _row_shape(columns: np.ndarray) -> tuple[int, ...]:
    return columns.shape if len(columns) > 1 else columns.shape[1:]


def _split(tensor: tf.Tensor, sizes: Sequence[int] | np.ndarray, axis: int) -> list[tf.Tensor]:
    # LiteRT can't split by int64 sizes.
    return tf.split(tensor, np.asarray(sizes, np.int32), axis) if len(sizes) > 1 else [tensor]


def _reorder(matrix: tf.Tensor, order: np.ndarray, axis: int) -> tf.Tensor:
    if np.array_equal(order, np.arange(matrix.shape[axis])):
        return matrix
    if axis == 0:  # A gather on axis 0 has a slow, sparse gradient, so put an axis in front.
        return tf.reshape(tf.gather(tf.expand_dims(matrix, 0), order, axis=1), [len(order), -1])
    return tf.gather(matrix, order, axis=axis)
