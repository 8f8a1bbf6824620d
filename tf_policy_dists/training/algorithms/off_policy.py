"""What the algorithms that learn from a replay buffer share: the buffer, and the pace."""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_policy_dists import losses
from tf_policy_dists.training.algorithms.algorithm import Algorithm, Setup
from tf_policy_dists.training.data.replay_buffer import ReplayBuffer
from tf_policy_dists.training.data.sequence_buffer import SequenceBuffer
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.gradients.compilation import shared_program, xla_pays

# The last step of several agents can take a run past `max_steps`, so the buffer has this room.
OVERSHOOT_STEPS = 1024
# Calling XLA and renewing the actor's weights take milliseconds. So a compiled run waits for this
# many agent steps, and then takes their gradient steps in one call.
GATHERED_STEPS = 8


class Batch(NamedTuple):
    """B replayed steps as tensors, for S reward signals.

    The rates are tensors too, so that runs which differ in them share one compiled program.

    Attributes:
        inputs, actions, raw_actions, next_inputs: As in a `Trajectory`.
        rewards: Float32 [B, S], from the signals as they are now, times their `strength`.
        terminated: Bool [B, S]: where a signal's next value is 0.
        continues: Bool [B]: whether a step follows the row before it in its episode. A recurrent
            policy gets sequences of `sequence_length` rows, end to end. For others it is all False.
        seeds: Int64 [B], for draws. They are new in each batch.
        gammas: [S], each signal's discount.
        learning_rate, tau: Scalars, from the hyperparameters.
    """

    inputs: Any
    actions: Any
    raw_actions: Any
    next_inputs: Any
    rewards: Any
    terminated: Any
    continues: Any
    seeds: Any
    gammas: Any
    learning_rate: Any
    tau: Any

    def q_targets(self, next_values: tf.Tensor) -> tf.Tensor:
        """reward + gamma * `next_values`, or only the reward at a termination. It has no gradient.

        Args:
            next_values: [B, S], for each signal's own return. Or [B], for the return of the sum of
                all signals' rewards, with the first signal's discount and endings.
        """
        if next_values.shape.rank == 1:
            rewards = tf.reduce_sum(self.rewards, 1)
            return losses.q_targets(rewards, next_values, self.terminated[:, 0], self.gammas[0])
        columns = (tf.unstack(x, axis=-1) for x in (self.rewards, next_values, self.terminated))
        by_signal = zip(*columns, tf.unstack(self.gammas), strict=True)
        return tf.stack([losses.q_targets(*arguments) for arguments in by_signal], 1)


