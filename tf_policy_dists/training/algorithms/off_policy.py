"""What the algorithms that learn from a replay buffer share: the buffer, and the pace."""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_policy_dists import losses
from tf_policy_dists.training.algorithms.algorithm import (
    Algorithm,
    AlgorithmSetup,
    sequence_length_within,
)
from tf_policy_dists.training.data.replay_buffer import ReplayBuffer
from tf_policy_dists.training.data.sequence_buffer import SequenceBuffer
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.gradients.gradient_loop import MinibatchLoop
from tf_policy_dists.training.gradients.gradient_step import Metrics, scalar_metrics

# The last step of several agents can take a run past `max_steps`, so the buffer has this room.
OVERSHOOT_STEPS = 1024
# Calling XLA and renewing the actor's weights take milliseconds. So a compiled run waits for this
# many agent steps, and then takes their gradient steps in one call.
GATHERED_STEPS = 8
# Storing steps has a cost for each call, so up to this many wait while no gradient step is due.
MAX_WAITING_STEPS = 32

_PACE_IS_A_HYPERPARAMETER = (
    "An OffPolicyAlgorithm can't set the attribute `steps_per_update`. Its pace is the key "
    "`steps_per_update` under `hyperparameters`: change that, or its default."
)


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
        if not next_values.shape.is_compatible_with(self.rewards.shape):
            raise ValueError(
                f"`next_values` must have the shape {self.rewards.shape}, with a column for each "
                f"reward signal, not {next_values.shape}. For one value of their sum, take [:, 0]."
            )
        columns = (tf.unstack(x, axis=-1) for x in (self.rewards, next_values, self.terminated))
        by_signal = zip(*columns, tf.unstack(self.gammas), strict=True)
        return tf.stack([losses.q_targets(*arguments) for arguments in by_signal], 1)


