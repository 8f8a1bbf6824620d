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
from tf_policy_dists.layers.interception import HeadCall, intercept_heads
from tf_policy_dists.model import graphs
from tf_policy_dists.model.sublayers import layers_within, with_sublayers

_VARIABLE_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd"}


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
    """Raises unless the call that was just traced reached every head, draw and weight in use.

    Steering stops at a nested graph, such as a `tf.function`'s. A cached graph runs no Python, so
    only its ops show what it holds.
    """
    graph = tf.compat.v1.get_default_graph()
    nested = graphs.nodes(graph, nested_only=True)
    remedy = "remove the `tf.function`, and compile the caller instead, as in tf.function(policy)"
    called = {x for call in steered.head_calls for x in with_sublayers(call.head)}
    missed = [head for head in layers_within(model, PolicyHead) if head not in called]
    # The op RngReadAndSkip advances the counter of a draw without a seed.
    if any(_ops_of(head, nested) for head in missed) or "RngReadAndSkip" in {x.op for x in nested}:
        raise ValueError(
            f"{model.name!r} calls a head, or draws without a seed, inside a `tf.function`, "
            "`tf.cond` or loop of its own. That graph can't take a seed, a given action or "
            f"`deterministic` from outside. Draw outside any `tf.cond` or loop; {remedy}."
        )
    if any(op.type.endswith("PartitionedCall") for op in graph.get_operations()):
        everywhere = graphs.nodes(graph)
        for layer in with_sublayers(model):
            is_nested = layer.trainable_weights and _ops_of(layer, nested)
            if is_nested and _VARIABLE_READS.isdisjoint(_ops_of(layer, everywhere)):
                raise ValueError(
                    f"A `tf.function` in {model.name!r} ignores the weights of {layer.name!r}: "
                    "Keras traced it before they existed, so its graph holds their initial values. "
                    f"Build that layer before its first use. Or {remedy}."
                )
    if not steered.head_calls:
        raise ValueError(
            "`model` must end in a policy head, such as GaussianHead, but "
            f"{model.name!r} calls none. To export a model without one, use model.export."
        )


def _ops_of(layer: keras.Layer, nodes: list[Any]) -> set[str]:
    """The types of the ops that `layer` made. Keras names an op after its layers, with a number."""
    scope = re.compile(rf"(^|/){re.escape(layer.name)}(_\d+)?/")
    return {node.op for node in nodes if scope.search(node.name)}
