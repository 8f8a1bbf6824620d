"""Copies a model by rebuilding some of its layers from their configs, and proves the copy equal.

A config may leave out what a layer depends on, such as an attribute that was set later. So the
copy's graph is compared with the model's, op by op, with its weights and tables.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras

from tf_policy_dists.layers.head import PolicyHead
from tf_policy_dists.model import graphs
from tf_policy_dists.model.adapted import (
    adapted_state,
    loadable_configs,
    restore_adapted,
)
from tf_policy_dists.model.contract import Contract
from tf_policy_dists.model.sublayers import is_of_keras, with_sublayers

# How the names of the config entries that may hold a plain function end.
_FUNCTION_KEYS = ("activation", "initializer", "regularizer", "constraint")


def rebuilt_copy(contract: Contract, must_be_new: Callable[[keras.Layer], bool]) -> Contract:
    """`contract` for a copy of its model, with new layers wherever `must_be_new` is true.

    A custom layer that holds such a layer is rebuilt whole. The other layers are shared.

    Raises:
        ValueError: If the copy computes something else. A user's constructor may raise anything.
    """
    rebuilt: dict[keras.Layer, keras.Layer] = {}
    unfinished: list[keras.Layer] = []  # Their copies make some sublayers only when called.

    def needs_copy(layer: keras.Layer) -> bool:
        return any(map(must_be_new, with_sublayers(layer)))

    def copy_of(layer: Any) -> Any:
        if not isinstance(layer, keras.Layer):  # An op of `keras.ops`, in a functional model.
            return type(layer).from_config(layer.get_config())
        if not needs_copy(layer):
            return _Shared(layer)
        if _is_plain_model(layer):
            return _cloned(layer, copy_of)
        if type(layer) is keras.layers.TimeDistributed:
            inner = copy_of(layer.layer) if needs_copy(layer.layer) else layer.layer
            return type(layer)(inner, name=layer.name, dtype=layer.dtype_policy)
        if layer not in rebuilt:
            rebuilt[layer] = _from_config(layer)
            if not restore_adapted(rebuilt[layer], adapted_state(layer)):
                unfinished.append(layer)
        return rebuilt[layer]

    copy = contract.with_model(copy_of(contract.model))
    has_fixed_sizes = all(x.shape[1:].is_fully_defined() for x in contract.input_specs.values())
    takes_any_row = has_fixed_sizes and not contract.reads_tables  # A lookup may refuse a key.
    copy.build_model(eagerly=takes_any_row and not _is_plain_model(copy.model))
    for layer in unfinished:
        restore_adapted(rebuilt[layer], adapted_state(layer))
    for layer, new_layer in rebuilt.items():
        _copy_state(layer, new_layer)
    inside = [x for layer in rebuilt for x in with_sublayers(layer)]
    has_users_head = any(isinstance(x, PolicyHead) and not _is_ours(x) for x in inside)
    if _fingerprint(copy, has_users_head) != _fingerprint(contract, has_users_head):
        raise ValueError("rebuilt from its config, it computes something else.")
    return copy


class _Shared(keras.layers.Layer):
    """Calls one of the model's own layers from the copy.

    Put into the copy directly, that layer would link to it, and keep it in memory for good.
    """

    def __init__(self, layer: keras.Layer) -> None:
        super().__init__(name=layer.name, dtype="float32", autocast=False)
        self.layer, self.supports_masking, self.built = layer, True, True

    def call(self, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        # Keras passes on sequence masks only if the first argument has a name.
        return self.layer(**kwargs) if inputs is None else self.layer(inputs, *args, **kwargs)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer.compute_output_spec(*args, **kwargs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        layer = self.layer
        return layer.compute_mask(inputs, previous_mask) if layer.supports_masking else None


def _is_plain_model(layer: keras.Layer) -> bool:
    """Whether `layer` is a functional or Sequential model, with no `call` of the user's."""
    return isinstance(layer, keras.Function | keras.Sequential) and is_of_keras(type(layer).call)


