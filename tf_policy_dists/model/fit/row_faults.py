"""Finds the rows of a batch whose action or inputs are at fault, from one run of the model."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_policy_dists.layers.interception import HeadCall, intercept_heads
from tf_policy_dists.model.contract import Contract, ModelRun
from tf_policy_dists.model.fit.batches import per_row
from tf_policy_dists.model.fit.dropped_rows import Cause
from tf_policy_dists.model.padded_inputs import outside_padding
from tf_policy_dists.specs.action_spaces import ArraySpace, Space, subspaces
from tf_policy_dists.specs.numbers import IMPOSSIBLE


def scoring_off_bounds() -> contextlib.AbstractContextManager[Any]:
    """Makes each head move a `given_action` slightly inside any bound that it can't reach."""

    def move(call: HeadCall) -> HeadCall:
        moved = call.distribution.off_bounds(call.given_action)
        return dataclasses.replace(call, given_action=moved)

    return intercept_heads(move)


def total_log_prob(run: ModelRun) -> tf.Tensor:
    """The log-prob of each row's action, over all heads."""
    return sum_over_heads([output["total_log_probs"][..., 0] for output in run.head_outputs])


def unusable_rows(run: ModelRun) -> dict[Cause, tf.Tensor]:
    """For each cause that the heads show, the rows whose given action can't be cloned."""
    log_prob = total_log_prob(run)
    found = dict.fromkeys(Cause, tf.zeros_like(log_prob, tf.bool))
    for call, output in zip(run.head_calls, run.head_outputs, strict=True):
        own = output["total_log_probs"][..., 0]
        found[Cause.OUT_OF_RANGE if call.action_mask is None else Cause.MASKED] |= own <= IMPOSSIBLE
    found[Cause.NO_ACTION] = run.has_no_action
    found[Cause.NO_GRADIENT] = ~tf.math.is_finite(log_prob)
    return found


def sum_over_heads(values: list[tf.Tensor]) -> tf.Tensor:
    if len({value.shape.rank for value in values}) > 1:
        raise ValueError(
            "All heads must act in the same rows, but their leading shapes are "
            f"{[value.shape for value in values]}."
        )
    return sum(tf.cast(value, values[0].dtype) for value in values)


def by_input(
    bad_inputs: Mapping[str, tf.Tensor], contract: Contract, run: ModelRun, rows: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Bool like `rows` for each input: whether it is flagged, outside a head's padding."""
    found = {}
    for name, is_bad in bad_inputs.items():
        if name in contract.padded_inputs:
            is_bad = outside_padding(is_bad, run.head_calls[contract.padded_inputs[name]])
        is_bad = tf.reduce_any(is_bad, list(range(1, is_bad.shape.rank)))
        found[name] = per_row(is_bad, rows, "Each input") > 0
    return found


def has_no_number(actions: Any, rows: tf.Tensor) -> tf.Tensor:
    """Bool like `rows`: whether an action holds a NaN or an infinity."""
    flags = (~tf.math.is_finite(tf.cast(part, rows.dtype)) for part in tf.nest.flatten(actions))
    return functools.reduce(tf.logical_or, (_any_in_row(x, rows) for x in flags))


def outside_space(contract: Contract, run: ModelRun, actions: Any) -> tf.Tensor:
    """Bool for each row: whether a head can't take its action, and no mask is the reason."""
    found = []
    parts = contract.heads.split(actions, "actions")
    for head, action, call, output in zip(
        contract.heads, parts, run.head_calls, run.head_outputs, strict=True
    ):
        is_outside = output["total_log_probs"][..., 0] <= IMPOSSIBLE
        if call.action_mask is not None:
            items = tf.shape(call.distribution.params)[-1]
            is_outside &= _out_of_range(head.action_space, action, items, is_outside)
        found.append(is_outside)
    return functools.reduce(tf.logical_or, found)


def _out_of_range(space: Space, action: Any, items: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Bool like `rows`. A pointer chooses among `items`, or gives -1 where none is left."""
    if space["type"] == "OneOf":  # Only the index: the alternatives not chosen may hold anything.
        space, action = {"type": "Discrete", "n": len(space["spaces"])}, action[0]
    if parts := subspaces(space):
        found = (_out_of_range(part, action[key], items, rows) for key, part in parts.items())
        return functools.reduce(tf.logical_or, found)
    array, action = ArraySpace(space), tf.cast(action, tf.float64)
    low, high = (x.reshape(array.shape).astype(float) for x in (array.low, array.high))
    if array.is_pointer:
        low, high = low - 1, tf.cast(items - 1, tf.float64)
    return _any_in_row((action < low) | (action > high), rows)


def _any_in_row(flags: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return tf.reduce_any(flags, list(range(rows.shape.rank, flags.shape.rank)))
