"""Scores one batch of logged actions for `fit`: its loss, its metrics, and the rows that count."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tf_policy_dists.distributions.math.numerics import keep_where
from tf_policy_dists.layers.interception import HeadCall, intercept_heads
from tf_policy_dists.layers.sequence_mask import sequence_mask
from tf_policy_dists.losses import cloning_loss
from tf_policy_dists.model.contract import Contract, ModelRun
from tf_policy_dists.model.fit.batches import (
    logged_actions,
    per_row,
    usable_extras,
    without_bad_numbers,
)
from tf_policy_dists.model.fit.dropped_rows import Cause, RowTally, by_first_cause, can_be_squared
from tf_policy_dists.model.fit.metrics import RunningMeans
from tf_policy_dists.model.fit.own_loss import Loss, takes_distribution
from tf_policy_dists.model.fit.row_weights import ClassWeights, weighted_parts
from tf_policy_dists.model.fit.targets import Targets
from tf_policy_dists.model.padded_inputs import outside_padding
from tf_policy_dists.specs.action_spaces import has_open_sizes
from tf_policy_dists.specs.numbers import IMPOSSIBLE

_BROADCAST_REMEDY = (
    " Don't reduce over rows. Note that [B, 1] times [B] is [B, B]: take `[..., 0]` of "
    "`total_log_probs`, of a Dense(1) and of an extra [B, 1]."
)


def scoring_off_bounds() -> contextlib.AbstractContextManager[Any]:
    """Makes each head move a `given_action` slightly inside any bound that it can't reach."""

    def move(call: HeadCall) -> HeadCall:
        moved = call.distribution.off_bounds(call.given_action)
        return dataclasses.replace(call, given_action=moved)

    return intercept_heads(move)


def total_log_prob(run: ModelRun) -> tf.Tensor:
    """The log-prob of each row's action, over all heads."""
    return _sum_over_heads([output["total_log_probs"][..., 0] for output in run.head_outputs])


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


class ScoredBatch(NamedTuple):
    """One batch, of whose rows only some count.

    Attributes:
        total: The weighted sum of the losses of the rows that count.
        counts: Bool for each row: false if it is padding, or is dropped.
        is_scored: `counts`, less the actions that the policy can't take. Metrics use these rows.
        is_step: Bool for each row: false in the padding that a sequence mask marks.
        has_weight: Bool for each row: false at a weight of 0, with which users also mark padding.
        dropped: Bool for each row, by cause.
        inputs: The inputs, with 0 in place of each bad number.
        actions: The logged actions, shaped like the heads' samples, with 0 in a branch out of play.
        present: For each array of `actions`, which of its units are present, or None for all.
        weights: The rows' weights for each array of `actions`, in the order of `tf.nest.flatten`.
    """

    total: tf.Tensor
    counts: tf.Tensor
    is_scored: tf.Tensor
    is_step: tf.Tensor
    has_weight: tf.Tensor
    dropped: dict[Cause, tf.Tensor]
    inputs: Any
    actions: Any
    present: list[tf.Tensor | None]
    weights: list[tf.Tensor]

    def add_to(self, tally: RowTally, is_lost: Any = False) -> None:
        """Counts the rows. `is_lost` says that the batch's gradient couldn't be used."""
        lost = self.counts & is_lost
        dropped = self.dropped | {Cause.NO_GRADIENT: self.dropped[Cause.NO_GRADIENT] | lost}
        dropped = {cause: rows & self.has_weight for cause, rows in dropped.items()}
        is_kept = self.counts & ~lost & self.has_weight
        tally.update_state(self.is_step, is_kept, self.is_scored, dropped)

    def for_metrics(self, greedy: Any) -> tuple[Any, Any, list[tf.Tensor]]:
        """The logged actions, the `greedy` ones and the weights, of the scored rows alone."""

        def counted(logged: Any, greedy: Any, weights: Any, present: Any) -> list[tf.Tensor]:
            counts = self.is_scored
            if present is not None:  # Each unit that is present counts as a row.
                units = tf.ones(tf.shape(greedy)[: present.shape.rank], tf.bool) & present
                counts = units & counts[(..., *[None] * (units.shape.rank - counts.shape.rank))]
            rows = tf.where(counts)
            pair = [tf.gather_nd(x, rows) for x in (logged, greedy)]
            # A metric averages over the last axis, which for scalar actions would be the rows.
            pair = [x[:, None] if x.shape.rank == 1 else x for x in pair]
            return [*pair, tf.gather_nd(weights, rows[:, : weights.shape.rank])]

        flat = map(tf.nest.flatten, (self.actions, greedy))
        logged, chosen, weights = zip(*map(counted, *flat, self.weights, self.present), strict=True)
        logged, chosen = (tf.nest.pack_sequence_as(self.actions, x) for x in (logged, chosen))
        return logged, chosen, list(weights)


