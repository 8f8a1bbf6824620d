"""The loss and the metrics of `PolicyModel.fit`, which trains a policy on logged actions."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.distributions.math.numerics import keep_where
from tf_policy_dists.layers.interception import HeadCall, intercept_heads
from tf_policy_dists.layers.sequence_mask import sequence_mask
from tf_policy_dists.losses import cloning_loss
from tf_policy_dists.model.contract import Contract, ModelRun
from tf_policy_dists.model.fit.dropped_rows import Cause, RowTally
from tf_policy_dists.model.padded_inputs import outside_padding
from tf_policy_dists.specs.action_spaces import has_open_sizes, unit_axes_of
from tf_policy_dists.specs.names import leaves, names_like
from tf_policy_dists.specs.numbers import IMPOSSIBLE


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


def by_first_cause(found: Mapping[Cause, Any], among: Any) -> tuple[dict[Cause, Any], Any]:
    """Puts each row of `among` under its first cause only. Also returns the rest of `among`."""
    dropped = {}
    for cause in Cause:
        dropped[cause], among = among & found[cause], among & ~found[cause]
    return dropped, among


class ScoredBatch(NamedTuple):
    """One batch, of whose rows only some count.

    Attributes:
        total: The weighted sum of the losses of the rows that count.
        counts: Bool for each row: false if it is padding, or is dropped.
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
        tally.update_state(self.is_step, self.counts & ~lost & self.has_weight, dropped)