class OffPolicyAlgorithm(Algorithm):
    """An algorithm that learns from a replay buffer. A subclass writes `gradient_step`.

    It takes one gradient step for every `hyperparameters.steps_per_update` agent steps, once the
    buffer holds `buffer_init_steps` and a whole batch. Register it with `OffPolicyHyperparameters`,
    or a subclass. Checkpoints hold the buffer, as `save_replay_buffer` says. Under XLA, `update`
    waits for 8 agent steps, and takes their gradient steps together. It runs on one worker only.
    """

    is_on_policy = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.supports_workers:
            raise TypeError(
                f"{cls.__name__} can't set `supports_workers`: each worker's number of gradient "
                "steps would follow its own steps, and the workers would hang. Derive it from "
                "Algorithm, and take the same number in every `update`."
            )
        if cls.steps_per_update is not OffPolicyAlgorithm.steps_per_update:
            raise TypeError(_PACE_IS_A_HYPERPARAMETER)

    def __init__(self, setup: AlgorithmSetup) -> None:
        super().__init__(setup)
        hyper, max_steps = self.hyperparameters, setup.settings.max_steps
        capacity = min(hyper.buffer_size, max_steps + min(max_steps, OVERSHOOT_STEPS))
        self._buffer = ReplayBuffer(capacity)
        if states := self.policy.contract.roles.states:
            self.sequence_length = sequence_length_within(setup, hyper.batch_size)
            self._buffer = SequenceBuffer(capacity, self.sequence_length, states)
        self.replay_buffer = self._buffer if hyper.save_replay_buffer else None
        self._steps_owed, self._steps_to_wait = 0.0, 1
        self._batches_per_call = batches_per_call(setup)
        self._minibatch_loop = MinibatchLoop(self._step_on, setup.cluster, setup.in_xla)

    @property
    def steps_per_update(self) -> int:
        """How many new steps the next `update` waits for. It follows from the hyperparameters."""
        return self._steps_to_wait

    @steps_per_update.setter
    def steps_per_update(self, _: int) -> None:
        raise AttributeError(_PACE_IS_A_HYPERPARAMETER)

    @abc.abstractmethod
    def gradient_step(self, batch: Batch) -> Mapping[str, tf.Tensor]:
        """Learns from one batch, and returns scalar metrics by TensorBoard tag.

        It is traced once, without AutoGraph: branch with `tf.cond`, and count in a variable.
        """

    def update(
        self, trajectory: Trajectory, step: int, random: np.random.Generator
    ) -> dict[str, float]:
        """Stores the new steps, and takes any gradient steps. Returns the latest metrics."""
        hyper, metrics = self.hyperparameters, dict[str, float]()
        self._buffer.add(trajectory)
        wanted = min(max(hyper.buffer_init_steps, hyper.batch_size), hyper.buffer_size)
        if len(self._buffer) < wanted:
            # Half of what is missing, so that learning starts at the step that fills the buffer.
            wait = (wanted - len(self._buffer)) // 2
        else:
            due, self._steps_owed = divmod(
                self._steps_owed + trajectory.size, hyper.steps_per_update
            )
            for done in range(0, int(due), self._batches_per_call):
                metrics = self._learn(min(int(due) - done, self._batches_per_call), step, random)
            wait = math.ceil(hyper.steps_per_update - self._steps_owed)
            if self._batches_per_call > 1:
                wait = GATHERED_STEPS
        # The last call comes at `max_steps`, so that the run stores and learns from every step.
        steps_left = self.setup.settings.max_steps - step
        self._steps_to_wait = max(min(wait, MAX_WAITING_STEPS, steps_left), 1)
        return metrics

    def _learn(self, batches: int, step: int, random: np.random.Generator) -> dict[str, float]:
        """Takes a gradient step on each of `batches` new batches, in one compiled call."""
        signals, most = self.setup.reward_signals, self._batches_per_call
        # Every call gets the most batches, so that it has the same shapes.
        count = most * (self.hyperparameters.batch_size // self.sequence_length)
        if isinstance(self._buffer, SequenceBuffer):
            steps, continues = self._buffer.sample_sequences(count, random)
        else:
            steps, continues = self._buffer.sample(count, random), np.zeros(count, bool)
        by_row = (
            steps.inputs,
            steps.actions,
            steps.raw_actions,
            steps.next_inputs,
            self.rewards_of(steps).astype(np.float32),
            np.stack([signal.terminated(steps) for signal in signals], axis=1),
            continues,
            random.integers(2**52) + np.arange(steps.size),
        )
        rate, gammas = self.learning_rate(step), [signal.gamma for signal in signals]
        rates = np.array([*gammas, rate, self.hyperparameters.tau], np.float32)
        schedule = np.arange(steps.size, dtype=np.int32).reshape(most, -1)
        metrics = self._minibatch_loop(by_row, schedule, batches, rates)
        return metrics | {"Policy/Learning Rate": rate}

    def _step_on(self, by_row: Any, index: tf.Tensor, rates: tf.Tensor) -> tuple[Metrics, bool]:
        *gammas, learning_rate, tau = tf.unstack(rates)
        metrics = self.gradient_step(Batch._make([*by_row, tf.stack(gammas), learning_rate, tau]))
        return scalar_metrics(metrics, f"{type(self).__name__}.gradient_step"), True


def batches_per_call(setup: AlgorithmSetup) -> int:
    """The most gradient steps that an `OffPolicyAlgorithm` takes in one compiled call."""
    batches = math.ceil(GATHERED_STEPS / setup.settings.hyperparameters.steps_per_update)
    return min(batches, GATHERED_STEPS) if setup.in_xla else 1


def replayed(algorithm: OffPolicyAlgorithm, random: np.random.Generator) -> Trajectory:
    """A batch of independent past steps, from which the algorithm's reward signals learn."""
    return algorithm._buffer.sample(algorithm.hyperparameters.batch_size, random)