class Cloning:
    """Scores batches of logged actions, and keeps running means over an epoch.

    Args:
        entropy_bonus: The weight of the entropy, which is subtracted from each row's loss.
        loss: Gives each row's loss from the targets and the model's outputs. None for the default.
        accuracies: The names under which to report accuracy, and whether each is weighted.
    """

    def __init__(
        self, entropy_bonus: float, loss: Loss | None, accuracies: Mapping[str, bool]
    ) -> None:
        self.entropy_bonus, self.loss = entropy_bonus, loss
        self.means, self.class_weights = RunningMeans(accuracies), ClassWeights()
        self.training_rows, self.test_rows = RowTally("training rows"), RowTally("evaluated rows")

    def score(
        self, contract: Contract, inputs: Any, targets: Any, sample_weight: Any, training: bool
    ) -> ScoredBatch:
        """Runs the model on one batch, updates the means, and returns the loss."""
        has_extras = isinstance(targets, Targets)
        actions = targets.action if has_extras else targets
        _check_trainable(contract, actions)
        inputs, bad_inputs = without_bad_numbers(contract, inputs)
        # Moving an action off a bound would change the ratio to its logged probability.
        with contextlib.nullcontext() if has_extras else scoring_off_bounds():
            run = contract.call(inputs, {"given_action": actions}, training)
        logged = logged_actions(contract, run, actions)
        outputs, log_prob = run.head_outputs, total_log_prob(run)
        entropy = _sum_over_heads([x.get("entropy", x.get("entropy_estimate")) for x in outputs])

        found = unusable_rows(run)
        found[Cause.BAD_OBSERVATION] = _rows_with(bad_inputs, contract, run, log_prob)
        if has_extras:
            extras, found[Cause.BAD_EXTRA] = usable_extras(targets.extras, log_prob)
        shares, weights = weighted_parts(contract, run, sample_weight, log_prob)
        if training and self.class_weights.classes:
            shares, of_classes = self.class_weights.weighted_branches(run, logged, log_prob)
            weights = weights * of_classes
        is_number = can_be_squared(weights)
        found[Cause.BAD_WEIGHT] = ~tf.reduce_all(is_number, -1)
        has_weight = tf.reduce_any(tf.not_equal(weights, 0), -1)
        weights = keep_where(is_number, weights, 0.0)

        losses = self._losses(
            Targets(logged, extras) if has_extras else logged, run, shares, weights
        )
        if self.entropy_bonus:
            # Not weighted: an advantage below 0 must not turn the bonus into a penalty.
            losses -= self.entropy_bonus * entropy
        found[Cause.NO_GRADIENT] |= ~tf.math.is_finite(losses)
        is_possible = ~(found[Cause.MASKED] | found[Cause.OUT_OF_RANGE])
        if has_extras:
            # Another policy's logs may hold actions that this one can't take. Such a row stays,
            # unless its action is no number, or its log-prob of -1e30 swamps the loss.
            is_fault = _has_no_number(logged, log_prob) | ~can_be_squared(
                tf.cast(losses, tf.float32)
            )
            found[Cause.MASKED] &= is_fault
            found[Cause.OUT_OF_RANGE] &= is_fault

        is_step = tf.ones_like(log_prob, tf.bool)
        if (mask := sequence_mask(outputs[0]["valid"], log_prob.shape.rank)) is not None:
            is_step &= mask
        dropped, counts = by_first_cause(found, is_step)
        is_scored, row_weights = counts & is_possible, tf.reduce_mean(weights, -1)
        self.means.update("log_prob", log_prob, is_scored)
        self.means.update("entropy", entropy, is_scored)
        self.means.update("forbidden_share", ~is_scored, is_step)
        greedy = contract.heads.join(x.distribution.deterministic_sample() for x in run.head_calls)
        # Unlike `logged`, the heads' samples agree with `greedy` wherever an entry is ignored.
        scored = contract.heads.join(output["sample"] for output in outputs)
        self.means.update_accuracy(contract.action_space, greedy, scored, is_scored, row_weights)

        total = tf.reduce_sum(keep_where(counts, losses, 0.0))
        parts = len(tf.nest.flatten(logged))
        by_part = (
            tf.unstack(weights, axis=-1) if weights.shape[-1] == parts else [row_weights] * parts
        )
        pairs = zip(tf.nest.flatten(logged), tf.nest.flatten(scored), strict=True)
        read = [x if y.dtype.is_floating else tf.cast(y, x.dtype) for x, y in pairs]
        present = [None] * parts
        if has_open_sizes(contract.action_space):
            present = [getattr(leaf, "present", None) for leaf in run.distribution.leaves()]
        actions = tf.nest.pack_sequence_as(logged, read)
        return ScoredBatch(
            total,
            counts,
            is_scored,
            is_step,
            has_weight,
            dropped,
            inputs,
            actions,
            present,
            by_part,
        )

    def _losses(
        self, targets: Any, run: ModelRun, shares: tf.Tensor, weights: tf.Tensor
    ) -> tf.Tensor:
        """Each row's loss, from the `shares` of its log-prob and their `weights`, both [..., P]."""
        if self.loss is None:
            if isinstance(targets, Targets):
                raise ValueError(
                    "Only a `loss` reads the `extras` of Targets, and this policy was compiled "
                    "without one. Call compile(optimizer, loss=lambda targets, outputs: ...), or "
                    "give the actions alone to clone them."
                )
            return tf.reduce_sum(weights * cloning_loss(shares), -1)
        asked = {"distribution": run.distribution} if takes_distribution(self.loss) else {}
        losses = self.loss(targets, run.outputs, **asked)
        losses = per_row(losses, shares[..., 0], "The result of `loss`", _BROADCAST_REMEDY)
        return losses * tf.reduce_mean(weights, -1)


