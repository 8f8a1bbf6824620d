"""Runs the parser on tensors, and checks a mask's rows against those of the parameters."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import (
    TensorLike,
    check_rows_broadcast,
    merge_last_axes,
    rows_of,
    with_width_of,
)
from tf_policy_dists.masks import parser


class _TensorOps(parser.ArrayOps):
    """The parser's array operations on tensors. A mask that has been read is bool."""

    def __init__(self, like: tf.Tensor | None = None) -> None:
        self._like = like

    def for_rows_of(self, like: tf.Tensor) -> "_TensorOps":
        """Operations that also check each array of a mask against the rows of `like` [..., X]."""
        return _TensorOps(like)

    def as_array(self, value: Any) -> tf.Tensor:
        tensor = tf.convert_to_tensor(value)
        if not (tensor.dtype.is_bool or tensor.dtype.is_integer or tensor.dtype.is_floating):
            raise TypeError(
                f"`action_mask` must be bool, integer or float, with 1 for allowed. "
                f"Received dtype {tensor.dtype.name}."
            )
        return tensor

    def as_mask(self, array: tf.Tensor, width: int) -> tf.Tensor:
        mask = self.allowed(array)
        if self._like is not None:
            mask = rows_of(mask, self._like, "action_mask")
        return tf.ensure_shape(mask, [*mask.shape[:-1], width]) if mask.shape[-1] is None else mask

    def allowed(self, array: tf.Tensor) -> tf.Tensor:
        # Compared as float32, because LiteRT can't compare every integer type.
        return array if array.dtype.is_bool else tf.cast(array, tf.float32) > 0

    def values(self, array: tf.Tensor) -> np.ndarray | None:
        return tf.get_static_value(array)

    def equal(self, array: tf.Tensor, value: int) -> tf.Tensor:
        return tf.equal(tf.cast(array, tf.int32), value)

    def any_in_row(self, flags: tf.Tensor) -> tf.Tensor:
        return tf.reduce_any(flags, -1, keepdims=True)

    def merge_last_axes(self, array: tf.Tensor, count: int) -> tf.Tensor:
        return merge_last_axes(array, count)

    def stack(self, arrays: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.stack(arrays, -1)

    def join(self, masks: Sequence[tf.Tensor]) -> tf.Tensor:
        by_rows = {tuple(mask.shape[:-1]): mask for mask in masks}
        if len(by_rows) > 1:
            every_row = tf.constant([True])
            for mask in by_rows.values():
                check_rows_broadcast(mask, every_row, "action_mask")
                every_row |= mask[..., :1]
            masks = [mask & every_row for mask in masks]
        return tf.concat(masks, -1)


TENSORS = _TensorOps()


def flat_mask(action_mask: TensorLike, sizes: Sequence[int], like: tf.Tensor) -> tf.Tensor:
    """Returns bool [..., N], true where allowed, that broadcasts against the rows of `like`.

    Args:
        action_mask: Bool, integer or float, where above 0 is allowed. Either flat, [..., N], or a
            list with one array [..., size] per branch, in which None allows the whole branch.
        sizes: The branch sizes, which sum to N.
        like: The parameters, [..., X].
    """
    return parser.flatten_branches(action_mask, sizes, TENSORS.for_rows_of(like))


def candidate_mask(action_mask: TensorLike, scores: tf.Tensor) -> tf.Tensor:
    """`flat_mask` for one branch as wide as `scores` [..., N], where N may be unknown."""
    if isinstance(action_mask, Mapping):
        raise TypeError(
            f"`action_mask` must be an array with one entry per candidate. Received a dict with "
            f"keys {list(action_mask)}, which suits only a composite head."
        )
    if parser.has_parts(action_mask) and len(action_mask) == 1:  # The mask of the one branch.
        return candidate_mask(action_mask[0], scores)
    mask = TENSORS.allowed(TENSORS.as_array(action_mask))
    mask = with_width_of(mask, scores, "action_mask", "one entry per candidate")
    return rows_of(mask, scores, "action_mask")
