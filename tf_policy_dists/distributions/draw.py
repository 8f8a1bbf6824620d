"""What a distribution's methods return, and checks that a family returns the right shapes.

A wrong shape would seldom fail by itself: [B] + [B, 1] broadcasts to [B, B]. The checks read only
static shapes, so they add no op to a graph.
"""

from typing import Any, NamedTuple

import tensorflow as tf

_RESERVED_KEYS = {
    *("sample", "raw_sample", "total_log_probs", "params", "valid", "entropy", "entropy_estimate")
}


class Draw(NamedTuple):
    """An action with its score.

    Attributes:
        sample: The action, ready for `env.step`.
        raw_sample: What a learner stores: the value before tanh, clipping or scaling. A family
            that has no such step repeats `sample`.
        log_prob_terms: [..., D], one per dimension or branch. They sum to `log_prob`. D is 1 if
            the dimensions aren't independent.
    """

    sample: Any
    raw_sample: Any
    log_prob_terms: tf.Tensor

    @property
    def log_prob(self) -> tf.Tensor:
        """The log-prob of the whole action, [...]."""
        return tf.reduce_sum(self.log_prob_terms, -1)


def greedy_draw(distribution: Any) -> Draw:
    """`distribution.deterministic_draw()`, with its shapes checked."""
    return checked_own_draw(distribution.deterministic_draw(), distribution, "deterministic_draw")


def scored_draw(distribution: Any, action: Any) -> Draw:
    """`distribution.score(action)`, with its shapes checked."""
    return checked_draw(distribution.score(action), distribution, "score")


def exact_entropy(distribution: Any) -> tf.Tensor:
    """`distribution.entropy()`, with its shape checked."""
    return checked_total(distribution.entropy(), "entropy", distribution)


def own_outputs(distribution: Any, draw: Draw) -> dict[str, Any]:
    """`distribution.head_outputs(draw)`, checked for missing and reserved keys."""
    outputs = distribution.head_outputs(draw)
    if not (isinstance(outputs, dict) and "log_probs" in outputs):
        raise ValueError(
            f"`{type(distribution).__name__}.head_outputs` must return a dict with the key "
            '"log_probs". Add your entries to those of `super().head_outputs(draw)`.'
        )
    if taken := sorted(_RESERVED_KEYS & outputs.keys()):
        raise ValueError(
            f"`{type(distribution).__name__}.head_outputs` must not return {taken}, which the head "
            "fills in itself. Give your entries other keys."
        )
    return outputs


def checked_draw(draw: Any, distribution: Any, method: str) -> Draw:
    """Returns `draw`, the result of `distribution.method`, or raises if it is malformed."""
    source, params = f"{type(distribution).__name__}.{method}", distribution.params
    if not isinstance(draw, Draw):
        raise TypeError(
            f"`{source}` must return a Draw(sample, raw_sample, log_prob_terms). "
            f"Received: {_summary(draw)}."
        )
    terms = draw.log_prob_terms
    if not (tf.is_tensor(terms) and terms.dtype == params.dtype):
        raise TypeError(
            f"`{source}` must give `log_prob_terms` as a tensor in the dtype of `params`, "
            f"{params.dtype.name}. Received: {_summary(terms)}."
        )
    if (terms.shape.rank or 0) < params.shape.rank:
        raise ValueError(
            f"`{source}` must give `log_prob_terms` as [..., D]: the rows of `params`, "
            f"{params.shape[:-1]}, and a last axis of terms. Received shape {terms.shape}. Don't "
            "sum the terms; for a single one, use log_prob[..., None]."
        )
    return draw


def checked_own_draw(draw: Any, distribution: Any, method: str) -> Draw:
    """`checked_draw` for an action that the distribution chose, and so must have every row."""
    sample, _, terms = checked_draw(draw, distribution, method)
    rows = terms.shape[:-1]
    is_nested = isinstance(sample, dict | tuple)  # Its parts were checked as they were drawn.
    if not is_nested and not (
        tf.is_tensor(sample) and sample.shape[: rows.rank].is_compatible_with(rows)
    ):
        raise ValueError(
            f"`{type(distribution).__name__}.{method}` must give `sample` as a tensor that starts "
            f"with the rows of `log_prob_terms`, {rows}. Received: {_summary(sample)}."
        )
    return draw


def checked_total(total: Any, method: str, *distributions: Any) -> tf.Tensor:
    """Returns `total`, an entropy or a KL of `distributions`, or raises unless it is [...]."""
    rank = total.shape.rank if tf.is_tensor(total) else None
    if rank == max(each.params.shape.rank for each in distributions) - 1:
        return total
    # A mask or bounds may have more rows than the parameters have. `valid` has them all.
    rows = max((each.valid.shape for each in distributions), key=len)
    if rank != rows.rank:
        raise ValueError(
            f"`{type(distributions[0]).__name__}.{method}` must return a tensor with one value for "
            f"each row, in shape {rows}. Received: {_summary(total)}. Sum over the dimensions of "
            "the action."
        )
    return total


def checked_valid_terms(distribution: Any) -> tf.Tensor:
    """Returns `distribution.valid_terms()`, or raises unless it is bool [..., D]."""
    valid, params = distribution.valid_terms(), distribution.params
    is_bool = tf.is_tensor(valid) and valid.dtype == tf.bool
    if not is_bool or (valid.shape.rank or 0) < params.shape.rank:
        raise ValueError(
            f"`{type(distribution).__name__}.valid_terms` must return bool [..., D]: the rows of "
            f"`params`, {params.shape[:-1]}, and a flag for each log-prob term. "
            f"Received: {_summary(valid)}."
        )
    return valid


def _summary(value: Any) -> str:
    if tf.is_tensor(value):
        return f"a {value.dtype.name} tensor of shape {value.shape}"
    return f"an object of type {type(value).__name__}"
