"""Rebuilds the layers that an export must run differently, and leaves the user's own untouched.

Another thread may be using the model, so no setting of its layers may change, even for a moment.
"""

import collections
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.model import graphs
from tf_policy_dists.model.contract import Contract
from tf_policy_dists.model.sublayers import is_of_keras, layers_within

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
    originals = _with_sublayers(contract.model)
    remedies = [remedy for x in originals for _, remedy in _adjustments(x, convertible)]
    if not remedies:
        return contract
    try:
        copy = _checked_copy(contract, convertible)
    except Exception as error:  # A user's constructor or `get_config` may raise anything.
        raise ValueError(
            f"The export must adjust some layers of {contract.model.name!r}, and does that on a "
            f"copy, but Keras can't rebuild the custom layer or model that holds them: {error}\n"
            "Give that class a `get_config` with all that it depends on, as saving a .keras file "
            f"needs. Or adjust the layers yourself: {'; '.join(remedies[:3])}."
        ) from error
    # Sublayers first, so that a recurrent layer wraps the call of an already adjusted cell.
    for layer in reversed(_with_sublayers(copy.model)):
        if layer not in originals:
            for adjust, _ in list(_adjustments(layer, convertible)):
                adjust(layer)
    return copy


def _adjustments(layer: Any, convertible: bool) -> Iterator[tuple[Adjustment, str]]:
    """What an export must change in `layer`, each with how a user could do without the change."""
    name = repr(layer.name)
    # LiteRT and ONNX have few half-precision kernels.
    is_lookup = hasattr(layer, "get_vocabulary")  # It gives indices, whatever its policy.
    if convertible and layer.dtype_policy.name.startswith("mixed_") and not is_lookup:
        yield _setting("dtype_policy", "float32"), f"build {name} in float32"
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


def _checked_copy(contract: Contract, convertible: bool) -> Contract:
    """`contract` for a copy that computes the same, and shares the layers that need no change."""
    rebuilt: dict[keras.Layer, keras.Layer] = {}

    def copy_of(layer: Any) -> Any:
        layers = _with_sublayers(layer) if isinstance(layer, keras.Layer) else []
        if not any(next(_adjustments(x, convertible), None) for x in layers):
            return layer
        if _is_plain_model(layer):
            return _cloned(layer, copy_of)
        if layer not in rebuilt:
            with keras.saving.custom_object_scope({type(x).__name__: type(x) for x in layers}):
                rebuilt[layer] = _from_config(layer)
        return rebuilt[layer]

    copy = contract.with_model(copy_of(contract.model))
    has_fixed_sizes = all(x.shape[1:].is_fully_defined() for x in contract.input_specs.values())
    copy.build_model(eagerly=has_fixed_sizes and not _is_plain_model(copy.model))
    for layer, new_layer in rebuilt.items():
        _copy_state(layer, new_layer)
    # A layer may depend on more than its config and variables, such as an attribute set later.
    if _summary(copy) != _summary(contract):
        raise ValueError("rebuilt from its config, it computes something else.")
    return copy


def _copy_state(layer: keras.Layer, new_layer: keras.Layer) -> None:
    old_layers, new_layers = _with_sublayers(layer), _with_sublayers(new_layer)
    if not set(old_layers).isdisjoint(new_layers):
        raise ValueError(f"the config of {layer.name!r} holds layers, and not their configs.")
    for old, new in zip(old_layers, new_layers, strict=False):
        if type(old) is type(new):  # The global policy may have changed since `layer` was made.
            new.dtype_policy = old.dtype_policy
    for variable, new_variable in zip(layer.variables, new_layer.variables, strict=True):
        new_variable.assign(variable)
    for new in new_layers:
        if isinstance(new, keras.layers.Normalization):
            new.finalize_state()  # It computes with tensors that it derives from its variables.


def _with_sublayers(layer: keras.Layer) -> list[Any]:
    return [layer, *layers_within(layer, keras.Layer)]


def _is_plain_model(layer: keras.Layer) -> bool:
    """Whether `layer` is a functional or Sequential model, with no `call` of the user's."""
    return isinstance(layer, keras.Function | keras.Sequential) and is_of_keras(type(layer).call)


def _cloned(model: Any, copy_of: Callable[[Any], Any]) -> keras.Model:
    if isinstance(model, keras.Sequential):
        declared = getattr(model, "inputs", ())
        inputs = [keras.Input(batch_shape=x.shape, dtype=x.dtype) for x in declared]
        clone = keras.Sequential([*inputs, *map(copy_of, model.layers)], name=model.name)
    else:
        # `clone_model` would also compile the clone, which fails for an unregistered loss.
        uncompiled = keras.Model(model.input, model.output, name=model.name)
        clone = keras.models.clone_model(uncompiled, model.input, copy_of)
    clone.dtype_policy = model.dtype_policy
    return clone


def _from_config(layer: Any) -> keras.Layer:
    if type(layer) is keras.layers.Lambda:  # Its config would lose the function's globals.
        arguments = layer.function, layer.compute_output_shape, layer.mask, layer.arguments
        return keras.layers.Lambda(*arguments, name=layer.name, dtype=layer.dtype_policy)
    config, parameters = layer.get_config(), inspect.signature(type(layer).__init__).parameters
    if not any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
        # Keras adds these to every config, but many a user's constructor doesn't take them.
        for key in {"name", "trainable", "dtype"} - parameters.keys():
            config.pop(key, None)
    new_layer = type(layer).from_config(config)
    new_layer.name, new_layer.trainable = layer.name, layer.trainable
    return new_layer


def _summary(contract: Contract) -> Any:
    """The ops of the traced model with their attributes, and the values that it reads, unnamed."""
    traced = graphs.trace(lambda inputs: contract.run(inputs, seed=0).named, contract.input_specs)
    function = traced.get_concrete_function()
    ops: collections.Counter[Any] = collections.Counter()
    for node in graphs.nodes(function.graph):
        is_text = "dtype" in node.attr and node.attr["dtype"].type == tf.string.as_datatype_enum
        attributes = (
            (key, value.SerializeToString(deterministic=True))
            for key, value in node.attr.items()
            if not (is_text or key.startswith("_") or value.HasField("func"))
        )
        ops[node.op, frozenset(attributes)] += 1
    handles = {id(variable.handle) for variable in function.variables}
    others = [x for x in function.captured_inputs if id(x) not in handles]
    # A lookup table's contents can't be compared, so it must be the very same table.
    tables = {id(x) for x in others if x.dtype == tf.resource}
    values = (x for x in (*function.variables, *others) if x.dtype != tf.resource)
    return ops, tables, sorted(x.numpy().tobytes() for x in values)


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
