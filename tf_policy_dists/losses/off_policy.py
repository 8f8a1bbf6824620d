"""The loss for learning from the logs of another policy."""

import math

import tensorflow as tf

from tf_policy_dists.arguments import TensorLike
from tf_policy_dists.distributions.math.numerics import keep_where
from tf_policy_dists.losses.arguments import as_scalar, prediction_and_constants
from tf_policy_dists.specs.numbers import IMPOSSIBLE


def importance_weighted(
    log_prob: TensorLike,
    logged_log_prob: TensorLike,
    rewards: TensorLike,
    max_weight: TensorLike = None,
) -> tf.Tensor:
    """Minus the weighted reward of each row: -min(w, max_weight) * reward.

    Here w = exp(log_prob - logged_log_prob). Without `max_weight`, the mean over rows is minus the
    IPS estimate of the policy's reward. Only `log_prob` gets a gradient. In a clipped row that
    gradient is exactly 0, even if w overflows, and a reward of 0 gives 0. An action that the policy
    can't take, whose log-prob is -1e30, has a weight and a gradient of 0.

    Args:
        log_prob: [...], of the logged actions under the policy being trained. From a head's
            output, take `outputs["total_log_probs"][..., 0]`.
        logged_log_prob: [...], of the same actions under the policy that took them: the logged
            `log_propensity`.
        rewards: [...]. Subtract a baseline, such as their mean, to lower the gradient's variance.
        max_weight: The most that one row may weigh, at least 0. It trades variance for bias.

    Example:
        >>> new, logged = np.log([0.2, 0.9]), np.log([0.4, 0.01])
        >>> loss = tpd.losses.importance_weighted(new, logged, [3.0, 1.0], max_weight=10)
        >>> loss.numpy().round(4).tolist()
        [-1.5, -10.0]
    """
    log_prob, logged_log_prob, rewards = prediction_and_constants(
        log_prob=log_prob, logged_log_prob=logged_log_prob, rewards=rewards
    )
    dtype = log_prob.dtype
    max_weight = as_scalar(math.inf if max_weight is None else max_weight, "max_weight", dtype)
    log_weight = tf.where(log_prob <= IMPOSSIBLE, log_prob, log_prob - logged_log_prob)
    weight = tf.exp(tf.stop_gradient(log_weight))
    is_clipped = (weight > max_weight) | tf.math.is_inf(weight)
    # A clipped row stays out of the exponential, whose overflow would give 0 * inf in the gradient.
    unclipped = tf.exp(keep_where(~is_clipped, log_weight, 0.0))
    weight = tf.where(is_clipped, max_weight, unclipped)
    return -keep_where(~(is_clipped & (rewards == 0)), weight, 0.0) * rewards
