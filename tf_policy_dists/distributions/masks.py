"""Reads an action mask in any of the layouts that users have."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.distributions.arguments import TensorLike, check_rows_broadcast, with_width


def flat_mask(action_mask: TensorLike, sizes: Sequence[int], like: tf.Tensor) -> tf.Tensor:
    """Returns bool [..., N], true where allowed, that broadcasts against the rows of `like`.

    Args:
        action_mask: Bool, integer or float, where above 0 is allowed. Either flat, [..., N], or a
            list with one array [..., size] per branch, in which None allows the whole branch.
        sizes: The branch sizes, which sum to N.
        like: The parameters, [..., X].
    """
    if isinstance(action_mask, Mapping):
        raise TypeError(
            f"`action_mask` must be an array, or a list with one per branch. Received a dict with "
            f"keys {list(action_mask)}, which suits only a composite head."
        )
    if _is_per_branch(action_mask, sizes):
        mask = _joined(action_mask, sizes)
    else:
        layout = f"the sum of the branches {list(sizes)}; or give one array per branch"
        mask = with_width(_allowed(action_mask), sum(sizes), "action_mask", layout)
    check_rows_broadcast(mask, like, "action_mask")
    return mask


def _width(part: Any) -> int | None:
    shape = part.shape if tf.is_tensor(part) else np.shape(part)
    return shape[-1] if len(shape) else 0


def _is_per_branch(action_mask: Any, sizes: Sequence[int]) -> bool:
    if not isinstance(action_mask, list | tuple) or not action_mask:
        return False
    # Nested lists can also spell a flat mask: then they hold numbers, or rows of full width.
    widths = {None if part is None else _width(part) for part in action_mask}
    spells_flat = widths in ({0}, {sum(sizes)})
    return not spells_flat or (len(sizes) == len(action_mask) == 1 and widths != {0})


def _joined(parts: Sequence[Any], sizes: Sequence[int]) -> tf.Tensor:
    if len(parts) != len(sizes):
        raise ValueError(
            f"`action_mask` must have width {sum(sizes)}, or be one array for each of the branches "
            f"{list(sizes)}. Received {len(parts)} arrays."
        )
    masks = [
        tf.ones([size], tf.bool)
        if part is None
        else with_width(
            _allowed(part), size, f"action_mask[{branch}]", f"a flat mask has width {sum(sizes)}"
        )
        for branch, (part, size) in enumerate(zip(parts, sizes, strict=True))
    ]
    by_rows = {tuple(mask.shape[:-1]): mask for mask in masks}
    if len(by_rows) > 1:
        every_row = tf.constant([True])
        for mask in by_rows.values():
            check_rows_broadcast(mask, every_row, "action_mask")
            every_row |= mask[..., :1]
        masks = [mask & every_row for mask in masks]
    return tf.concat(masks, -1)


def _allowed(mask: TensorLike) -> tf.Tensor:
    tensor = tf.convert_to_tensor(mask)
    if tensor.dtype == tf.bool:
        return tensor
    if not (tensor.dtype.is_integer or tensor.dtype.is_floating):
        raise TypeError(
            f"`action_mask` must be bool, integer or float, with 1 for allowed. "
            f"Received dtype {tensor.dtype.name}."
        )
    return tf.cast(tensor, tf.float32) > 0  # LiteRT can't compare every integer type.