def _is_ours(layer: keras.Layer) -> bool:
    return type(layer).__module__.startswith("tf_policy_dists.")


def _cloned(model: Any, copy_of: Callable[[Any], Any]) -> keras.Model:
    def new_input(x: keras.KerasTensor) -> keras.KerasTensor:
        return keras.Input(batch_shape=x.shape, dtype=x.dtype, sparse=x.sparse)

    if isinstance(model, keras.Sequential):
        inputs = map(new_input, getattr(model, "inputs", ()))
        layers = map(functools.cache(copy_of), model.layers)  # A layer may be listed twice.
        clone = keras.Sequential([*inputs, *layers], name=model.name)
    else:
        # `clone_model` would also compile the clone, which fails for an unregistered loss.
        uncompiled = keras.Model(model.input, model.output, name=model.name)
        inputs = keras.tree.map_structure(new_input, model.input)
        if isinstance(inputs, dict):
            for key in filter(lambda key: isinstance(inputs[key], keras.KerasTensor), inputs):
                inputs[key].name = key  # Keras warns of a name that differs from its key.
        clone = keras.models.clone_model(uncompiled, inputs, copy_of)
    clone.dtype_policy = model.dtype_policy
    return clone


def _from_config(layer: Any) -> keras.Layer:
    if type(layer) is keras.layers.Lambda:  # Its config would lose the function's globals.
        arguments = layer.function, layer.compute_output_shape, layer.mask, layer.arguments
        return keras.layers.Lambda(*arguments, name=layer.name, dtype=layer.dtype_policy)
    with loadable_configs(layer):
        config = layer.get_config()
    parameters = inspect.signature(type(layer).__init__).parameters
    if not any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
        # Keras adds these to every config, but many a user's constructor doesn't take them.
        for key in {"name", "trainable", "dtype"} - parameters.keys():
            config.pop(key, None)
    if is_of_keras(type(layer)) or _is_ours(layer):
        # A config names a function, and Keras can't find one that the user hasn't registered.
        keys = (key for key in config if key.endswith(_FUNCTION_KEYS) and hasattr(layer, key))
        config |= {key: getattr(layer, key) for key in keys}
    classes = {type(x).__name__: type(x) for x in with_sublayers(layer)}
    with keras.saving.custom_object_scope(classes):
        if type(layer) is keras.layers.RNN:  # Its cell may hold such functions too.
            new_layer = keras.layers.RNN(**config | {"cell": _from_config(layer.cell)})
        else:
            new_layer = type(layer).from_config(config)
    new_layer.name, new_layer.trainable = layer.name, layer.trainable
    return new_layer


def _copy_state(layer: keras.Layer, new_layer: keras.Layer) -> None:
    old_layers, new_layers = with_sublayers(layer), with_sublayers(new_layer)
    if not set(old_layers).isdisjoint(new_layers):
        raise ValueError(f"the config of {layer.name!r} holds layers, and not their configs.")
    for old, new in zip(old_layers, new_layers, strict=False):
        if type(old) is type(new):  # The global policy may have changed since `layer` was made.
            new.dtype_policy = old.dtype_policy
    for variable, new_variable in zip(layer.variables, new_layer.variables, strict=True):
        new_variable.assign(variable)
    for new in new_layers:
        if isinstance(new, keras.layers.Normalization) and new.built:
            new.finalize_state()  # It computes with tensors that it derives from its variables.


def _fingerprint(contract: Contract, every_mode: bool) -> list[str]:
    """Of a draw; with `every_mode`, also of the greedy action and of scoring a given one."""

    def outputs(inputs: graphs.Tensors) -> list[graphs.Tensors]:
        runs = [contract.run(inputs, seed=0)]
        if every_mode:
            action = contract.heads.join(output["sample"] for output in runs[0].head_outputs)
            runs += [contract.run(inputs, 0, True), contract.run(inputs, 0, False, action)]
        return [run.named for run in runs]

    return graphs.fingerprint(graphs.trace(outputs, contract.input_specs).get_concrete_function())
