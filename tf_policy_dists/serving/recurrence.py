"""What an export needs of a model's recurrent layers."""

import contextlib
from collections.abc import Iterator

import keras


def check_stateless(model: keras.Model) -> None:
    """Refuses a recurrent layer that keeps its own state."""
    for layer in _recurrent_layers(model):
        if layer.stateful:
            raise ValueError(
                f"`model` can't be exported: {layer.name!r} has stateful=True, so all requests "
                "would share its state. Use an input `state` and an output `next_state` instead."
            )


@contextlib.contextmanager
def unrolled(model: keras.Model) -> Iterator[None]:
    """Unrolls the recurrent layers for a while: LiteRT converts a loop for one batch size only."""
    looping = [layer for layer in _recurrent_layers(model) if not layer.unroll]
    for layer in looping:
        layer.unroll = True
    try:
        yield
    finally:
        for layer in looping:
            layer.unroll = False


def _recurrent_layers(model: keras.Model) -> list[keras.layers.RNN]:
    # `model.layers` stops at a custom layer, so this follows attributes and lists of them.
    found, pending = {id(model): model}, [model]
    while pending:
        for attribute in vars(pending.pop()).values():
            for value in attribute if isinstance(attribute, list) else [attribute]:
                if isinstance(value, keras.Layer) and id(value) not in found:
                    found[id(value)] = value
                    pending.append(value)
    return [layer for layer in found.values() if isinstance(layer, keras.layers.RNN)]
