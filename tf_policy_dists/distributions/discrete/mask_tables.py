"""Masks of dependent branches: tables that are indexed by the actions of earlier branches."""

import functools
import math
import numbers
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import TensorLike, leading_shape
from tf_policy_dists.masks.parser import flatten_tables
from tf_policy_dists.masks.tensors import TENSORS
from tf_policy_dists.specs.numbers import python_number

MAX_TABLE_SIZE = 2**24

Parents = tuple[tuple[int, ...], ...]


def table_parents(mask_parents: Any, branches: Sequence[int]) -> Parents:
    """Returns `mask_parents` as tuples, or raises if it doesn't fit `branches`."""
    if mask_parents is None:
        return ((),) * len(branches)
    rule = (
        f"`mask_parents` must hold, for each of the {len(branches)} branches, a list of earlier "
        f"branches in ascending order, such as [[], [0], [0, 1]]. Received: {mask_parents!r}."
    )
    if not isinstance(mask_parents, Sequence) or not all(
        isinstance(entry, Sequence)
        and all(isinstance(python_number(i), numbers.Integral) for i in entry)
        for entry in mask_parents
    ):
        raise TypeError(rule)
    parents = tuple(tuple(map(int, entry)) for entry in mask_parents)
    if len(parents) != len(branches) or any(
        list(entry) != [i for i in range(branch) if i in entry]
        for branch, entry in enumerate(parents)
    ):
        raise ValueError(rule)
    for branch, scope in enumerate(_scopes(parents)):
        size = math.prod(branches[i] for i in (*scope, branch))
        if size > MAX_TABLE_SIZE:
            raise ValueError(
                f"`mask_parents` must keep each table within {MAX_TABLE_SIZE} entries, but finding "
                f"the dead ends of branch {branch} takes {size}. Received: {mask_parents!r}. "
                "Give the branches fewer parents."
            )
    return parents


def table_shapes(branches: Sequence[int], parents: Parents) -> list[list[int]]:
    """The shape of each branch's table: the sizes of its parents, then of the branch itself."""
    return [[branches[i] for i in (*entry, branch)] for branch, entry in enumerate(parents)]


@functools.lru_cache(maxsize=256)
def _scopes(parents: Parents) -> Parents:
    """Each branch's scope: the earlier branches that index its table or a later branch's."""
    return tuple(
        tuple(i for i in range(branch) if any(i in entry for entry in parents[branch:]))
        for branch in range(len(parents))
    )


class MaskTables:
    """The actions that each branch allows, given the actions of the earlier branches.

    Dead ends are masked too: an action is forbidden if it leaves a later branch nothing legal.

    Args:
        action_mask: Flat, a list with one table or None per branch, or None.
        branches: The branch sizes.
        parents: For each branch, the earlier branches that index its table.
        logits: One tensor [..., size] per branch, in which -inf acts as a mask.
        optional: The branches for which a row that allows nothing is no dead end, but action 0.

    Attributes:
        ever_allowed: For each branch, bool [..., size]: what at least one row of its table allows.
        blocked: Bool [..., K], true at the last branch from which no legal action can be
            completed. All false for a row that has a legal action.
    """

    def __init__(
        self,
        action_mask: TensorLike,
        branches: Sequence[int],
        parents: Parents,
        logits: Sequence[tf.Tensor],
        optional: Sequence[int],
    ) -> None:
        if action_mask is None:
            action_mask, parents = np.ones(sum(branches), bool), ((),) * len(branches)
        self._branches, self._scopes = branches, _scopes(parents)
        tables = _read_tables(action_mask, table_shapes(branches, parents), logits[0])

        # Each table is [..., C, size], for the C combinations of actions in the branch's scope.
        # Going backwards, `is_open` [..., C] marks the combinations that can be completed.
        self._tables: list[tf.Tensor] = []
        blocked: list[tf.Tensor] = []
        later_open = None
        for branch in reversed(range(len(branches))):
            axes = (*self._scopes[branch], branch)
            table = self._broadcast(tables[branch], (*parents[branch], branch), axes)
            table &= tf.not_equal(logits[branch], -math.inf)[..., None, :]
            playable = table
            if branch in optional:
                is_first = np.arange(branches[branch]) == 0
                playable |= ~tf.reduce_any(table, -1, keepdims=True) & is_first
            if later_open is None:
                is_open = tf.reduce_any(playable, -1)
                blocked.append(~tf.reduce_any(is_open, -1))
            else:
                leads_on = self._broadcast(later_open, self._scopes[branch + 1], axes)
                is_open = tf.reduce_any(playable & leads_on, -1)
                blocked.append(~tf.reduce_any(is_open, -1) & tf.reduce_any(later_open, -1))
                # Where nothing leads to a legal action, use the branch's table without pruning.
                table &= leads_on | ~is_open[..., None]
            self._tables.insert(0, table)
            later_open = is_open
        self.blocked = tf.stack(blocked[::-1], -1)
        self.ever_allowed = [tf.reduce_any(table, -2) for table in self._tables]

    def _broadcast(
        self, flat: tf.Tensor, indexed_by: Sequence[int], axes: Sequence[int]
    ) -> tf.Tensor:
        """Broadcasts a flat table from the branches `indexed_by` to `axes`, as [..., C, size]."""
        shape = [self._branches[i] for i in axes]
        if tuple(indexed_by) != tuple(axes):
            # A gather, because LiteRT and ONNX can't broadcast over many axes.
            cells = np.arange(flat.shape[-1], dtype=np.int32)
            cells = cells.reshape([self._branches[i] if i in indexed_by else 1 for i in axes])
            flat = tf.gather(flat, np.broadcast_to(cells, shape).ravel(), axis=flat.shape.rank - 1)
        return tf.reshape(flat, [*leading_shape(flat), math.prod(shape[:-1]), shape[-1]])

    def allowed(self, earlier: tf.Tensor) -> tf.Tensor:
        """The mask [..., size] of branch j, given the in-range int32 actions `earlier` [..., j]."""
        branch = earlier.shape[-1]
        table = self._tables[branch]
        rows = leading_shape(table)[:-1]
        table_row = tf.reshape(tf.range(math.prod(rows)), rows)
        table_row += tf.zeros(leading_shape(earlier), tf.int32)
        for parent in self._scopes[branch]:
            table_row = table_row * self._branches[parent] + earlier[..., parent]
        return tf.gather(tf.reshape(table, [-1, table.shape[-1]]), table_row)


def _read_tables(
    action_mask: TensorLike, shapes: list[list[int]], like: tf.Tensor
) -> list[tf.Tensor]:
    """One flattened bool table per branch, all with the same leading shape."""
    sizes = [math.prod(shape) for shape in shapes]
    mask = flatten_tables(action_mask, shapes, TENSORS.for_rows_of(like))
    # Slices, since LiteRT can't split bools.
    return [mask[..., end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]
