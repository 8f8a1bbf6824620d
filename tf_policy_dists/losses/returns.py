"""Targets for learning: one-step Q targets, discounted returns and advantages."""

import tensorflow as tf

from tf_policy_dists.arguments import TensorLike
from tf_policy_dists.losses.arguments import as_scalar, constants


def q_targets(
    rewards: TensorLike, next_values: TensorLike, terminated: TensorLike, gamma: TensorLike
) -> tf.Tensor:
    """The one-step target of a critic: rewards + gamma * (0 if terminated else next_values).

    No argument gets a gradient. The result is float64 if any of the arrays is.

    Args:
        rewards: [...], the reward of each step.
        next_values: [...], the value of the observation after each step; for SAC, its
            `soft_value`. It is ignored where the step terminated, even if it is NaN.
        terminated: [...], bool or 0 and 1. A step that a time limit truncated is not terminated.
        gamma: The discount, from 0 to 1.

    Example:
        >>> tpd.losses.q_targets([1.0, 1.0], [4.0, 4.0], [False, True], gamma=0.5).numpy().tolist()
        [3.0, 1.0]
    """
    rewards, next_values, terminated = constants(
        rewards=rewards, next_values=next_values, terminated=terminated
    )
    gamma = as_scalar(gamma, "gamma", rewards.dtype, most=1)
    return tf.where(tf.cast(terminated, tf.bool), rewards, rewards + gamma * next_values)


def generalized_advantages(
    rewards: TensorLike,
    values: TensorLike,
    next_values: TensorLike,
    terminated: TensorLike,
    truncated: TensorLike,
    gamma: TensorLike,
    lambd: TensorLike,
) -> tf.Tensor:
    """Generalised advantage estimates (Schulman et al. 2016), [T, ...].

        delta[t] = rewards[t] + gamma * (0 if terminated[t] else next_values[t]) - values[t]
        A[t] = delta[t] + gamma * lambd * (0 if terminated[t] or truncated[t] else A[t + 1])

    The last step counts as truncated. Nothing crosses the end of an episode, not even a NaN. Add
    `values` to the result to get the critic's targets. No argument gets a gradient. The result is
    float64 if any of the arrays is.

    Args:
        rewards: [T, ...], time first. Further axes, such as environments, are independent.
        values: [T, ...], the value of the observation on which each step acted.
        next_values: [T, ...], the value of the observation that each step led to. For a truncated
            step that is the episode's final observation, not the first of the next episode.
        terminated: [T, ...], bool or 0 and 1: the episode ended, so its next value is ignored.
        truncated: [T, ...], likewise: the episode was cut short, so its next value is used.
        gamma: The discount, from 0 to 1.
        lambd: From 0, for one-step estimates, to 1, for whole returns.

    Example:
        >>> tpd.losses.generalized_advantages(
        ...     rewards=[1.0, 1.0], values=[2.0, 4.0], next_values=[4.0, 9.0],
        ...     terminated=[False, True], truncated=[False, False], gamma=0.5, lambd=0.5,
        ... ).numpy().tolist()
        [0.25, -3.0]
    """
    rewards, values, next_values, terminated, truncated = constants(
        rewards=rewards,
        values=values,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
    )
    gamma = as_scalar(gamma, "gamma", rewards.dtype, most=1)
    lambd = as_scalar(lambd, "lambd", rewards.dtype, most=1)
    deltas = q_targets(rewards, next_values, terminated, gamma) - values
    return _discounted_sums(deltas, _last_steps(terminated, truncated), gamma * lambd)


def discounted_returns(
    rewards: TensorLike,
    next_values: TensorLike,
    terminated: TensorLike,
    truncated: TensorLike,
    gamma: TensorLike,
) -> tf.Tensor:
    """The discounted return from each step to the end of its episode, [T, ...].

        G[t] = rewards[t] + gamma * (0 if terminated[t] else
                                     next_values[t] if truncated[t] else G[t + 1])

    The arguments are those of `generalized_advantages`, and none gets a gradient. `next_values` is
    read only at truncated steps and at the last step; without a critic, pass zeros.

    Example:
        >>> tpd.losses.discounted_returns(
        ...     rewards=[1.0, 1.0, 1.0], next_values=[0.0, 0.0, 8.0],
        ...     terminated=[False, True, False], truncated=[False, False, False], gamma=0.5,
        ... ).numpy().tolist()
        [1.5, 1.0, 5.0]
    """
    rewards, next_values, terminated, truncated = constants(
        rewards=rewards, next_values=next_values, terminated=terminated, truncated=truncated
    )
    gamma = as_scalar(gamma, "gamma", rewards.dtype, most=1)
    is_last = _last_steps(terminated, truncated)
    terms = tf.where(is_last, q_targets(rewards, next_values, terminated, gamma), rewards)
    return _discounted_sums(terms, is_last, gamma)


def _last_steps(terminated: tf.Tensor, truncated: tf.Tensor) -> tf.Tensor:
    """Bool [T, ...]: true where an episode ends, and at time T - 1, where the data ends."""
    if terminated.shape.rank == 0:
        raise ValueError(
            "`rewards` and the other arrays need a time axis first, as in [steps] or "
            "[steps, environments]. Received scalars."
        )
    ends = tf.cast(terminated, tf.bool) | tf.cast(truncated, tf.bool)
    return tf.concat([ends[:-1], tf.ones_like(ends[-1:])], 0)


def _discounted_sums(terms: tf.Tensor, is_last: tf.Tensor, decay: tf.Tensor) -> tf.Tensor:
    """Solves S[t] = terms[t] + decay * (0 if is_last[t] else S[t + 1]) in log2(T) passes.

    Before each pass, sums[t] covers `span` steps from t, and complete[t] says that those reach the
    end of the episode. A pass adds the sum that starts `span` steps later, which doubles the span.
    """
    count = tf.shape(terms)[0]
    times = tf.range(count)

    def double_span(
        sums: tf.Tensor, complete: tf.Tensor, span: tf.Tensor, weight: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        later = tf.minimum(times + span, count - 1)
        # Selecting, unlike multiplying by 0, keeps the next episode's NaN out of this one.
        longer = tf.where(complete, sums, sums + weight * tf.gather(sums, later))
        return (
            tf.ensure_shape(longer, sums.shape),
            tf.ensure_shape(complete | tf.gather(complete, later), complete.shape),
            span + span,
            weight * weight,
        )

    return tf.while_loop(
        lambda _sums, complete, *_: ~tf.reduce_all(complete),
        double_span,
        (terms, is_last, tf.constant(1), decay),
    )[0]
