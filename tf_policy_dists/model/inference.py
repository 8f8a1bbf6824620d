"""Adjusts a model's layers for an export, on a copy: another thread may be using the model."""

import types
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.model.contract import Contract
from tf_policy_dists.model.metrics import is_of_keras
from tf_policy_dists.model.sublayers import layers_within

_DROPOUT_RATES = ("dropout", "recurrent_dropout")


def for_inference(contract: Contract, convertible: bool = False) -> Contract:
    """Returns `contract`, for a model with the same weights that an export can trace.

    Args:
        convertible: Whether it is for LiteRT or ONNX. Recurrent layers are then unrolled, since
            LiteRT converts a loop for one batch size only. Mixed precision becomes float32, since
            these runtimes have few half-precision kernels.
    """
    layers = [contract.model, *layers_within(contract.model, keras.Layer)]
    if not any(
        isinstance(x, keras.layers.RNN)
        or _is_grouped(x)
        or _convolves_channels_first(x)
        or (convertible and _is_mixed(x))
        for x in layers
    ):
        return contract.for_export(contract.model)
    model = _copy_layers(contract.model)
    for layer in (model, *layers_within(model, keras.Layer)):
        if convertible and _is_mixed(layer):
            layer.dtype_policy = "float32"
        if isinstance(layer, keras.layers.RNN):
            _skip_unused_dropout(layer)
            layer.unroll = layer.unroll or convertible
        if isinstance(layer, keras.layers.LSTM | keras.layers.GRU):
            layer.use_cudnn = False  # Where a GPU is visible, Keras picks an op that no CPU runs.
        if _convolves_channels_first(layer):
            _convolve_channels_last(layer)
        elif _is_grouped(layer):
            _convolve_by_group(layer)
    return contract.for_export(model)


def _is_mixed(layer: keras.Layer) -> bool:
    return layer.dtype_policy.name.startswith("mixed_")


def _is_grouped(layer: keras.Layer) -> bool:
    return hasattr(layer, "convolution_op") and getattr(layer, "groups", 1) > 1


def _convolves_channels_first(layer: keras.Layer) -> bool:
    """True for Keras's convolutions of every kind, and for the cell of a ConvLSTM.

    Not for a user's own code, which would read transposed data along the wrong axes.
    """
    methods = (getattr(type(layer), name, keras.Layer.call) for name in ("call", "convolution_op"))
    has_kernel = hasattr(layer, "kernel") or hasattr(layer, "depthwise_kernel")
    is_convolution = has_kernel and hasattr(layer, "kernel_size") and all(map(is_of_keras, methods))
    return is_convolution and getattr(layer, "data_format", None) == "channels_first"


def _convolve_channels_last(layer: Any) -> None:
    """A CPU convolves channels first only with XLA, so transposes around a channels-last twin."""
    twin = _copy_layers(layer)
    twin.data_format = "channels_last"
    if _is_grouped(twin):
        _convolve_by_group(twin)
    for name in ("activation", "recurrent_activation"):
        if activation := getattr(layer, name, None):  # A softmax depends on the order of axes.
            setattr(twin, name, _with_channels_moved(activation, -1, 1))

    def call(*args: Any, **kwargs: Any) -> Any:
        # A cell's dropout rates are changed for each call, by `_skip_unused_dropout`.
        for name in filter(vars(layer).__contains__, _DROPOUT_RATES):
            setattr(twin, name, getattr(layer, name))
        return _with_channels_moved(twin.call, 1, -1)(*args, **kwargs)

    layer.call = call


def _with_channels_moved(function: Callable[..., Any], source: int, target: int) -> Any:
    """Wraps `function`, which takes and gives channels on the axis `target`, for `source`."""

    def moved(tensors: Any, old: int, new: int) -> Any:
        def move(tensor: tf.Tensor) -> tf.Tensor:
            axes = np.arange(tensor.shape.rank)
            return tf.transpose(tensor, np.insert(np.delete(axes, old), axes[new], axes[old]))

        return keras.tree.map_structure(lambda x: move(x) if tf.is_tensor(x) else x, tensors)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = moved((args, kwargs), source, target)
        return moved(function(*args, **kwargs), target, source)

    return wrapper


def _convolve_by_group(layer: Any) -> None:
    """Without XLA, TensorFlow fuses a convolution and its bias into an op that has no groups."""
    axis = -1 if layer.data_format == "channels_last" else 1

    def convolution_op(inputs: Any, kernel: Any) -> Any:
        groups = keras.ops.split(inputs, layer.groups, axis)
        kernels = keras.ops.split(kernel, layer.groups, -1)
        parts = [type(layer).convolution_op(layer, *x) for x in zip(groups, kernels, strict=True)]
        return keras.ops.concatenate(parts, axis)

    layer.convolution_op = convolution_op


def _skip_unused_dropout(layer: keras.layers.RNN) -> None:
    """Keras draws a recurrent layer's dropout masks even in inference, which changes a variable."""
    rates = [
        (cell, name, getattr(cell, name))
        for cell in layers_within(layer, keras.Layer)
        if hasattr(cell, "get_dropout_mask")
        for name in _DROPOUT_RATES
    ]

    def call(*args: Any, **kwargs: Any) -> Any:
        # A model that forces `training=True` keeps its dropout, and the export refuses it.
        for cell, name, rate in rates:
            setattr(cell, name, rate if kwargs.get("training") else 0.0)
        return type(layer).call(layer, *args, **kwargs)

    if any(rate for _, _, rate in rates):
        layer.call = call


def _copy_layers(model: keras.Layer) -> Any:
    """Copies every layer that `model` holds. The copies share all else, such as the variables.

    `clone_model` and `deepcopy` rebuild layers from their configs, which a custom layer may lack.
    """
    copies: dict[int, Any] = {}
    unfilled: list[Any] = []

    def copied(value: Any) -> Any:
        # A functional model reaches its layers through nodes, each of which has an `operation`.
        if isinstance(value, keras.Layer) or _holds_layer(value, "operation"):
            if id(value) not in copies:
                copies[id(value)] = object.__new__(type(value))
                unfilled.append(value)
            return copies[id(value)]
        if isinstance(value, types.MethodType) and _holds_layer(value, "__self__"):
            return types.MethodType(value.__func__, copied(value.__self__))
        if not isinstance(value, dict | list | tuple):
            return value
        items = list(value.values() if isinstance(value, dict) else value)
        new_items = [copied(item) for item in items]
        if all(new is old for new, old in zip(new_items, items, strict=True)):
            return value
        if isinstance(value, dict):
            return dict(zip(value, new_items, strict=True))
        if hasattr(value, "_make"):  # A named tuple.
            return value._make(new_items)
        return new_items if isinstance(value, list) else tuple(new_items)

    result = copied(model)
    while unfilled:
        original = unfilled.pop()
        vars(copies[id(original)]).update(copied(dict(vars(original))))
    return result


def _holds_layer(value: Any, attribute: str) -> bool:
    return isinstance(getattr(value, attribute, None), keras.Layer)
