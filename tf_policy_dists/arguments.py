"""Checks and conversions for the arguments that masks, distributions, losses and heads share."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tf_policy_dists.specs.numbers import positive_int, python_number

# A tensor, a variable, a NumPy array, a number or nested lists of numbers.
TensorLike: TypeAlias = Any


def static_sizes(value: Any, name: str) -> list[int]:
    """One size or a list of them as ints. A tensor will do if its value is known while tracing."""

    def known(part: Any) -> Any:
        constant = tf.get_static_value(part) if tf.is_tensor(part) else part
        if constant is None and part is not None:
            raise TypeError(
                f"`{name}` must be known when a function is traced. Received: {part!r}. "
                "Give Python integers, such as 3 or [3, 2]."
            )
        return constant

    sizes = known(value)
    return [positive_int(known(size), name) for size in (sizes if np.iterable(sizes) else [sizes])]


def float_tensor(value: TensorLike, name: str, dtype: tf.DType | None = None) -> tf.Tensor:
    """`value`, with a last axis, as `dtype`. By default float64 stays; all else is float32."""
    tensor = tf.convert_to_tensor(value, dtype_hint=None if tf.is_tensor(value) else dtype)
    if not tensor.shape.rank:
        raise ValueError(
            f"`{name}` must have a known rank and a last axis, as in [batch, size]. "
            f"Received shape {tensor.shape}."
        )
    return tf.cast(tensor, dtype or (tf.float64 if tensor.dtype == tf.float64 else tf.float32))


def uncast_tensor(value: TensorLike, dtype: tf.DType) -> tf.Tensor:
    """`value` as a tensor. An array keeps its dtype, unrounded; Python's numbers get `dtype`."""
    return tf.convert_to_tensor(value, dtype_hint=None if hasattr(value, "dtype") else dtype)


def scalar_like(value: TensorLike, like: tf.Tensor) -> tf.Tensor:
    """A setting, which may be a number or a variable, in the dtype of `like`."""
    return tf.cast(uncast_tensor(python_number(value), like.dtype), like.dtype)


def with_width(tensor: tf.Tensor, width: int, name: str, meaning: str) -> tf.Tensor:
    """Returns `tensor` if its last axis has size `width`; an unknown size is checked when run."""
    if not tensor.shape.rank or tensor.shape[-1] not in (None, width):
        raise ValueError(
            f"`{name}` must have width {width} on its last axis ({meaning}). "
            f"Received shape {tensor.shape}."
        )
    if tensor.shape[-1] is None:
        return tf.ensure_shape(tensor, [*tensor.shape[:-1], width])
    return tensor


def with_width_of(tensor: tf.Tensor, like: tf.Tensor, name: str, meaning: str) -> tf.Tensor:
    """Returns `tensor` if its last axis is as long as that of `like`, which may be unknown."""
    if like.shape[-1] is not None or not tensor.shape.rank:
        return with_width(tensor, like.shape[-1], name, meaning)
    width = last_size(like)
    message = f"`{name}` has the wrong width on its last axis ({meaning})."
    with tf.control_dependencies([tf.debugging.Assert(last_size(tensor) == width, [message])]):
        # XLA, LiteRT and ONNX drop assertions. There, this reshape fails for another width.
        return tf.reshape(tensor, [*leading_shape(tensor), width], name=f"{name}_has_wrong_width")


def check_rows_broadcast(
    tensor: tf.Tensor, like: tf.Tensor, name: str, member_rank: int = 1
) -> None:
    """Raises unless the leading axes of `tensor` and `like` broadcast against each other."""
    try:
        tf.broadcast_static_shape(tensor.shape[: -member_rank or None], like.shape[:-1])
    except ValueError:
        raise ValueError(
            f"The leading axes of `{name}` must broadcast against those of the parameters, "
            f"{like.shape[:-1]}. Received shape {tensor.shape}. Give one per row."
        ) from None


