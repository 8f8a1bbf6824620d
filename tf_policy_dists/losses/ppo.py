"""The losses of proximal policy optimisation (Schulman et al. 2017)."""

import tensorflow as tf

from tf_policy_dists.arguments import TensorLike
from tf_policy_dists.distributions.math.numerics import exp_remainder
from tf_policy_dists.losses.arguments import as_scalar, prediction_and_constants


def clipped_surrogate(
    log_prob: TensorLike,
    old_log_prob: TensorLike,
    advantages: TensorLike,
    epsilon: TensorLike = 0.2,
) -> tf.Tensor:
    """PPO's policy loss for each row: -min(r * A, clip(r, 1 - epsilon, 1 + epsilon) * A).

    Here r = exp(log_prob - old_log_prob), and A is the advantage. Only `log_prob` gets a gradient.
    In a clipped row that gradient is exactly 0, even if r overflows.

    Args:
        log_prob: [...], of the stored actions under the policy being trained.
        old_log_prob: [...], of the same actions under the policy that took them.
        advantages: [...]. They are used as given, not standardised.
        epsilon: How far r may move from 1 before the loss stops improving. At least 0.

    Example:
        >>> loss = tpd.losses.clipped_surrogate([0.0, -1.0], [-1.0, -1.0], [2.0, 2.0], epsilon=0.5)
        >>> loss.numpy().round(4).tolist()
        [-3.0, -2.0]
    """
    log_prob, old_log_prob, advantages = prediction_and_constants(
        log_prob=log_prob, old_log_prob=old_log_prob, advantages=advantages
    )
    epsilon = as_scalar(epsilon, "epsilon", log_prob.dtype)
    log_ratio = log_prob - old_log_prob
    # Clipping before the exponential keeps a huge ratio from giving 0 * inf in the gradient.
    highest, lowest = tf.math.log1p(epsilon), tf.math.log1p(-tf.minimum(epsilon, 1))
    is_clipped = tf.where(advantages >= 0, log_ratio > highest, log_ratio < lowest)
    limit = tf.where(advantages >= 0, highest, lowest)
    return -tf.exp(tf.where(is_clipped, limit, log_ratio)) * advantages


def value_loss(
    values: TensorLike,
    targets: TensorLike,
    old_values: TensorLike = None,
    epsilon: TensorLike = None,
) -> tf.Tensor:
    """The squared error of each row, (values - targets)^2, with optional clipping.

    With `old_values` and `epsilon`, the loss is the larger of that error and the error of
    clip(values, old_values - epsilon, old_values + epsilon). Only `values` gets a gradient.

    Args:
        values: [...], from the critic being trained.
        targets: [...], such as advantages plus the old values.
        old_values: [...], the critic's values when the data was collected.
        epsilon: How far a value may move from its old value before the loss stops improving.

    Example:
        >>> tpd.losses.value_loss([2.0], [3.0]).numpy().tolist()
        [1.0]
        >>> tpd.losses.value_loss([2.0], [3.0], old_values=[0.0], epsilon=0.5).numpy().tolist()
        [6.25]
    """
    if (old_values is None) != (epsilon is None):
        given = "epsilon" if old_values is None else "old_values"
        raise ValueError(
            f"`old_values` and `epsilon` go together. Received only `{given}`. Give both to clip "
            "the value loss, or neither for the plain squared error."
        )
    if old_values is None:
        values, targets = prediction_and_constants(values=values, targets=targets)
        return tf.square(values - targets)
    values, targets, old_values = prediction_and_constants(
        values=values, targets=targets, old_values=old_values
    )
    epsilon = as_scalar(epsilon, "epsilon", values.dtype)
    clipped = tf.clip_by_value(values, old_values - epsilon, old_values + epsilon)
    return tf.maximum(tf.square(values - targets), tf.square(clipped - targets))


def approximate_kl(log_prob: TensorLike, old_log_prob: TensorLike) -> tf.Tensor:
    """An estimate of KL(old || new) from each row: r - 1 - log(r), with PPO's ratio r.

    Its mean over actions that the old policy drew is unbiased. It is never negative, and keeps its
    precision when the policies are close. Only `log_prob` gets a gradient.

    Args:
        log_prob: [...], of the stored actions under the new policy.
        old_log_prob: [...], of the same actions under the policy that took them.

    Example:
        >>> print(f"{tpd.losses.approximate_kl([-1.0], [-2.0])[0]:.4f}")
        0.7183
    """
    log_prob, old_log_prob = prediction_and_constants(log_prob=log_prob, old_log_prob=old_log_prob)
    return exp_remainder(log_prob - old_log_prob)
