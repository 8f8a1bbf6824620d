"""Calls a model while overriding the call arguments of the heads inside it."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_policy_dists.distributions.random.noise import as_noise, unseeded_draws_from
from tf_policy_dists.layers.head import PolicyHead
from tf_policy_dists.layers.interception import UNSTEERED, HeadCall, intercept_heads
from tf_policy_dists.model import graphs
from tf_policy_dists.model.sublayers import layers_within, with_sublayers

_REMEDY = "remove the `tf.function`, and compile the caller instead, as in tf.function(policy)"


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
    """Raises unless the call that is being traced has reached a head, and missed no head or draw.

    Steering stops at a nested graph, such as a `tf.function`'s. A cached graph runs no Python, so
    only its ops show what it holds.
    """
    nested = graphs.nodes(tf.compat.v1.get_default_graph(), nested_only=True)
    marks = [node for node in nested if UNSTEERED in node.name]
    hides_head = any(_has_op_among(head, marks) for head in layers_within(model, PolicyHead))
    # The op RngReadAndSkip advances the counter of a draw without a seed.
    if hides_head or any(node.op == "RngReadAndSkip" for node in nested):
        raise ValueError(
            f"{model.name!r} calls a head, or draws without a seed, inside a `tf.function`, "
            "`tf.cond` or loop of its own. That graph can't take a seed, a given action or "
            f"`deterministic` from outside. Draw outside any `tf.cond` or loop; {_REMEDY}."
        )
    if not steered.head_calls:
        raise ValueError(
            "`model` must end in a policy head, such as GaussianHead, but "
            f"{model.name!r} calls none. To export a model without one, use model.export."
        )


def check_weights_are_read(model: keras.Model, function: Any) -> None:
    """Raises if a layer runs in a `tf.function` within the concrete `function`, without weights."""
    if not any(op.type.endswith("PartitionedCall") for op in function.graph.get_operations()):
        return
    nested, read = graphs.nodes(function.graph, nested_only=True), set(map(id, function.variables))
    for layer in with_sublayers(model):
        weights = [x.value for x in layer.trainable_weights if isinstance(x.value, tf.Variable)]
        # Under a strategy, a graph may hold a weight's copies and not the weight itself.
        copies = [copy for weight in weights for copy in getattr(weight, "values", ())]
        if weights and read.isdisjoint(map(id, weights + copies)) and _has_op_among(layer, nested):
            raise ValueError(
                f"A `tf.function` in {model.name!r} ignores the weights of {layer.name!r}: Keras "
                "traced it before they existed, so its graph holds their initial values. Build "
                f"that layer before its first use. Or {_REMEDY}."
            )


def _has_op_among(layer: keras.Layer, nodes: list[Any]) -> bool:
    """Keras names an op after the layers that made it, and may add a number to each name."""
    scope = re.compile(rf"(^|/){re.escape(layer.name)}(_\d+)?/")
    return any(scope.search(node.name) for node in nodes)