def rows_of(tensor: tf.Tensor, like: tf.Tensor, name: str, member_rank: int = 1) -> tf.Tensor:
    """Returns `tensor` if its rows broadcast against those of `like` [..., X] in only one way.

    Broadcasting matches the last axes. So for rows [B, T] with B = T, it would read one value for
    each sequence, [B], along time. Rows that also match the first axes are therefore refused.

    Args:
        member_rank: How many last axes of `tensor` belong to one row.
    """
    count, rows = tensor.shape.rank - member_rank, like.shape[:-1]
    own = tensor.shape.as_list()[:count]
    # If the batch size is unknown, fixed sizes that match the last axes, such as one row for each
    # agent, can't be meant as the batch axis. They are accepted with no check at run time.
    fits_last_axes = None not in own and own == rows.as_list()[-count:]
    if 0 < count < rows.rank and not (fits_last_axes and rows[0] is None):
        message = (
            f"`{name}` has fewer leading axes than the rows, {rows}, so it isn't clear which axes "
            f"they are. Received shape {tensor.shape}. Give it every leading axis: for rows "
            "[B, T], x[:, None] is one value for each sequence, and x[None] one for each step."
        )
        first = rows.as_list()[:count]
        if None in own + first:
            own, first = tf.shape(tensor)[:count], tf.shape(like)[:count]
            is_one = tf.equal(own, 1)
            is_clear = tf.reduce_all(is_one) | tf.reduce_any(~is_one & tf.not_equal(own, first))
            tensor = checked_when_run(tensor, is_clear, message, "give_it_every_leading_axis")
        elif set(own) != {1} and all(a in (1, b) for a, b in zip(own, first, strict=True)):
            raise ValueError(message)
    check_rows_broadcast(tensor, like, name, member_rank)
    return tensor


def checked_when_run(tensor: tf.Tensor, is_right: tf.Tensor, message: str, name: str) -> tf.Tensor:
    """Returns `tensor`, which raises `message` in a graph unless the scalar `is_right` holds.

    XLA, LiteRT and ONNX drop assertions. To fail there too, an op called `name` asks for an
    impossible shape.
    """
    sizes = all_sizes(tensor)
    axis = next((i for i, size in enumerate(sizes) if not isinstance(size, int)), 0)
    sizes[axis] = tf.where(is_right, sizes[axis], sizes[axis] + 1)
    with tf.control_dependencies([tf.debugging.Assert(is_right, [message])]):
        checked = tf.reshape(tensor, sizes, name=name)
    checked.set_shape(tensor.shape)
    return checked


def check_member_shape(
    value: tf.Tensor, member: tuple[int, ...], params: tf.Tensor, name: str
) -> None:
    """Raises unless `value` holds arrays of the shape `member`, for the rows of `params`."""
    shape, rows = value.shape, params.shape.as_list()[:-1]
    fits = shape.rank is not None and shape.rank >= len(member)
    if not fits or not shape[shape.rank - len(member) :].is_compatible_with(member):
        raise ValueError(
            f"`{name}` must end in the shape of one action, {member}. Received shape {shape}."
        )
    # Scalar actions given as a column, [B, 1], would broadcast against the rows [B] to [B, B].
    if not member and rows[-1:] not in ([], [1]) and shape.as_list() == [*rows, 1]:
        raise ValueError(
            f"`{name}` must hold one scalar for each row, in shape {tuple(rows)}. Received "
            f"shape {shape}. Drop the last axis; or, for a `raw_sample`, use `raw_log_prob`."
        )


def per_row(value: tf.Tensor, like: tf.Tensor, name: str) -> tf.Tensor:
    """Returns `value`, whose shape must start the leading shape of `like` [..., X].

    So for [B, T, X] it may be a scalar, [B] or [B, T]. A column, [B, T, 1], counts as [B, T].
    """
    if value.shape.rank == like.shape.rank and value.shape[-1] == 1:
        value = tf.squeeze(value, -1)
    rows = like.shape[:-1]
    if value.shape.rank is None or not value.shape.is_compatible_with(rows[: value.shape.rank]):
        raise ValueError(
            f"`{name}` must be one value, or one per row of the leading shape {rows}. "
            f"Received shape {value.shape}."
        )
    return value


