"""`sample_weight` and `class_weight`: how much each row, part or branch adds to the loss."""

import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_policy_dists.distributions.math.numerics import keep_where
from tf_policy_dists.model.contract import Contract, ModelRun
from tf_policy_dists.model.fit.batches import per_row
from tf_policy_dists.specs.names import leaves, names_like


def weighted_parts(
    contract: Contract, run: ModelRun, sample_weight: Any, log_prob: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The log-probs that sum to `log_prob`, and the weight of each. Both [..., P].

    Keras gives a nested action one array of weights for each part. Otherwise P is 1.
    """
    if sample_weight is None:
        return log_prob[..., None], tf.ones_like(log_prob)[..., None]
    weights = [per_row(x, log_prob, "`sample_weight`") for x in tf.nest.flatten(sample_weight)]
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


class ClassWeights:
    """The `class_weight` of the present call. Keras would take several branches for a one-hot.

    Attributes:
        classes: The indices that have a weight. Any other index weighs 1.
    """

    def __init__(self) -> None:
        self.classes: list[int] = []
        self._weights: tf.Variable | None = None

    def set(self, class_weight: Mapping[int, float] | None) -> bool:
        """Sets the weights. Returns whether the training step must be traced again."""
        try:
            weights = {int(key): float(x) for key, x in (class_weight or {}).items()}
        except (AttributeError, TypeError, ValueError):
            weights = {0: math.nan}
        if not all(map(math.isfinite, weights.values())):
            raise ValueError(
                f"`class_weight` must map indices to finite numbers. Received: {class_weight!r}."
            )
        classes = sorted(weights)
        values = [weights[index] for index in classes]
        if classes != self.classes:
            self.classes = classes
            self._weights = tf.Variable(values, trainable=False) if classes else None
            return True
        if self._weights is not None:
            self._weights.assign(values)
        return False

    def weighted_branches(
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
        is_class = tf.equal(indices[..., None], tf.constant(self.classes, tf.int64))
        listed = tf.reduce_sum(keep_where(is_class, tf.cast(self._weights, rows.dtype), 0.0), -1)
        return terms, keep_where(tf.reduce_any(is_class, -1), listed, 1.0)
