"""A model's input signature: `tf.TensorSpec`s for any batch size, nested like its argument."""

import json
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.layers.space_input import Bounds, bounds_of


class _BoundedSpec(tf.TensorSpec):
    """The spec of a Discrete or MultiDiscrete input. `bounds_of` reads its bounds."""

    space_bounds: Bounds


def checked_signature(input_signature: Any) -> Any:
    """The signature that a user gave as `keras.Input`s or `tf.TensorSpec`s."""
    for leaf in keras.tree.flatten(input_signature):
        if not isinstance(leaf, keras.KerasTensor | tf.TensorSpec) or not len(leaf.shape):
            raise TypeError(
                "`input_signature` must hold keras.Input or tf.TensorSpec values with a batch "
                f"axis, nested like the model's argument. Received: {leaf!r}."
            )
    return keras.tree.map_structure(
        lambda x: _spec(x.shape, x.dtype, x.name, bounds_of(x)), input_signature
    )


def declared_signature(model: keras.Model) -> Any:
    """The signature of a model that starts from `keras.Input`s. None for any other."""
    if isinstance(model, keras.Function):
        return checked_signature(model.input)
    if isinstance(model, keras.Sequential) and hasattr(model, "inputs"):
        return checked_signature(model.inputs[0])
    return None


def signature_like(inputs: Any, model: keras.Model, numpy_float: str) -> Any:
    """The signature of one batch of `inputs`, with `numpy_float` in place of NumPy's float64."""

    def spec(leaf: Any) -> tf.TensorSpec:
        if not (hasattr(leaf, "dtype") and len(leaf.shape)):
            raise TypeError(
                "Each input of a policy must be an array or tensor with a batch axis. "
                f"Received: {leaf!r}. For a single observation, use `act`."
            )
        is_default = isinstance(leaf, np.ndarray) and leaf.dtype == np.float64
        # A float64 model takes float64, even if the first batch that it sees is float32.
        is_widened = model.autocast and numpy_float == "float64" and leaf.dtype == "float32"
        return _spec(leaf.shape, numpy_float if is_default or is_widened else leaf.dtype)

    return keras.tree.map_structure(spec, inputs)


def signature_as_built(model: keras.Model, dtype: str) -> Any:
    """Floats in the shapes that a subclassed model was built for: Keras records no dtypes."""
    shapes = (model.get_build_config() or {}).get("input_shape")
    if shapes is None:
        raise ValueError(
            f"The inputs of {model.name!r} are not known yet. Call the PolicyModel on a batch "
            'first, or give it input_signature=keras.Input((4,), name="observation").'
        )
    return keras.tree.map_shape_structure(lambda x: _spec(x, dtype), shapes)


def encode_signature(signature: Any) -> Any:
    """`signature` with a JSON string for each input, which Keras can store in a config."""
    return keras.tree.map_structure(
        lambda x: json.dumps([x.shape.as_list(), x.dtype.name, x.name, bounds_of(x)]), signature
    )


def decode_signature(encoded: Any) -> Any:
    """The inverse of `encode_signature`."""
    return keras.tree.map_structure(lambda text: _spec(*json.loads(text)), encoded)


def numpy_float_in(model: keras.Model) -> str:
    """The dtype for a float64 array: Keras's default float, unless `model` keeps float64."""
    keeps_float64 = not model.autocast or model.compute_dtype == "float64"
    return "float64" if keeps_float64 else keras.config.floatx()


def _spec(
    shape: Any, dtype: Any, name: str | None = None, bounds: Bounds | None = None
) -> tf.TensorSpec:
    if bounds is None:
        return tf.TensorSpec([None, *shape[1:]], dtype, name)
    spec = _BoundedSpec([None, *shape[1:]], dtype, name)
    spec.space_bounds = bounds
    return spec