def _rows_with(
    bad_inputs: Mapping[str, tf.Tensor], contract: Contract, run: ModelRun, rows: tf.Tensor
) -> tf.Tensor:
    """Bool like `rows`: whether any input is flagged, outside the padding that a head ignores."""
    found = tf.zeros_like(rows, tf.bool)
    for name, is_bad in bad_inputs.items():
        if name in contract.padded_inputs:
            is_bad = outside_padding(is_bad, run.head_calls[contract.padded_inputs[name]])
        is_bad = tf.reduce_any(is_bad, list(range(1, is_bad.shape.rank)))
        found |= per_row(is_bad, rows, "Each input") > 0
    return found


def _has_no_number(actions: Any, rows: tf.Tensor) -> tf.Tensor:
    """Bool like `rows`: whether an action holds a NaN or an infinity."""
    found = tf.zeros_like(rows, tf.bool)
    for part in tf.nest.flatten(actions):
        is_bad = ~tf.math.is_finite(tf.cast(part, rows.dtype))
        found |= tf.reduce_any(is_bad, list(range(rows.shape.rank, is_bad.shape.rank)))
    return found


def _check_trainable(contract: Contract, actions: Any) -> None:
    if actions is None:
        raise ValueError(
            "A policy learns from logged actions: call fit(inputs, actions), or give a data set of "
            "(inputs, actions) or (inputs, actions, sample_weight)."
        )
    for head in contract.heads:
        if not head.has_density:
            raise ValueError(
                f"`fit` and `evaluate` need log-probs with a gradient, and {head.label} has no "
                "density. Fit a GaussianHead or MultiCategoricalHead, and copy its weights."
            )
        if head.is_action_changed:
            raise ValueError(
                f"The model changes the `sample` of {head.label}, so the head can't score the "
                "logged actions. Give the head bounds, or return the changed action under "
                "another key."
            )


def _sum_over_heads(values: list[tf.Tensor]) -> tf.Tensor:
    if len({value.shape.rank for value in values}) > 1:
        raise ValueError(
            "All heads must act in the same rows, but their leading shapes are "
            f"{[value.shape for value in values]}."
        )
    return sum(tf.cast(value, values[0].dtype) for value in values)
