"""Inputs that go straight to a pointer, and so may hold anything where a candidate is masked."""

import functools
from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_policy_dists.distributions.discrete.pointer import Pointer
from tf_policy_dists.layers.interception import HeadCall
from tf_policy_dists.model import graphs
from tf_policy_dists.specs.numbers import IMPOSSIBLE


def find_candidate_inputs(
    calls: Sequence[HeadCall], inputs: graphs.Tensors, outputs: graphs.Tensors
) -> dict[str, int]:
    """Maps each input that is only one head's candidates or scores to the index of that head."""
    params = {leaf.params.op for call in calls for leaf in _pointers(call)}
    if not params:
        return {}
    other_uses = [x for x in outputs.values() if params.isdisjoint(graphs.ancestors([x]))]
    found: dict[str, int] = {}
    for index, call in enumerate(calls):
        features = keras.tree.flatten(call.features)
        name = graphs.input_behind(features[-1], inputs)
        # A lone input of a head with several parts holds more than scores.
        is_list = _pointers(call) and (len(features) > 1 or len(call.distribution.leaves()) == 1)
        if is_list and name is not None and name not in found:
            found[name] = index
            features = features[:-1]
        other_uses += filter(tf.is_symbolic_tensor, features)
    shared = graphs.inputs_reached(other_uses, inputs)
    return {name: index for name, index in found.items() if name not in shared}


def where_allowed(flags: tf.Tensor, call: HeadCall) -> tf.Tensor:
    """`flags`, shaped like the candidates or scores of `call`, without those of masked ones."""
    allowed = functools.reduce(tf.logical_or, (x.log_probs() > IMPOSSIBLE for x in _pointers(call)))
    return flags & (allowed[..., None] if flags.shape.rank > allowed.shape.rank else allowed)


def _pointers(call: HeadCall) -> list[Pointer]:
    return [leaf for leaf in call.distribution.leaves() if isinstance(leaf, Pointer)]
