"""Turns any distribution into the dict that a head returns."""

from typing import Any, NotRequired, TypedDict, cast

import tensorflow as tf

from tf_policy_dists.arguments import TensorLike, per_row
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.draw import exact_entropy, greedy_draw, own_outputs, scored_draw
from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.specs.numbers import python_number


class HeadOutput(TypedDict):
    """What a head returns, for a leading shape `...`, A dimensions, K branches and N actions.

    Attributes:
        sample: [..., A] or int64 [..., K]. The action, ready for `env.step`.
        raw_sample: What a learner stores: the value before tanh, clipping or scaling.
        log_probs: [..., A], per dimension of the sample; or [..., N], of every discrete action.
        total_log_probs: [..., 1], of the whole sample.
        entropy: [...], of the distribution that `sample` follows. A head with no exact entropy
            gives `entropy_estimate` in its place.
        params: [..., P]. With the mask, `head.distribution` rebuilds the distribution from it.
        valid: Bool [...]. False for NaN parameters, a wholly masked branch or a setting out of
            range.
        sample_onehot: [..., N], the branches' one-hots side by side. Discrete heads only.
        branch_log_probs: [..., K], of the chosen action in each branch. Discrete heads only.
        part_log_probs: [...] for each part. Composite heads only.
        part_entropies: Likewise.
        unit_log_probs: [..., U], of each unit's action. `PerUnitHead` only.
    """

    sample: Any
    raw_sample: Any
    log_probs: Any
    total_log_probs: tf.Tensor
    entropy: NotRequired[tf.Tensor]
    entropy_estimate: NotRequired[tf.Tensor]
    params: tf.Tensor
    valid: tf.Tensor
    sample_onehot: NotRequired[Any]
    branch_log_probs: NotRequired[Any]
    part_log_probs: NotRequired[Any]
    part_entropies: NotRequired[Any]
    unit_log_probs: NotRequired[Any]


def head_output(
    distribution: Distribution,
    params: tf.Tensor,
    noise: Noise,
    given_action: Any = None,
    deterministic: TensorLike = False,
) -> HeadOutput:
    """Draws, picks or scores an action, and gathers its tensors."""
    deterministic = python_number(deterministic)
    # A `PerUnitHead`'s `params` have unit axes, which its distribution's have flattened. A user's
    # family may have broadcast its own against a mask with too many axes. So take the fewer axes.
    rows = min(params, distribution.params, key=lambda each: each.shape.rank)
    if given_action is not None:
        draw = scored_draw(distribution, given_action)
    elif not isinstance(deterministic, bool):
        draw = distribution._draw_or_greedy(noise, _greedy_rows(deterministic, rows))
    elif deterministic:
        draw = greedy_draw(distribution)
    else:
        draw = distribution.draw(seed=noise)

    if draw.log_prob_terms.shape.rank > rows.shape.rank:
        raise ValueError(
            f"`action_mask` and `given_action` must have no more leading axes than the features, "
            f"{rows.shape[:-1]}. They would score {draw.log_prob_terms.shape[:-1]} rows. "
            "Remove the extra axis."
        )

    output = {
        "sample": draw.sample,
        "raw_sample": draw.raw_sample,
        "total_log_probs": tf.reduce_sum(draw.log_prob_terms, -1, keepdims=True),
        "params": params,
        "valid": distribution.valid,
        **own_outputs(distribution, draw),
    }
    if distribution.has_exact_entropy:
        output["entropy"] = exact_entropy(distribution)
    else:
        output["entropy_estimate"] = distribution.estimate_entropy(noise)
    return cast(HeadOutput, output)


def _greedy_rows(deterministic: TensorLike, params: tf.Tensor) -> tf.Tensor:
    flags = None if deterministic is None else tf.convert_to_tensor(deterministic)
    if flags is None or flags.dtype != tf.bool:
        received = "None" if flags is None else f"dtype {flags.dtype.name}"
        raise TypeError(
            f"`deterministic` must be a bool, or one bool per row. Received {received}. "
            'For a model input, use keras.Input((), dtype="bool").'
        )
    return per_row(flags, params, "deterministic")
