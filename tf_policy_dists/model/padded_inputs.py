"""Inputs that go straight to a head, which ignores their masked candidates or absent units.

Such padding may hold NaN. In any other input it may not, since a layer would pass it on.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_policy_dists.distributions.discrete.pointer import Pointer
from tf_policy_dists.distributions.structured.per_unit import PerUnit
from tf_policy_dists.layers.interception import HeadCall
from tf_policy_dists.model import graphs


def find_padded_inputs(
    calls: Sequence[HeadCall],
    head_outputs: Sequence[Mapping[str, Any]],
    inputs: graphs.Tensors,
    outputs: graphs.Tensors,
) -> dict[str, int]:
    """Maps each input that only one head reads, and with padding, to the index of that head."""
    found: dict[str, int] = {}
    other_uses: list[tf.Tensor] = []
    params = set()
    for index, (call, output) in enumerate(zip(calls, head_outputs, strict=True)):
        features = keras.tree.flatten(call.features)
        position = _padded_position(call)
        name = position is not None and graphs.input_behind(features[position], inputs)
        if position is not None and name and name not in found:
            found[name] = index
            del features[position]
            leaves = (getattr(leaf, "inner", leaf) for leaf in call.distribution.leaves())
            params |= {output["params"].op, *(leaf.params.op for leaf in leaves)}
        other_uses += filter(tf.is_symbolic_tensor, features)
    if not found:
        return {}
    computed = filter(tf.is_symbolic_tensor, outputs.values())
    other_uses += [x for x in computed if params.isdisjoint(graphs.ancestors([x]))]
    shared = graphs.inputs_reached(other_uses, inputs)
    return {name: index for name, index in found.items() if name not in shared}


def outside_padding(flags: tf.Tensor, call: HeadCall) -> tf.Tensor:
    """`flags`, shaped like the padded input of `call`, but false in its padding."""
    if isinstance(call.distribution, PerUnit):
        return flags & tf.expand_dims(call.distribution.present, -1)
    pointers = _pointers(call)
    allowed: Any = functools.reduce(tf.logical_or, (pointer.allowed for pointer in pointers))
    if call.head._list_input != "candidates":
        return flags & allowed
    # A candidate that several steps share is padding only if it is masked in them all.
    rank = pointers[0].params.shape.rank
    if shared_axes := list(range(flags.shape.rank - 2, rank - 1)):
        allowed = tf.reduce_any(allowed[(None,) * (rank - allowed.shape.rank)], shared_axes)
    return flags & tf.expand_dims(allowed, -1)


def _padded_position(call: HeadCall) -> int | None:
    """Which of the head's inputs has padding: the units' features, or the candidates."""
    if isinstance(units := call.distribution, PerUnit):
        is_nested = isinstance(units.inner.leaves()[0], PerUnit)
        return None if units.present is None or is_nested else 0
    pointers = _pointers(call)
    return -1 if pointers and all(pointer.allowed is not None for pointer in pointers) else None


def _pointers(call: HeadCall) -> list[Pointer]:
    return [leaf for leaf in call.distribution.leaves() if isinstance(leaf, Pointer)]
