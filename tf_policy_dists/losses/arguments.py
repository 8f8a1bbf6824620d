"""Converts the arguments of a loss to one dtype, and refuses shapes that differ."""

import math

import tensorflow as tf

from tf_policy_dists.arguments import TensorLike, uncast_tensor
from tf_policy_dists.specs.numbers import python_number


def float_dtype(*values: TensorLike) -> tf.DType:
    """float64 if any of `values` is a float64 tensor or array, and otherwise float32."""
    is_double = any(getattr(python_number(value), "dtype", None) == "float64" for value in values)
    return tf.float64 if is_double else tf.float32


def as_float(value: TensorLike, dtype: tf.DType) -> tf.Tensor:
    """`value` as a tensor of `dtype`. Python numbers don't pass through float32 on the way."""
    return tf.cast(uncast_tensor(python_number(value), dtype), dtype)


def as_constant(value: TensorLike, dtype: tf.DType) -> tf.Tensor:
    """`value` as a tensor of `dtype` that passes no gradient back."""
    return tf.stop_gradient(as_float(value, dtype))


def as_scalar(value: TensorLike, name: str, dtype: tf.DType, most: float = math.inf) -> tf.Tensor:
    """A hyperparameter as a constant scalar. Its range is checked if its value is known."""
    tensor = as_constant(value, dtype)
    if not tensor.shape.is_compatible_with([]):
        raise ValueError(f"`{name}` must be one number. Received shape {tensor.shape}.")
    known = tf.get_static_value(value)
    if known is not None and not 0 <= float(known) <= most:
        rule = "at least 0" if most == math.inf else f"from 0 to {most:g}"
        raise ValueError(f"`{name}` must be {rule}. Received: {known}.")
    return tf.ensure_shape(tensor, [])


def same_shape(**tensors: tf.Tensor) -> list[tf.Tensor]:
    """Returns the tensors in order, or raises if their shapes differ."""
    (first_name, first), *others = tensors.items()
    for name, tensor in others:
        if not tensor.shape.is_compatible_with(first.shape):
            raise ValueError(
                f"`{first_name}` and `{name}` must have the same shape. Received {first.shape} "
                f"and {tensor.shape}. Nothing is broadcast: drop a last axis of size 1 with "
                "`x[..., 0]`, or repeat values with `tf.broadcast_to`."
            )
    if all(tensor.shape.is_fully_defined() for tensor in tensors.values()):
        return list(tensors.values())
    # Stacking checks the sizes at run time. An assertion would too, but XLA drops assertions.
    return tf.unstack(tf.stack(list(tensors.values()), name="shapes_must_match"), len(tensors))


def prediction_and_constants(**values: TensorLike) -> list[tf.Tensor]:
    """Tensors of one shape, in the first value's dtype. Only the first keeps its gradient."""
    (name, prediction), *others = values.items()
    dtype = float_dtype(prediction)
    fixed = {key: as_constant(value, dtype) for key, value in others}
    return same_shape(**{name: as_float(prediction, dtype)}, **fixed)


def constants(**values: TensorLike) -> list[tf.Tensor]:
    """Tensors of one shape with no gradient, in float64 if any of the values is."""
    dtype = float_dtype(*values.values())
    return same_shape(**{name: as_constant(value, dtype) for name, value in values.items()})
