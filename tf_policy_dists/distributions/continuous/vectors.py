"""Checks for the parameters and actions of continuous families, which are vectors [..., A]."""

import numpy as np
import tensorflow as tf

from tf_policy_dists.distributions.arguments import (
    TensorLike,
    float_tensor,
    rows_of,
    with_width,
)


def parameter_vector(value: TensorLike, name: str) -> tf.Tensor:
    """`value` as a float tensor [..., A] whose width is known."""
    tensor = float_tensor(value, name)
    if not tensor.shape[-1]:
        raise ValueError(
            f"`{name}` must have a known width of at least 1. Received shape {tensor.shape}."
        )
    return tensor


def parameter_pair(
    first: TensorLike, second: TensorLike, first_name: str, second_name: str
) -> tuple[tf.Tensor, tf.Tensor]:
    """Two parameters broadcast to one shape [..., A], in the dtype of the first."""
    first = parameter_vector(first, first_name)
    second = tf.cast(second if tf.is_tensor(second) else np.asarray(second), first.dtype)
    if second.shape.rank and second.shape[-1] != 1:
        second = with_width(second, first.shape[-1], second_name, f"that of `{first_name}`")
    second = rows_of(second, first, second_name)
    if first.shape == second.shape:
        return first, second
    return first + tf.zeros_like(second), second + tf.zeros_like(first)


def split_params(params: TensorLike, layout: str) -> tuple[tf.Tensor, tf.Tensor]:
    """The halves of `params` [..., 2A], which `layout` names."""
    params = float_tensor(params, "params")
    if params.shape[-1] is None or params.shape[-1] % 2:
        raise ValueError(
            f"`params` must have a known, even width: {layout}. Received shape {params.shape}."
        )
    first, second = tf.split(params, 2, -1)
    return first, second


def action_tensor(value: TensorLike, name: str, like: tf.Tensor) -> tf.Tensor:
    """`value` with the dtype and width of `like` [..., A], against which its rows broadcast."""
    tensor = float_tensor(value, name, like.dtype)
    tensor = with_width(tensor, like.shape[-1], name, "one per dimension")
    return rows_of(tensor, like, name)


def check_same_size(size: int, other: int) -> None:
    """Raises unless the two sides of a KL have the same number of dimensions."""
    if size != other:
        raise ValueError(f"KL needs equal sizes. Received: {size} and {other}.")