def leading_shape(like: tf.Tensor) -> list[Any]:
    """The sizes of all axes but the last: ints where known, else scalar tensors."""
    return _sizes(like, like.shape.as_list()[:-1])


def all_sizes(tensor: tf.Tensor) -> list[Any]:
    """Like `leading_shape`, with the last axis."""
    return _sizes(tensor, tensor.shape.as_list())


def _sizes(tensor: tf.Tensor, static: list[Any]) -> list[Any]:
    if None not in static:
        return static
    dynamic = tf.shape(tensor)
    return [dynamic[axis] if size is None else size for axis, size in enumerate(static)]


def merge_last_axes(tensor: tf.Tensor, count: int) -> tf.Tensor:
    """`tensor` with its last `count` axes flattened into one. Their sizes may be unknown, or 0."""
    if count == 1:
        return tensor
    sizes = all_sizes(tensor)
    rank = len(sizes) - count
    return tf.reshape(tensor, [*sizes[:rank], math.prod(sizes[rank:])])


def last_size(like: tf.Tensor) -> Any:
    """The size of the last axis: an int if it is known, else a scalar tensor."""
    return tf.shape(like)[-1] if like.shape[-1] is None else like.shape[-1]


def static_bounds(low: Any, high: Any, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `low` and `high` as float64 [size], or raises if they don't form intervals."""
    if low is None or high is None:
        raise ValueError(
            f"`low` and `high` go together. Received: low={low}, high={high}. "
            "Give both, with an infinity for a side that has no bound."
        )
    try:
        lows, highs = (np.broadcast_to(np.asarray(x, np.float64), [size]) for x in (low, high))
    except (TypeError, ValueError):
        raise ValueError(
            f"`low` and `high` must each be one number, or {size} (one per dimension). "
            f"Received: low={low}, high={high}."
        ) from None
    wrong = ~(lows <= highs) | (lows == np.inf) | (highs == -np.inf)
    if wrong.any():
        where = int(wrong.argmax())
        raise ValueError(
            f"`low` must not be above `high`, and they must enclose a number. Received in "
            f"dimension {where}: low={lows[where]}, high={highs[where]}. Are they swapped?"
        )
    return lows, highs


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
    """The two halves of `params` [..., 2A]. `layout` says what they hold, for the error."""
    params = float_tensor(params, "params")
    if params.shape[-1] is None or params.shape[-1] % 2:
        raise ValueError(
            f"`params` must have a known, even width: {layout}. Received shape {params.shape}."
        )
    first, second = tf.split(params, 2, -1)
    return first, second


def check_same_size(size: int, other: int) -> None:
    """Raises unless the two sides of a KL have the same number of dimensions."""
    if size != other:
        raise ValueError(f"KL needs equal sizes. Received: {size} and {other}.")


def is_input_list(inputs: Any) -> bool:
    """Whether `inputs` is a list of tensors or of shapes, and not one tensor or one shape."""
    return isinstance(inputs, list | tuple) and not any(
        entry is None or isinstance(entry, int | float) for entry in inputs
    )


def shapes_of(inputs: Any) -> Any:
    """The shape of each tensor in `inputs`, for a message. Shapes stay as they are."""
    if is_input_list(inputs):
        return list(map(shapes_of, inputs))
    return tuple(inputs.shape) if hasattr(inputs, "shape") else inputs


def named_inputs(head: Any, inputs: Any, names: Sequence[str], remedy: str = "") -> Sequence[Any]:
    """Returns `inputs`, or raises unless they are a tensor or a shape for each of `names`."""
    if not (is_input_list(inputs) and len(inputs) == len(names)):
        raise ValueError(
            f"{type(head).__name__} takes a list of {len(names)} tensors: call it as "
            f"head([{', '.join(names)}]). Received: {shapes_of(inputs)}.{remedy}"
        )
    return inputs