class OffPolicyAlgorithm(Algorithm):
    """An algorithm that learns from a replay buffer. A subclass writes `gradient_step`.

    It takes one step for every `steps_per_update` agent steps, once the buffer holds
    `buffer_init_steps` and a whole batch. Register it with `OffPolicyHyperparameters`, or a
    subclass. Checkpoints hold the buffer, as `save_replay_buffer` says. Under XLA, `update` waits
    for 8 agent steps, and takes their gradient steps together.
    """

    is_on_policy = False
    steps_per_update = 1

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        hyper, max_steps = self.hyperparameters, setup.settings.max_steps
        capacity = min(hyper.buffer_size, max_steps + min(max_steps, OVERSHOOT_STEPS))
        self._buffer = ReplayBuffer(capacity)
        if states := self.policy.contract.roles.states:
            self.sequence_length = self.sequence_length_within(hyper.batch_size)
            self._buffer = SequenceBuffer(capacity, self.sequence_length, states)
        self.replay_buffer = self._buffer if hyper.save_replay_buffer else None
        self._steps_owed = 0.0
        in_xla = self.uses_xla and xla_pays(setup.settings, self.policy.model)
        batches = min(math.ceil(GATHERED_STEPS / hyper.steps_per_update), GATHERED_STEPS)
        self._batches_per_call = batches if in_xla else 1
        self._learn = shared_program(self._gradient_steps, in_xla)

    @abc.abstractmethod
    def gradient_step(self, batch: Batch) -> Mapping[str, tf.Tensor]:
        """Learns from one batch, and returns scalar metrics by TensorBoard tag.

        It is traced once, without AutoGraph: branch with `tf.cond`, and count in a variable.
        """

    def update(
        self, trajectory: Trajectory, step: int, random: np.random.Generator
    ) -> dict[str, float]:
        """Stores the new steps, and takes any gradient steps. The metrics are the last one's."""
        hyper = self.hyperparameters
        self._buffer.add(trajectory)
        wanted = min(max(hyper.buffer_init_steps, hyper.batch_size), hyper.buffer_size)
        if len(self._buffer) < wanted:
            return {}
        self._steps_owed += trajectory.size
        due, self._steps_owed = divmod(self._steps_owed, hyper.steps_per_update)
        metrics: dict[str, float] = {}
        for done in range(0, int(due), self._batches_per_call):
            count = np.int32(min(due - done, self._batches_per_call))
            values = self._learn(self._sample(step, random), count).numpy().tolist()
            metrics = dict(zip(self._tags, values, strict=True))
        if self._batches_per_call > 1:
            # The last call comes at `max_steps`, so that the run takes every gradient step.
            steps_left = self.setup.settings.max_steps - step
            self.steps_per_update = max(min(GATHERED_STEPS, steps_left), 1)
        return metrics

    def buffer_bytes(self, step_bytes: int) -> int:
        hyper = self.hyperparameters
        copies = 2 if hyper.save_replay_buffer else 1
        steps = min(hyper.buffer_size, self.setup.settings.max_steps)
        return (copies * steps + self._batches_per_call * hyper.batch_size) * step_bytes

    def replayed(self, count: int, random: np.random.Generator) -> Trajectory:
        return self._buffer.sample(count, random)

    def _sample(self, step: int, random: np.random.Generator) -> Batch:
        """The NumPy arrays of one call's batches, end to end."""
        signals, length = self.setup.reward_signals, self.sequence_length
        count = self._batches_per_call * (self.hyperparameters.batch_size // length)
        if isinstance(self._buffer, SequenceBuffer):
            steps, continues = self._buffer.sample_sequences(count, random)
        else:
            steps, continues = self._buffer.sample(count, random), np.zeros(count, bool)
        return Batch(
            steps.inputs,
            steps.actions,
            steps.raw_actions,
            steps.next_inputs,
            self.rewards_of(steps).astype(np.float32),
            np.stack([signal.terminated(steps) for signal in signals], axis=1),
            continues,
            random.integers(2**52) + np.arange(steps.size),
            np.array([signal.gamma for signal in signals], np.float32),
            np.float32(self.learning_rate(step)),
            np.float32(self.hyperparameters.tau),
        )

    def _gradient_steps(self, batches: Batch, count: tf.Tensor) -> tf.Tensor:
        """Learns from the first `count` batches. Returns the last one's metrics, as in `_tags`."""
        most = self._batches_per_call
        if most == 1:
            return self._stacked_metrics(batches)
        *by_row, gammas, learning_rate, tau = batches
        by_batch = tf.nest.map_structure(lambda x: tf.reshape(x, [most, -1, *x.shape[1:]]), by_row)

        def step(index: tf.Tensor, metrics: tf.TensorArray) -> tuple:
            rows = tf.nest.map_structure(lambda x: x[index], by_batch)
            batch = Batch._make([*rows, gammas, learning_rate, tau])
            return index + 1, metrics.write(index, self._stacked_metrics(batch))

        start = (0, tf.TensorArray(tf.float32, most))
        _, metrics = tf.while_loop(
            lambda index, _: index < count, step, start, parallel_iterations=1
        )
        return metrics.read(count - 1)

    def _stacked_metrics(self, batch: Batch) -> tf.Tensor:
        """Takes a gradient step. Its metrics come as one tensor, in the order of `_tags`."""
        metrics = {**self.gradient_step(batch), "Policy/Learning Rate": batch.learning_rate}
        self._tags = list(metrics)
        return tf.stack([tf.cast(x, tf.float32) for x in metrics.values()])
