"""Calls a model while overriding the call arguments of the heads inside it."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_policy_dists.distributions.random.noise import as_noise, unseeded_draws_from
from tf_policy_dists.layers.interception import UNSTEERED_HEAD, HeadCall, intercept_heads
from tf_policy_dists.model import graphs
from tf_policy_dists.model.sublayers import layers_within


class SteeredCall(NamedTuple):
    """What a model returned, and the call and the output of each of its heads, in call order."""

    outputs: Any
    head_calls: list[HeadCall]
    head_outputs: list[Any]


def call_steered(
    model: keras.Model,
    inputs: Any,
    overrides: Mapping[str, Any],
    given_action_for: Callable[[int, HeadCall], Any] | None = None,
    training: bool | None = False,
) -> SteeredCall:
    """Returns `model(inputs)`, with a record of its heads.

    Args:
        overrides: Values for the `seed`, `deterministic` or `given_action` of every head. What is
            left out stays as the model passes it.
        given_action_for: Gives a head's `given_action`, from its index in call order and its call.
    """
    overrides = dict(overrides)
    calls: list[HeadCall] = []

    def steer(call: HeadCall) -> HeadCall:
        if given_action_for is not None:
            overrides["given_action"] = given_action_for(len(calls), call)
        calls.append(call)
        return dataclasses.replace(call, **overrides)

    with contextlib.ExitStack() as stack:
        if overrides.get("seed") is not None:
            # The heads share one source. Given the bare seed, each head would get the same noise.
            overrides["seed"] = as_noise(overrides["seed"])
            stack.enter_context(unseeded_draws_from(overrides["seed"]))
        head_outputs = stack.enter_context(intercept_heads(steer))
        outputs = model(inputs, training=training)
    return SteeredCall(outputs, calls, head_outputs)


def check_steerable(model: keras.Model, steered: SteeredCall) -> None:
    """Raises unless the call that was just traced reached a head, and missed no head or draw."""
    graph = tf.compat.v1.get_default_graph()
    nested = graphs.nodes(graph, nested_only=True)
    for node in nested:
        # The op RngReadAndSkip advances the counter of a draw without a seed.
        if UNSTEERED_HEAD in node.name or node.op == "RngReadAndSkip":
            raise ValueError(
                f"{model.name!r} calls a head, or draws without a seed, inside a `tf.function`, "
                "`tf.cond` or loop of its own. That graph can't take a seed, a given action or "
                "`deterministic` from outside. Remove the `tf.function`, and compile the caller "
                "instead, as in tf.function(policy); call heads outside any `tf.cond` or loop."
            )
    if layer := _layer_with_stale_weights(model, graph.get_operations(), nested):
        raise ValueError(
            f"A `tf.function` in {model.name!r} ignores the weights of {layer.name!r}: Keras "
            "traced it before they existed, so its graph holds their initial values. Build "
            "that layer before its first use. Or remove the `tf.function`, and compile the caller "
            "instead, as in tf.function(policy)."
        )
    if not steered.head_calls:
        raise ValueError(
            "`model` must end in a policy head, such as GaussianHead, but "
            f"{model.name!r} calls none. To export a model without one, use model.export."
        )


def _layer_with_stale_weights(model: keras.Model, ops: list[Any], nested: list[Any]) -> Any:
    """A layer that has weights, and ops among the `nested` nodes, but reads no variable."""
    if not any(op.type.endswith("PartitionedCall") for op in ops):
        return None
    types = [(op.name, op.type) for op in ops] + [(node.name, node.op) for node in nested]
    reads = [name for name, kind in types if kind.startswith(("ReadVariable", "ResourceGather"))]
    for layer in (model, *layers_within(model, keras.Layer)):
        # An op's name holds the names of the layers that made it, each perhaps with a number.
        is_of_layer = re.compile(rf"(^|/){re.escape(layer.name)}(_\d+)?/").search
        is_nested = any(is_of_layer(node.name) for node in nested)
        if layer.weights and is_nested and not any(map(is_of_layer, reads)):
            return layer
    return None