class Cloning:
    """Scores batches of logged actions, and keeps running means over an epoch.

    Args:
        entropy_bonus: The weight of the entropy, which is subtracted from each row's loss.
        loss: Gives each row's loss from the actions and the model's outputs. None for the default.
        accuracies: The names under which to report accuracy, and whether each is weighted.
    """

    def __init__(
        self,
        entropy_bonus: float,
        loss: Callable[[Any, Any], tf.Tensor] | None,
        accuracies: Mapping[str, bool],
    ) -> None:
        self.entropy_bonus, self.loss, self.accuracies = entropy_bonus, loss, accuracies
        names = ("log_prob", "entropy", "forbidden_share", *accuracies)
        self._means = {name: keras.metrics.Mean(name=name) for name in names}
        self._has_accuracy = True
        self.training_rows, self.test_rows = RowTally("training rows"), RowTally("evaluated rows")
        self._classes: list[int] = []
        self._class_weights: tf.Variable | None = None

    @property
    def metrics(self) -> list[keras.Metric]:
        """The running means, without accuracy if the action turned out to have no discrete part."""
        gone = () if self._has_accuracy else self.accuracies
        return [mean for name, mean in self._means.items() if name not in gone]

    def set_class_weight(self, class_weight: Mapping[int, float]) -> bool:
        """Sets the weights for training. Returns whether the step must be traced again."""
        classes = sorted(class_weight)
        weights = [class_weight[index] for index in classes]
        if classes != self._classes:
            self._classes = classes
            self._class_weights = tf.Variable(weights, trainable=False) if classes else None
            return True
        if self._class_weights is not None:
            self._class_weights.assign(weights)
        return False

    def score(
        self, contract: Contract, inputs: Any, actions: Any, sample_weight: Any, training: bool
    ) -> ScoredBatch:
        """Runs the model on one batch, updates the means, and returns the loss."""
        _check_trainable(contract, actions)
        inputs, bad_inputs = _without_bad_numbers(contract, inputs)
        with scoring_off_bounds():
            run = contract.call(inputs, {"given_action": actions}, training)
        logged = _logged_actions(contract, run, actions)
        outputs, log_prob = run.head_outputs, total_log_prob(run)
        entropy = _sum_over_heads([x.get("entropy", x.get("entropy_estimate")) for x in outputs])

        found = unusable_rows(run)
        for name, is_bad in bad_inputs.items():
            if name in contract.padded_inputs:
                is_bad = outside_padding(is_bad, run.head_calls[contract.padded_inputs[name]])
            is_bad = tf.reduce_any(is_bad, list(range(1, is_bad.shape.rank)))
            found[Cause.BAD_OBSERVATION] |= _per_row(is_bad, log_prob, "Each input") > 0
        shares, weights = _weighted_parts(contract, run, sample_weight, log_prob)
        if training and self._class_weights is not None:
            shares, of_classes = self._weighted_branches(run, logged, log_prob)
            weights = weights * of_classes
        is_number = _can_be_squared(weights)
        found[Cause.BAD_WEIGHT] = ~tf.reduce_all(is_number, -1)
        has_weight = tf.reduce_any(tf.not_equal(weights, 0), -1)
        weights = keep_where(is_number, weights, 0.0)
        row_weights = tf.reduce_mean(weights, -1)

        if self.loss is None:
            losses = tf.reduce_sum(weights * cloning_loss(shares), -1)
        else:
            losses = _per_row(self.loss(logged, run.outputs), log_prob, "The result of `loss`")
            losses *= row_weights
        if self.entropy_bonus:
            # Not weighted: an advantage below 0 must not turn the bonus into a penalty.
            losses -= self.entropy_bonus * entropy
        found[Cause.NO_GRADIENT] |= ~tf.math.is_finite(losses)

        is_step = tf.ones_like(log_prob, tf.bool)
        if (mask := sequence_mask(outputs[0]["valid"], log_prob.shape.rank)) is not None:
            is_step &= mask
        dropped, counts = by_first_cause(found, is_step)
        self._update("log_prob", log_prob, counts)
        self._update("entropy", entropy, counts)
        self._update("forbidden_share", ~counts, is_step)
        greedy = contract.heads.join(x.distribution.deterministic_sample() for x in run.head_calls)
        # Unlike `logged`, the heads' samples agree with `greedy` wherever an entry is ignored.
        scored = contract.heads.join(output["sample"] for output in outputs)
        is_correct = _discrete_parts_agree(
            contract.action_space, greedy, scored, log_prob.shape.rank
        )
        self._has_accuracy = is_correct is not None
        if is_correct is not None:
            for name, is_weighted in self.accuracies.items():
                self._update(name, is_correct, counts, row_weights if is_weighted else 1.0)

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
            total, counts, is_step, has_weight, dropped, inputs, actions, present, by_part
        )

    def _weighted_branches(
        self, run: ModelRun, logged: Any, rows: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The log-prob of each branch, and the weight of the class that it took. Both [..., K]."""
        rule = "`class_weight` needs an action that is one array of indices, each with a log-prob."
        if tf.nest.is_nested(logged) or run.head_outputs[0]["sample"].dtype.is_floating:
            raise ValueError(f"{rule} For a continuous or nested action, give `sample_weight`.")
        terms = run.distribution.score(logged).log_prob_terms
        count = logged.shape[rows.shape.rank :].num_elements()
        if count != terms.shape[-1]:
            raise ValueError(f"{rule} This head scores them together, so give `sample_weight`.")
        indices = tf.reshape(tf.cast(logged, tf.int64), tf.shape(terms))
        is_class = tf.equal(indices[..., None], tf.constant(self._classes, tf.int64))
        listed = tf.reduce_sum(
            keep_where(is_class, tf.cast(self._class_weights, rows.dtype), 0.0), -1
        )
        return terms, keep_where(tf.reduce_any(is_class, -1), listed, 1.0)

    def _update(self, name: str, values: tf.Tensor, counts: tf.Tensor, weights: Any = 1.0) -> None:
        # `where` removes a NaN or an infinity, which multiplying by a weight of 0 would not.
        values = tf.where(counts, tf.cast(values, tf.float32), 0.0)
        weights = tf.cast(counts, tf.float32) * tf.cast(weights, tf.float32)
        self._means[name].update_state(tf.reshape(values, [-1]), tf.reshape(weights, [-1]))


def _can_be_squared(values: tf.Tensor) -> tf.Tensor:
    """False at NaN and infinity, and where a variance or an optimizer's moment would overflow."""
    wide = values if values.dtype == tf.float64 else tf.cast(values, tf.float32)
    return tf.math.is_finite(tf.square(wide))


def _without_bad_numbers(contract: Contract, inputs: Any) -> tuple[Any, dict[str, tf.Tensor]]:
    """Replaces each number that the model can't take with 0. Also flags them, by input.

    Leaving a row out of the loss is not enough: its NaN would still reach the gradients, and the
    statistics of a batch normalisation.
    """
    names: Iterable[str]
    checked = {*contract.roles.observations, *contract.roles.states, *contract.finite_inputs}
    if isinstance(inputs, Mapping):
        names = keras.tree.flatten(names_like(inputs, ()))
    else:
        own_names = collections.defaultdict(str, {name: name for name in checked})
        names = keras.tree.flatten(contract.nest(own_names))
    # With `run_eagerly`, `train_on_batch` passes the user's arrays on as they are.
    flat = [tf.constant(x) if isinstance(x, np.ndarray) else x for x in keras.tree.flatten(inputs)]
    bad_numbers = {}
    for index, (name, values) in enumerate(zip(names, flat, strict=False)):
        is_float = isinstance(values, tf.Tensor) and values.dtype.is_floating
        if is_float and name in checked:
            must_be_finite = name in contract.finite_inputs
            is_number = _can_be_squared(values) if must_be_finite else ~tf.math.is_nan(values)
            flat[index] = keep_where(is_number, values, 0.0)
            bad_numbers[name] = tf.equal(is_number, False)
    return keras.tree.pack_sequence_as(inputs, flat), bad_numbers


def _weighted_parts(
    contract: Contract, run: ModelRun, sample_weight: Any, log_prob: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The log-probs that sum to `log_prob`, and the weight of each. Both [..., P].

    Keras gives a nested action one array of weights for each part. Otherwise P is 1.
    """
    if sample_weight is None:
        return log_prob[..., None], tf.ones_like(log_prob)[..., None]
    weights = [_per_row(x, log_prob, "`sample_weight`") for x in tf.nest.flatten(sample_weight)]
    parts = [log_prob]
    if len(weights) > 1:
        by_head = (x.get("part_log_probs", x["total_log_probs"][..., 0]) for x in run.head_outputs)
        nested = contract.heads.join(by_head)
        if dict(leaves(nested)).keys() != dict(leaves(sample_weight)).keys():
            raise ValueError(
                "`sample_weight` must be one array, or be nested like the action: "
                f"{names_like(nested, ())}. Received: {names_like(sample_weight, ())}."
            )
        parts = [tf.cast(part, log_prob.dtype) for part in tf.nest.flatten(nested)]
    return tf.stack(parts, -1), tf.stack(weights, -1)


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


def _logged_actions(contract: Contract, run: ModelRun, actions: Any) -> Any:
    """`actions` in the shapes of the heads' samples. Refuses a shape that would only broadcast."""
    shaped = []
    parts = contract.heads.split(actions, "actions")
    for head, action, output in zip(contract.heads, parts, run.head_outputs, strict=True):
        rows = output["valid"].shape
        shaped.append(head.shaped_like_sample(action, rows.rank))
        specs = dict(leaves(head.sample))
        for path, part in leaves(shaped[-1]):
            wanted = rows + specs[path].shape[head.row_rank :]
            if not wanted.is_compatible_with(part.shape):
                raise ValueError(
                    f"The actions for {head.label} must have the shape of its sample, {wanted}. "
                    f"Received shape {part.shape}. Give a discrete action as its index."
                )
    return contract.heads.join(shaped)


def _sum_over_heads(values: list[tf.Tensor]) -> tf.Tensor:
    if len({value.shape.rank for value in values}) > 1:
        raise ValueError(
            "All heads must act in the same rows, but their leading shapes are "
            f"{[value.shape for value in values]}."
        )
    return sum(tf.cast(value, values[0].dtype) for value in values)


def _per_row(values: Any, rows: tf.Tensor, name: str) -> tf.Tensor:
    """`values` for each entry of `rows`. For [B, T] they may be [B], [B, T] or [B, T, 1]."""
    values = tf.cast(values, rows.dtype)
    if values.shape.rank > 1 and values.shape[-1] == 1:
        values = values[..., 0]
    rank = values.shape.rank
    if not rank or not values.shape.is_compatible_with(rows.shape[:rank]):
        raise ValueError(
            f"{name} must have one number for each row, in shape {rows.shape}. "
            f"Received shape {values.shape}."
        )
    return values[(..., *[None] * (rows.shape.rank - rank))] + tf.zeros_like(rows)


def _discrete_parts_agree(space: dict[str, Any], a: Any, b: Any, row_rank: int) -> tf.Tensor | None:
    """Whether two actions agree in every discrete part, for each row. None if no part is."""
    if space["type"] == "OneOf":
        rank = row_rank + unit_axes_of(space)
        same = _discrete_parts_agree({"type": "Discrete"}, a[0], b[0], rank)
        for index, alternative in enumerate(zip(space["spaces"], a[1], b[1], strict=True)):
            if (agrees := _discrete_parts_agree(*alternative, rank)) is not None:
                same &= agrees | (a[0] != index)
        return tf.reduce_all(same, list(range(row_rank, rank)))
    if "spaces" in space:
        keys = space["spaces"] if space["type"] == "Dict" else range(len(space["spaces"]))
        parts = [_discrete_parts_agree(space["spaces"][k], a[k], b[k], row_rank) for k in keys]
        discrete = [part for part in parts if part is not None]
        return functools.reduce(tf.logical_and, discrete) if discrete else None
    if a.dtype.is_floating:
        return None
    return tf.reduce_all(a == tf.cast(b, a.dtype), list(range(row_rank, a.shape.rank)))
