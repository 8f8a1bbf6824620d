"""Proximal policy optimisation (Schulman et al. 2017), for any head with a density."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_policy_dists import losses
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.structured.composite import Composite
from tf_policy_dists.training.algorithms.algorithm import (
    Algorithm,
    AlgorithmSetup,
    entropy_of,
    sequence_length_within,
)
from tf_policy_dists.training.algorithms.recurrence import with_recomputed_states
from tf_policy_dists.training.algorithms.value_function import ValueFunction
from tf_policy_dists.training.data.trajectory import Trajectory, sequences
from tf_policy_dists.training.envs.environment import take_rows
from tf_policy_dists.training.gradients.gradient_loop import GradientLoop, shuffled_minibatches
from tf_policy_dists.training.gradients.gradient_step import Adam, Metrics

# Where ML-Agents' linear schedules end.
FINAL_EPSILON, FINAL_BETA = 0.1, 1e-5
# As in Stable-Baselines3, an update stops once a minibatch's KL is this many times `target_kl`.
KL_TOLERANCE = 1.5
_KL = "Policy/Approximate KL"
_TAGS = (_KL, "Policy/Clip Fraction", "Policy/Entropy", "Losses/Policy Loss")


class _Steps(NamedTuple):
    """What the losses need of each step. See `Trajectory`, `GroupSteps` and `Estimates`.

    A part that the policy doesn't need is (), since `tf.nest` would count None as an array.
    `is_real` is False for the padding after a short sequence.
    """

    inputs: Any
    actions: Any
    raw_actions: Any
    log_probs: Any
    values: Any
    targets: Any
    advantages: Any
    members: Any
    is_real: Any = ()


class _Scores(NamedTuple):
    """What the present weights make of stored steps."""

    log_probs: tf.Tensor
    entropy: tf.Tensor
    values: tf.Tensor


class Ppo(Algorithm):
    """Runs all epochs and minibatches of an update as one compiled loop.

    Attributes:
        critic_class: Has the constructor and methods of `ValueFunction`.
        critic_losses: The tag and weight of each loss of the critic. For each, its values have a
            column for every reward signal.
    """

    is_on_policy = True
    supports_workers = True
    supports_memory = True
    critic_class: Any = ValueFunction
    critic_losses: Mapping[str, float] = {"Losses/Value Loss": 1.0}

    def __init__(self, setup: AlgorithmSetup) -> None:
        super().__init__(setup)
        self.require_density()
        hyper, workers = self.hyperparameters, setup.cluster.size
        batch_size = max(hyper.batch_size // workers, 1)
        self.sequence_length = sequence_length_within(setup, batch_size)
        self._sequences_per_minibatch = batch_size // self.sequence_length
        self._minibatch_capacity = 0
        self.steps_per_update = max(hyper.buffer_size // workers, batch_size)

        self._value_function = critic = self.critic_class(
            setup, hyper.lambd, hyper.normalize_rewards
        )
        optimizer = Adam(hyper.max_gradient_norm)
        # A resume may turn `normalize_rewards` on, so checkpoints always hold its statistics.
        trained = self.build_optimizer(optimizer, critic.critic_variables() | critic.statistics)
        goes_on = hyper.target_kl and (lambda x: x[_KL] <= KL_TOLERANCE * hyper.target_kl)
        self._loop = GradientLoop(
            self._loss, optimizer, trained, setup, reports_norm=True, goes_on=goes_on
        )

    def update(
        self, trajectory: Trajectory, step: int, random: np.random.Generator
    ) -> dict[str, float]:
        hyper = self.hyperparameters
        estimates = self._value_function.estimate(trajectory)
        steps = _Steps(
            trajectory.inputs,
            trajectory.actions,
            trajectory.raw_actions,
            trajectory.log_probs,
            estimates.values,
            estimates.targets,
            self._standardized(estimates.advantages),
            trajectory.group.members if trajectory.group else (),
        )
        rate = self.learning_rate(step)
        epsilon = self.scheduled(hyper.epsilon, FINAL_EPSILON, hyper.epsilon_schedule, step)
        beta = self.scheduled(hyper.beta, FINAL_BETA, hyper.beta_schedule, step)
        steps, schedule, used = self._minibatches(steps, trajectory, random)
        metrics = self._loop(steps, schedule, rate, random, (epsilon, beta), used)
        rates = {"Policy/Learning Rate": rate, "Policy/Epsilon": epsilon, "Policy/Beta": beta}
        return metrics | rates | estimates.metrics

    def _minibatches(
        self, steps: _Steps, trajectory: Trajectory, random: np.random.Generator
    ) -> tuple[_Steps, np.ndarray, int]:
        """Random `steps` that fill whole minibatches, their schedule, and its rows in use."""
        size, length = self._sequences_per_minibatch, self.sequence_length
        rows, is_real = sequences(trajectory.terminated | trajectory.truncated, length)
        count, epochs = len(rows) // size, self.hyperparameters.num_epoch
        if self.setup.cluster.size > 1:  # Workers must agree on the number of minibatches.
            count = self.steps_per_update // (size * length)
        # Each new shape would be compiled, so a count that may vary gets arrays with room to spare.
        if count > self._minibatch_capacity:
            may_vary = length > 1 or self._minibatch_capacity > 0
            self._minibatch_capacity = 2 * count if may_vary else count
        kept = np.resize(random.permutation(len(rows)), self._minibatch_capacity * size)
        steps = take_rows(steps, rows[kept].ravel())
        if length > 1:
            steps = steps._replace(is_real=is_real[kept].ravel())
        chosen = shuffled_minibatches(count * size, count, size, epochs, random)
        schedule = chosen[..., None] * length + np.arange(length, dtype=np.int32)
        shape = (self._minibatch_capacity * epochs, size * length)
        return steps, np.resize(schedule, shape), len(chosen)

    def _standardized(self, advantages: np.ndarray) -> np.ndarray:
        """`advantages` with a mean of 0 and a standard deviation of 1, over all workers."""
        sum_over_workers = self.setup.cluster.sum
        count, total = sum_over_workers([len(advantages), advantages.sum(dtype=np.float64)])
        centred = advantages.astype(np.float64) - total / count
        spread = np.sqrt(sum_over_workers([np.square(centred).sum()])[0] / count)
        return (centred / spread if spread else centred).astype(np.float32)

    def _loss(
        self, steps: _Steps, seed: tf.Tensor, epsilon: tf.Tensor, beta: tf.Tensor
    ) -> tuple[tf.Tensor, Metrics]:
        is_real = steps.is_real if self.sequence_length > 1 else None
        hyper, mean = self.hyperparameters, functools.partial(_mean, is_real=is_real)
        scores = self._score(steps, is_real, seed)
        new, old = scores.log_probs, steps.log_probs
        if is_real is not None:  # A ratio that overflowed on padding would make the gradient NaN.
            new = tf.where(is_real[:, None], new, old)
        total_new, total_old = (tf.reduce_sum(x, -1, keepdims=True) for x in (new, old))
        if hyper.ratio == "total":
            new, old = total_new, total_old
        advantages = tf.broadcast_to(steps.advantages[..., None], new.shape)
        policy_loss = mean(losses.clipped_surrogate(new, old, advantages, epsilon))
        clipping = (steps.values, epsilon) if hyper.clip_value_loss else ()
        errors = losses.value_loss(scores.values, steps.targets, *clipping)
        value_losses = [mean(part) for part in tf.split(errors, len(self.critic_losses), axis=1)]
        value_loss = sum(map(tf.multiply, value_losses, self.critic_losses.values()))
        entropy = mean(scores.entropy)
        loss = policy_loss + hyper.value_coefficient * value_loss - beta * entropy

        kl = mean(losses.approximate_kl(total_new, total_old))
        is_clipped = tf.abs(tf.math.expm1(new - old)) > epsilon
        clip_fraction = mean(tf.cast(is_clipped, tf.float32))
        # ML-Agents reports the size of the policy loss. A huge KL is no reason to stop the run.
        metrics = [tf.minimum(kl, 1e30), clip_fraction, entropy, abs(policy_loss), *value_losses]
        tags = (*_TAGS, *self.critic_losses)
        return loss + self.policy.regularization_loss(), dict(zip(tags, metrics, strict=True))

    def _score(self, steps: _Steps, is_real: tf.Tensor | None, seed: tf.Tensor) -> _Scores:
        """Scores a minibatch, with the recurrent state carried along each of its sequences."""
        inputs = steps.inputs
        if is_real is not None:
            inputs = with_recomputed_states(
                self.policy, inputs, steps.actions, is_real, self.sequence_length
            )
        run = self.run_policy(inputs, steps.actions)
        draw = run.distribution.score_raw(steps.raw_actions)
        # An estimate of the entropy needs new noise for each row of each minibatch.
        count, (update, minibatch) = steps.advantages.shape[0], tf.unstack(tf.cast(seed, tf.int64))
        seeds = update * 2**31 + minibatch * count + tf.range(count, dtype=tf.int64)
        if self.hyperparameters.entropy == "total":
            entropy = entropy_of(run.distribution, seeds)
        else:
            entropy = _entropy_per_dimension(run.distribution, draw.sample, seeds)
        # A separate critic reads the stored state, so that it doesn't train the policy's memory.
        values = self._value_function(steps.members or steps.inputs, run)
        return _Scores(tf.cast(draw.log_prob_terms, tf.float32), entropy, values)


def _entropy_per_dimension(distribution: Distribution, action: Any, seeds: tf.Tensor) -> tf.Tensor:
    """ML-Agents' entropy [B]: branches are summed, and a continuous part's dimensions averaged."""
    if type(distribution) is Composite:  # A subclass may weigh its parts instead of adding them.
        keys = action if isinstance(action, Mapping) else range(len(action))
        return sum(_entropy_per_dimension(distribution[key], action[key], seeds) for key in keys)
    is_continuous = tf.is_tensor(action) and action.dtype.is_floating
    dimensions = action.shape[1:].num_elements() if is_continuous else 1
    return entropy_of(distribution, seeds) / dimensions


def _mean(values: tf.Tensor, is_real: tf.Tensor | None) -> tf.Tensor:
    """The mean of `values` [B, ...], without the rows that are padding."""
    if is_real is None:
        return tf.reduce_mean(values)
    rows = tf.reduce_mean(tf.reshape(values, [is_real.shape[0], -1]), axis=1)
    return tf.reduce_sum(tf.where(is_real, rows, 0.0)) / tf.reduce_sum(tf.cast(is_real, rows.dtype))
