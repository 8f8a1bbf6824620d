"""Turns the outputs of an export into what `env.step` takes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tf_policy_dists.acting.runtime import Arrays
from tf_policy_dists.specs.action_spaces import ArraySpace, Space, is_regrouping, unit_axes_of

# Takes the outputs, their leading shape, and the index of the row to decode: () for all rows.
Decoder = Callable[[Arrays, tuple[int, ...], tuple[int, ...]], Any]


def action_decoder(space: Space, names: Any) -> Decoder:
    """Returns the decoder for `space`. `names`, nested like it, says which outputs to read."""
    if space["type"] == "Dict":
        keyed = {key: action_decoder(part, names[key]) for key, part in space["spaces"].items()}
        return lambda *arguments: {key: decode(*arguments) for key, decode in keyed.items()}
    if space["type"] == "Tuple":
        parts = list(map(action_decoder, space["spaces"], names))
        return lambda *arguments: tuple(decode(*arguments) for decode in parts)
    if space["type"] == "OneOf":
        decode = _one_of_decoder(names[0], list(map(action_decoder, space["spaces"], names[1])))
    else:
        decode = _array_decoder(space, names)
    if not (unit_axes := unit_axes_of(space)):
        return decode
    first = output_names(names)[0]
    return lambda outputs, leading, row: decode(
        outputs, leading + outputs[first].shape[len(leading) :][:unit_axes], row
    )


def output_names(names: Any) -> list[str]:
    """Returns the names in nested dicts and lists as one list."""
    if isinstance(names, str):
        return [names]
    children = names.values() if isinstance(names, dict) else names
    return [name for child in children for name in output_names(child)]


def _one_of_decoder(index_name: str, alternatives: list[Decoder]) -> Decoder:
    def decode(outputs: Arrays, leading: tuple[int, ...], row: tuple[int, ...]) -> Any:
        if len(row) < len(leading):  # Gymnasium batches a OneOf as a tuple of its members.
            return tuple(decode(outputs, leading, (*row, i)) for i in range(leading[len(row)]))
        index = np.int64(outputs[index_name].reshape(leading)[row])
        return index, alternatives[index](outputs, leading, row)

    return decode


def _array_decoder(space: Space, name: str) -> Decoder:
    members, is_scalar = ArraySpace(space), space["type"] == "Discrete"
    dtype, shape = members.dtype, members.shape
    is_float64 = dtype == np.float64
    bounds = (members.low.reshape(shape), members.high.reshape(shape)) if is_float64 else None

    def decode(outputs: Arrays, leading: tuple[int, ...], row: tuple[int, ...]) -> Any:
        actions = outputs[name]
        if len(shape) > 1 and not is_regrouping(actions.shape, leading + shape):
            raise ValueError(
                f"The policy's actions have the shape {actions.shape[len(leading) :]}, and the "
                f"action space has {shape}. Give both the same axes, in the same order."
            )
        actions = actions.astype(dtype, copy=False).reshape(leading + shape)
        if bounds:  # A head that computes in float32 can round an action past its bound.
            actions = actions.clip(*bounds)
        # Gymnasium wants a scalar for Discrete, and an array even for a Box of shape ().
        return actions[row] if is_scalar else np.asarray(actions[row])

    return decode
