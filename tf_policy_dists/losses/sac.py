"""The losses of soft actor-critic (Haarnoja et al. 2018)."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_policy_dists.arguments import TensorLike
from tf_policy_dists.losses.arguments import as_constant, as_float, float_dtype, same_shape
from tf_policy_dists.losses.ppo import value_loss
from tf_policy_dists.specs.numbers import python_number


def soft_value(
    q_values: Sequence[TensorLike], entropy: TensorLike, coefficient: TensorLike
) -> tf.Tensor:
    """The value of each row with its entropy bonus: min(q_values) + coefficient * entropy, [...].

    `q_values` and `entropy` get gradients; `coefficient` gets none.

    Args:
        q_values: A list with one array [...] per critic: Q of an action drawn from the policy or,
            for discrete actions, the mean of Q under the policy's probabilities.
        entropy: [...], the policy's entropy, or minus the log-prob of the drawn action. With one
            coefficient for each of the action's P parts it is [..., P], and the bonuses are summed.
        coefficient: The entropy coefficient (alpha): a scalar, or [P].

    Example:
        >>> tpd.losses.soft_value([[3.0], [2.0]], entropy=[1.0], coefficient=0.5).numpy().tolist()
        [2.5]
    """
    if not isinstance(q_values, list | tuple) or not q_values:
        raise TypeError(
            "`q_values` must be a list with one array per critic, such as [q1, q2] or [q]. "
            f"Received: {q_values!r}."
        )
    dtype = float_dtype(q_values[0])
    bonus = _weighted_sum(as_constant(coefficient, dtype), as_float(entropy, dtype), "coefficient")
    critics = {f"q_values[{index}]": as_float(q, dtype) for index, q in enumerate(q_values)}
    *q_values, bonus = same_shape(**critics, **{"coefficient * entropy": bonus})
    return functools.reduce(tf.minimum, q_values) + bonus


def sac_critic_loss(q_values: TensorLike, targets: TensorLike) -> tf.Tensor:
    """One critic's loss for each row: (q_values - targets)^2 / 2. `targets` gets no gradient.

    Args:
        q_values: [...], the critic's Q of the stored actions.
        targets: [...], from `q_targets`, with the target critics' `soft_value` as next values.

    Example:
        >>> tpd.losses.sac_critic_loss([1.0], [4.0]).numpy().tolist()
        [4.5]
    """
    return value_loss(q_values, targets) / 2


def sac_policy_loss(
    q_values: Sequence[TensorLike], entropy: TensorLike, coefficient: TensorLike
) -> tf.Tensor:
    """The policy's loss for each row: minus the `soft_value` of the same arguments.

    The gradient reaches the policy through `entropy` and through the action in `q_values`, so draw
    a continuous action with `reparameterize=True`. Apply the gradient to the policy's weights only,
    not to the critics'. `coefficient` gets no gradient.

    Example:
        >>> tpd.losses.sac_policy_loss([[3.0], [2.0]], [1.0], 0.5).numpy().tolist()
        [-2.5]
    """
    return -soft_value(q_values, entropy, coefficient)


def entropy_coefficient_loss(
    log_coefficient: TensorLike, entropy: TensorLike, target_entropy: TensorLike
) -> tf.Tensor:
    """The loss that tunes the coefficient: log_coefficient * (entropy - target_entropy), [...].

    Minimising it raises the coefficient while the entropy is below its target, and lowers it while
    the entropy is above. Only `log_coefficient` gets a gradient.

    Args:
        log_coefficient: The log of the entropy coefficient: a scalar, or [P] for P parts.
        entropy: [...], or [..., P] for P parts, whose losses are summed.
        target_entropy: One number, or shaped like `log_coefficient`, or shaped like `entropy`.

    Example:
        >>> tpd.losses.entropy_coefficient_loss(-2.0, [0.5], target_entropy=-1.0).numpy().tolist()
        [-3.0]
    """
    has_dtype = hasattr(python_number(log_coefficient), "dtype")
    dtype = float_dtype(log_coefficient if has_dtype else entropy)
    log_coefficient = as_float(log_coefficient, dtype)
    entropy, target = as_constant(entropy, dtype), as_constant(target_entropy, dtype)
    if target.shape not in ([], log_coefficient.shape):
        entropy, target = same_shape(entropy=entropy, target_entropy=target)
    # Check the entropy's width now: subtracting the target could broadcast a wrong one and hide it.
    entropy = _with_parts(entropy, log_coefficient, "log_coefficient")
    return _weighted_sum(log_coefficient, entropy - target, "log_coefficient")


def _weighted_sum(weights: tf.Tensor, entropy: tf.Tensor, name: str) -> tf.Tensor:
    """weights * entropy, summed over the parts of the action if there is a weight for each."""
    products = weights * _with_parts(entropy, weights, name)
    return tf.reduce_sum(products, -1) if weights.shape.rank else products


def _with_parts(entropy: tf.Tensor, weights: tf.Tensor, name: str) -> tf.Tensor:
    """Returns `entropy`, or raises if `weights` is neither a scalar nor one weight per part."""
    if weights.shape.rank == 0:
        return entropy
    has_parts = weights.shape.rank == 1 and (entropy.shape.rank or 0) >= 2
    if not has_parts or not entropy.shape[-1:].is_compatible_with(weights.shape):
        raise ValueError(
            f"`{name}` must be a scalar, or [parts] with `entropy` as [batch, parts]. Received "
            f"shapes {weights.shape} and {entropy.shape}."
        )
    return tf.ensure_shape(entropy, entropy.shape[:-1].concatenate(weights.shape))
