"""The loss of behavioural cloning."""

import tensorflow as tf

from tf_policy_dists.arguments import TensorLike
from tf_policy_dists.losses.arguments import as_float, float_dtype
from tf_policy_dists.specs.numbers import IMPOSSIBLE


def cloning_loss(log_prob: TensorLike) -> tf.Tensor:
    """Minus the log-prob of each logged action, and 0 for an action that the policy can't take.

    A masked or out-of-bounds action has a log-prob of -1e30 or less, which would swamp the mean of
    a batch. Its loss and its gradient are 0 instead. A NaN stays NaN.

    Args:
        log_prob: [...], of the logged actions under the policy being trained.

    Example:
        >>> tpd.losses.cloning_loss([-0.5, -1e30]).numpy().tolist()
        [0.5, 0.0]
    """
    log_prob = as_float(log_prob, float_dtype(log_prob))
    return tf.where(log_prob <= IMPOSSIBLE, tf.zeros_like(log_prob), -log_prob)
