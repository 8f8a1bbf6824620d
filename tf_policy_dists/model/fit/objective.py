"""Scores one batch of logged actions for `fit`: its loss, its metrics, and the rows that count."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tf_policy_dists.distributions.math.numerics import keep_where
from tf_policy_dists.layers.sequence_mask import sequence_mask
from tf_policy_dists.losses import cloning_loss
from tf_policy_dists.model.contract import Contract, ModelRun
from tf_policy_dists.model.fit import row_faults
from tf_policy_dists.model.fit.batches import logged_actions, usable_extras, without_bad_numbers
from tf_policy_dists.model.fit.dropped_rows import (
    Cause,
    RowFates,
    RowTally,
    by_first_cause,
    can_be_squared,
)
from tf_policy_dists.model.fit.metrics import RunningMeans
from tf_policy_dists.model.fit.own_loss import Loss, row_losses, row_losses_and_swamped
from tf_policy_dists.model.fit.row_weights import ClassWeights, weighted_parts
from tf_policy_dists.model.fit.targets import Targets, check_targets
from tf_policy_dists.specs.action_spaces import has_open_sizes


class ScoredBatch(NamedTuple):
    """One batch, of whose rows only some count.

    Attributes:
        total: The weighted sum of the losses of the rows that count.
        fates: Which rows count, and why the others don't.
        inputs: The inputs, with 0 in place of each bad number.
        run: The model's run on them.
        actions: The logged actions, shaped like the heads' samples.
        weights: [..., P], for each row or for each part of its action.
    """

    total: tf.Tensor
    fates: RowFates
    inputs: Any
    run: ModelRun
    actions: Any
    weights: tf.Tensor

    def for_metrics(self, contract: Contract, greedy: Any) -> tuple[Any, Any, list[tf.Tensor]]:
        """The logged actions, the `greedy` ones and the weights, of the scored rows alone."""

        def counted(logged: Any, sample: Any, greedy: Any, weights: Any, present: Any) -> list[Any]:
            if not sample.dtype.is_floating:  # A sample has 0 in a branch that is out of play.
                logged = tf.cast(sample, logged.dtype)
            counts = self.fates.is_scored
            if present is not None:  # Each unit that is present counts as a row.
                units = tf.ones(tf.shape(greedy)[: present.shape.rank], tf.bool) & present
                counts = units & counts[(..., *[None] * (units.shape.rank - counts.shape.rank))]
            rows = tf.where(counts)
            pair = [tf.gather_nd(x, rows) for x in (logged, greedy)]
            # A metric averages over the last axis, which for scalar actions would be the rows.
            pair = [x[:, None] if x.shape.rank == 1 else x for x in pair]
            return [*pair, tf.gather_nd(weights, rows[:, : weights.shape.rank])]

        flat = [tf.nest.flatten(x) for x in (self.actions, _samples(contract, self.run), greedy)]
        parts = len(flat[0])
        by_part = [tf.reduce_mean(self.weights, -1)] * parts
        if self.weights.shape[-1] == parts:
            by_part = tf.unstack(self.weights, axis=-1)
        present = [None] * parts
        if has_open_sizes(contract.action_space):
            present = [getattr(leaf, "present", None) for leaf in self.run.distribution.leaves()]
        logged, chosen, weights = zip(*map(counted, *flat, by_part, present), strict=True)
        logged, chosen = (tf.nest.pack_sequence_as(self.actions, x) for x in (logged, chosen))
        return logged, chosen, list(weights)


class Objective:
    """What `compile` chose to minimise. Scores batches, and keeps running means over an epoch.

    Args:
        entropy_bonus: The weight of the entropy, which is subtracted from each row's loss.
        loss: Gives each row's loss from the targets and the model's outputs. None to clone.
        accuracies: The names under which to report accuracy, and whether each is weighted.
        id_dtypes: By name, the integer dtype to which the model casts an input.
    """

    def __init__(
        self,
        entropy_bonus: float,
        loss: Loss | None,
        accuracies: Mapping[str, bool],
        id_dtypes: Mapping[str, tf.DType],
    ) -> None:
        self.entropy_bonus, self.loss, self._id_dtypes = entropy_bonus, loss, id_dtypes
        self.means, self.class_weights = RunningMeans(accuracies), ClassWeights()
        self.training_rows = RowTally("training rows", id_dtypes)
        self.test_rows = RowTally("evaluated rows", id_dtypes)

    def score(
        self, contract: Contract, inputs: Any, targets: Any, sample_weight: Any, training: bool
    ) -> ScoredBatch:
        """Runs the model on one batch, updates the means, and returns the loss."""
        _check_trainable(contract, targets, self.loss)
        actions, extras = targets if isinstance(targets, Targets) else (targets, None)
        inputs, bad_inputs = without_bad_numbers(contract, inputs, self._id_dtypes)
        # With extras, moving an action off a bound would change its ratio to a logged probability.
        with row_faults.scoring_off_bounds() if extras is None else contextlib.nullcontext():
            run = contract.call(inputs, {"given_action": actions}, training)
        actions, log_prob = logged_actions(contract, run, actions), row_faults.total_log_prob(run)
        entropy = row_faults.sum_over_heads(
            [x.get("entropy", x.get("entropy_estimate")) for x in run.head_outputs]
        )

        found = row_faults.unusable_rows(run)
        is_possible = ~(found[Cause.MASKED] | found[Cause.OUT_OF_RANGE])
        bad_rows = row_faults.by_input(bad_inputs, contract, run, log_prob)
        for name, is_bad in bad_rows.items():
            found[Cause.BAD_ID if name in self._id_dtypes else Cause.BAD_OBSERVATION] |= is_bad
        shares, weights = weighted_parts(contract, run, sample_weight, log_prob)
        if training and self.class_weights.classes:
            shares, of_classes = self.class_weights.weighted_branches(run, actions, log_prob)
            weights = weights * of_classes
        has_weight, is_number = tf.reduce_any(weights != 0, -1), can_be_squared(weights)
        found[Cause.BAD_WEIGHT] = ~tf.reduce_all(is_number, -1)
        weights = keep_where(is_number, weights, 0.0)

        losses, found = self._losses(actions, extras, run, shares, weights, found)
        if self.entropy_bonus:
            # Not weighted: an advantage below 0 must not turn the bonus into a penalty.
            losses -= self.entropy_bonus * entropy
        found[Cause.NO_GRADIENT] |= ~tf.math.is_finite(losses)

        is_step = tf.ones_like(log_prob, tf.bool)
        if (mask := sequence_mask(run.head_outputs[0]["valid"], log_prob.shape.rank)) is not None:
            is_step &= mask
        dropped, counts = by_first_cause(found, is_step)
        is_outside = row_faults.outside_space(contract, run, actions)
        fates = RowFates(
            is_step, has_weight, counts, counts & is_possible, is_outside, dropped, bad_rows
        )
        total = tf.reduce_sum(keep_where(counts, losses, 0.0))
        batch = ScoredBatch(total, fates, inputs, run, actions, weights)
        self._update_means(contract, batch, log_prob, entropy)
        return batch

    def _losses(
        self,
        actions: Any,
        extras: Any,
        run: ModelRun,
        shares: tf.Tensor,
        weights: tf.Tensor,
        found: dict[Cause, tf.Tensor],
    ) -> tuple[tf.Tensor, dict[Cause, tf.Tensor]]:
        """Each row's loss, from the `shares` of its log-prob and their `weights`, both [..., P].

        Also returns `found`, the rows to drop, as any `extras` change it.
        """
        if self.loss is None:
            return tf.reduce_sum(weights * cloning_loss(shares), -1), found
        rows, weights = shares[..., 0], tf.reduce_mean(weights, -1)
        if extras is None:
            return row_losses(self.loss, actions, run, rows) * weights, found
        extras, is_bad_extra = usable_extras(extras, rows)
        losses, is_swamped = row_losses_and_swamped(self.loss, Targets(actions, extras), run, rows)
        # Another policy's logs may hold actions that this one can't take. Such a row stays,
        # unless its action is no number, or its log-prob of -1e30 reached its loss.
        is_fault = is_swamped | row_faults.has_no_number(actions, rows)
        faults = {cause: found[cause] & is_fault for cause in (Cause.MASKED, Cause.OUT_OF_RANGE)}
        return losses * weights, found | faults | {Cause.BAD_EXTRA: is_bad_extra}

    def _update_means(
        self, contract: Contract, batch: ScoredBatch, log_prob: tf.Tensor, entropy: tf.Tensor
    ) -> None:
        run, is_scored = batch.run, batch.fates.is_scored
        self.means.update("log_prob", log_prob, is_scored)
        self.means.update("entropy", entropy, is_scored)
        self.means.update("forbidden_share", ~is_scored, batch.fates.is_step)
        greedy = contract.heads.join(x.distribution.deterministic_sample() for x in run.head_calls)
        samples, weights = _samples(contract, run), tf.reduce_mean(batch.weights, -1)
        self.means.update_accuracy(contract.action_space, greedy, samples, is_scored, weights)


def _samples(contract: Contract, run: ModelRun) -> Any:
    """The logged actions as the heads return them: like the greedy ones in an ignored entry."""
    return contract.heads.join(output["sample"] for output in run.head_outputs)


def _check_trainable(contract: Contract, targets: Any, loss: Loss | None) -> None:
    check_targets(targets)
    if isinstance(targets, Targets) and loss is None:
        raise ValueError(
            "Only a `loss` reads the `extras` of Targets, and this policy was compiled without "
            "one. Call compile(optimizer, loss=lambda targets, outputs: ...), or give the actions "
            "alone to clone them."
        )
    actions = targets.action if isinstance(targets, Targets) else targets
    if actions is None:
        raise ValueError(
            "A policy learns from logged actions: call fit(inputs, actions), or give a data set of "
            "(inputs, actions) or (inputs, actions, sample_weight)."
        )
    if any(tf.is_tensor(x) and x.dtype == tf.string for x in tf.nest.flatten(actions)):
        raise TypeError(
            "The actions must be numbers, like the heads' `sample`. Received strings. Give a "
            "discrete action as its index, and a pointer's as the item's position in its row."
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
