"""Finds a model's layers at any depth, and tells Keras's own code from a user's."""

import inspect
from typing import Any

import keras


def layers_within(layer: keras.Layer, kind: type) -> list[Any]:
    """Returns the layers of class `kind` that `layer` holds, directly or through other layers.

    `model.layers` won't do, since it stops at a custom layer.
    """
    found, pending = {id(layer): layer}, [layer]
    while pending:
        for attribute in vars(pending.pop()).values():
            for value in attribute if isinstance(attribute, list) else [attribute]:
                if isinstance(value, keras.Layer) and id(value) not in found:
                    found[id(value)] = value
                    pending.append(value)
    return [value for value in found.values() if isinstance(value, kind) and value is not layer]


def with_sublayers(layer: keras.Layer) -> list[Any]:
    """`layer`, and then every layer within it."""
    return [layer, *layers_within(layer, keras.Layer)]


def is_of_keras(value: Any) -> bool:
    """Whether a class, a function or an object's class is defined by Keras itself."""
    return getattr(inspect.getmodule(value), "__name__", "").startswith("keras.")
