"""Adjusts the layers that an export must run differently, such as by unrolling a recurrent one.

Another thread may be using the model, so the changes are made on a copy.
"""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.model.adapted import has_lost_its_file, warn_of_changed_files
from tf_policy_dists.model.contract import Contract
from tf_policy_dists.model.rebuilding import rebuilt_copy
from tf_policy_dists.model.sublayers import is_of_keras, layers_within, with_sublayers

_DROPOUT_RATES = ("dropout", "recurrent_dropout")

# Changes one layer of a copy in place.
Adjustment = Callable[[Any], None]


def for_export(contract: Contract, convertible: bool = False) -> Contract:
    """Returns `contract`, for a model with the same present weights that any CPU runtime can run.

    Args:
        convertible: Whether the export is for LiteRT or ONNX.

    Raises:
        ValueError: If a layer must be adjusted inside a custom layer that Keras can't rebuild.
    """
    warn_of_changed_files(contract.model)
    originals = with_sublayers(contract.model)
    remedies = [remedy for x in originals for _, remedy in _adjustments(x, convertible)]
    if not remedies:
        return contract
    try:
        copy = rebuilt_copy(contract, lambda layer: any(_adjustments(layer, convertible)))
    except Exception as error:  # A user's constructor or `get_config` may raise anything.
        raise ValueError(
            f"The export must adjust some layers of {contract.model.name!r}, and does that on a "
            f"copy, but can't rebuild them, or a layer that holds them, from a config: {error}\n"
            "If the class is yours, give it a `get_config` with all that it depends on, as saving "
            f"a .keras file needs. Or adjust the layers yourself: {'; '.join(remedies[:3])}."
        ) from error
    # Sublayers first, so that a recurrent layer wraps the call of an already adjusted cell.
    for layer in reversed(with_sublayers(copy.model)):
        if layer not in originals:
            for adjust, _ in list(_adjustments(layer, convertible)):
                adjust(layer)
    return copy


def _adjustments(layer: Any, convertible: bool) -> Iterator[tuple[Adjustment, str]]:
    """What an export must change in `layer`, each with how a user could do without the change."""
    name = repr(layer.name)
    # LiteRT and ONNX have few half-precision kernels.
    is_lookup = hasattr(layer, "get_vocabulary")  # Its integers need no other policy.
    if convertible and layer.dtype_policy.name.startswith("mixed_") and not is_lookup:
        yield _setting("dtype_policy", "float32"), f"build {name} in float32"
    if not convertible and has_lost_its_file(layer):
        # A SavedModel would copy that file. A rebuilt lookup holds the vocabulary itself.
        yield lambda _: None, f"give {name} its vocabulary as a list, since its file has changed"
    if isinstance(layer, keras.layers.RNN):
        # LiteRT converts a loop for one batch size only.
        if convertible and not layer.unroll:
            yield _setting("unroll", True), f"give {name} unroll=True"
        # Where a GPU is visible, Keras picks an op that no CPU runs.
        if getattr(layer, "use_cudnn", False) and tf.config.get_visible_devices("GPU"):
            yield _setting("use_cudnn", False), f"give {name} use_cudnn=False"
        if any(rate for _, _, rate in _dropout_rates(layer)):
            yield _skip_unused_dropout, f"build {name} without dropout"
    if hasattr(layer, "convolution_op") and getattr(layer, "groups", 1) > 1:
        yield _convolve_by_group, f"replace {name} with one convolution for each group"
    if _convolves_channels_first(layer):
        yield _convolve_channels_last, f"make {name} channels-last"


def _setting(name: str, value: Any) -> Adjustment:
    return lambda layer: setattr(layer, name, value)


def _dropout_rates(layer: keras.layers.RNN) -> list[tuple[Any, str, float]]:
    cells = (x for x in layers_within(layer, keras.Layer) if hasattr(x, "get_dropout_mask"))
    return [(cell, name, getattr(cell, name)) for cell in cells for name in _DROPOUT_RATES]


def _skip_unused_dropout(layer: keras.layers.RNN) -> None:
    """Keras draws a recurrent layer's dropout masks even in inference, which changes a variable."""
    rates, run = _dropout_rates(layer), layer.call

    def call(*args: Any, **kwargs: Any) -> Any:
        # A model that forces `training=True` keeps its dropout, and the export refuses it.
        for cell, name, rate in rates:
            setattr(cell, name, rate if kwargs.get("training") else 0.0)
        return run(*args, **kwargs)

    layer.call = call


def _convolve_by_group(layer: Any) -> None:
    """Without XLA, TensorFlow fuses a convolution and its bias into an op that has no groups."""
    convolve = layer.convolution_op

    def convolution_op(inputs: Any, kernel: Any) -> Any:
        axis = -1 if layer.data_format == "channels_last" else 1
        groups = keras.ops.split(inputs, layer.groups, axis)
        kernels = keras.ops.split(kernel, layer.groups, -1)
        return keras.ops.concatenate(list(map(convolve, groups, kernels)), axis)

    layer.convolution_op = convolution_op


def _convolves_channels_first(layer: keras.Layer) -> bool:
    """True for Keras's convolutions of every kind, and for the cell of a ConvLSTM.

    False for a user's own code, which would read transposed data along the wrong axes.
    """
    methods = (getattr(type(layer), name, keras.Layer.call) for name in ("call", "convolution_op"))
    has_kernel = hasattr(layer, "kernel") or hasattr(layer, "depthwise_kernel")
    is_convolution = has_kernel and hasattr(layer, "kernel_size") and all(map(is_of_keras, methods))
    return is_convolution and getattr(layer, "data_format", None) == "channels_first"


def _convolve_channels_last(layer: Any) -> None:
    """A CPU convolves channels first only with XLA, so `layer` transposes around its call."""
    for name in ("activation", "recurrent_activation"):
        if activation := getattr(layer, name, None):  # A softmax depends on the order of axes.
            setattr(layer, name, _with_channels_moved(activation, -1, 1))
    run = _with_channels_moved(layer.call, 1, -1)

    def call(*args: Any, **kwargs: Any) -> Any:
        # Between calls the layer stays channels-first, which decides the shape of its state.
        layer.data_format = "channels_last"
        try:
            return run(*args, **kwargs)
        finally:
            layer.data_format = "channels_first"

    layer.call = call


def _with_channels_moved(function: Callable[..., Any], source: int, target: int) -> Any:
    """Adapts `function`, whose channels are on the axis `target`, to channels on `source`."""

    def moved(tensors: Any, old: int, new: int) -> Any:
        def move(tensor: tf.Tensor) -> tf.Tensor:
            axes = np.arange(tensor.shape.rank)
            return tf.transpose(tensor, np.insert(np.delete(axes, old), axes[new], axes[old]))

        return keras.tree.map_structure(lambda x: move(x) if tf.is_tensor(x) else x, tensors)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = moved((args, kwargs), source, target)
        return moved(function(*args, **kwargs), target, source)

    return wrapper
