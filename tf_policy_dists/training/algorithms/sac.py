"""Soft actor-critic (Haarnoja et al. 2018) for continuous, discrete and hybrid actions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists import losses
from tf_policy_dists.training.algorithms.algorithm import Algorithm, Setup
from tf_policy_dists.training.algorithms.recurrence import with_recomputed_states
from tf_policy_dists.training.algorithms.sac_actions import ActionParts
from tf_policy_dists.training.algorithms.sac_critics import (
    Readings,
    RecurrentTwinCritics,
    Replayed,
    TwinCritics,
)
from tf_policy_dists.training.compilation import shared_program
from tf_policy_dists.training.data.replay_buffer import ReplayBuffer
from tf_policy_dists.training.data.sequence_buffer import SequenceBuffer
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.gradient_loop import gradients_of
from tf_policy_dists.training.networks.policy_network import Tensors
from tf_policy_dists.training.networks.variable_names import (
    Variables,
    name_optimizer_variables,
    name_variables,
    trainable,
)

# Updating the normalisers is slow beside one step, so they take this many steps at a time.
NORMALIZER_BATCH = 128
# The room that the buffer has for steps beyond `max_steps`.
OVERSHOOT_STEPS = 1024


class _Batch(NamedTuple):
    """What a gradient step needs. `rewards` and `terminated` have a column for each signal.

    `rates` are the learning rate, tau, and each signal's gamma. As arguments, they let runs that
    differ in them share one compiled program.
    """

    inputs: Any
    actions: Any
    raw_actions: Any
    rewards: Any
    next_inputs: Any
    terminated: Any
    continues: Any
    rates: Any
    seed: Any


class Sac(Algorithm):
    """Two critics, and one learned entropy coefficient per branch and per continuous part.

    A recurrent policy learns from sequences, each of which starts from the state that was stored.
    """

    is_on_policy = False
    supports_memory = True
    steps_per_update = 1

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.require_density()
        hyper = self.hyperparameters
        self._signals = setup.reward_signals
        self._parts = parts = ActionParts(self.policy, setup.action_space)
        make_critics: Callable[[], TwinCritics] = functools.partial(TwinCritics, setup, parts)
        # The last step of several agents can take a run past `max_steps`.
        max_steps = setup.settings.max_steps
        capacity = min(hyper.buffer_size, max_steps + min(max_steps, OVERSHOOT_STEPS))
        self._buffer = ReplayBuffer(capacity)
        if states := self.policy.contract.roles.states:
            length = self.sequence_length = self.sequence_length_within(hyper.batch_size)
            make_critics = functools.partial(RecurrentTwinCritics, setup, parts, length)
            self._buffer = SequenceBuffer(capacity, length, states)
        self._critics, self._targets = make_critics(), make_critics()
        self._critic_variables = self._critics.trained_variables("critic")
        self._target_variables = self._targets.trained_variables("target")
        for target, variable in self._targets_and_sources():
            target.assign(variable)

        self._log_coefficients = keras.Variable(
            np.full(len(parts.is_branch), np.log(hyper.init_entcoef)), dtype="float32"
        )
        self._policy_variables = name_variables("policy", self.policy.model.weights)
        self._policy_variables["entropy/log_coefficients"] = self._log_coefficients
        self._trained = self._critic_variables | trainable(self._policy_variables)
        self._optimizer = keras.optimizers.Adam()
        self._optimizer.build(list(self._trained.values()))

        self.replay_buffer = self._buffer if hyper.save_replay_buffer else None
        self._inputs_to_normalize: list[dict[str, np.ndarray]] = []
        self._steps_owed = 0.0
        self._compiled_step: Any = None

    def variables(self) -> Variables:
        return {
            **self._policy_variables,
            **self._critics.shared_variables("critic"),
            **self._critic_variables,
            **self._target_variables,
            **name_optimizer_variables(self._optimizer, self._trained),
        }

    def update(
        self, trajectory: Trajectory, step: int, random: np.random.Generator
    ) -> dict[str, float]:
        hyper = self.hyperparameters
        self._buffer.add(trajectory)
        self._update_normalizers(trajectory)
        if len(self._buffer) < min(
            max(hyper.buffer_init_steps, hyper.batch_size), hyper.buffer_size
        ):
            return {}
        self._steps_owed += trajectory.size
        metrics: dict[str, float] = {}
        while self._steps_owed >= hyper.steps_per_update:
            self._steps_owed -= hyper.steps_per_update
            metrics = self._learn(self.learning_rate(step), random)
        return metrics

    def buffer_bytes(self, step_bytes: int) -> int:
        hyper = self.hyperparameters
        copies = 2 if hyper.save_replay_buffer else 1
        steps = min(hyper.buffer_size, self.setup.settings.max_steps)
        return (copies * steps + hyper.batch_size) * step_bytes

    def replayed(self, count: int, random: np.random.Generator) -> Trajectory:
        return self._buffer.sample(count, random)

    def _update_normalizers(self, trajectory: Trajectory) -> None:
        builder, waiting = self.setup.builder, self._inputs_to_normalize
        if not builder.normalizers:
            return
        waiting.append({name: trajectory.inputs[name] for name in builder.normalizers})
        name = next(iter(builder.normalizers))
        if sum(len(inputs[name]) for inputs in waiting) >= NORMALIZER_BATCH:
            joined = {name: np.concatenate([x[name] for x in waiting]) for name in waiting[0]}
            builder.update_normalizers(joined, self.setup.cluster.sum)
            waiting.clear()

    def _learn(self, rate: float, random: np.random.Generator) -> dict[str, float]:
        """Takes one gradient step on a new sample from the buffer."""
        size = self.hyperparameters.batch_size
        continues: Any = ()  # Not None, which `tf.nest` would count as an array.
        if isinstance(self._buffer, SequenceBuffer):
            sample, continues = self._buffer.sample_sequences(size // self.sequence_length, random)
        else:
            sample = self._buffer.sample(size, random)
        rewards = [signal.rewards(sample) * signal.strength for signal in self._signals]
        gammas = [signal.gamma for signal in self._signals]
        batch = _Batch(
            sample.inputs,
            sample.actions,
            sample.raw_actions,
            np.stack(rewards, axis=1),
            sample.next_inputs,
            np.stack([signal.terminated(sample) for signal in self._signals], axis=1),
            continues,
            np.array([rate, self.hyperparameters.tau, *gammas], np.float32),
            random.integers(2**52),
        )
        tensors = [tf.constant(array) for array in tf.nest.flatten(batch)]
        if self._compiled_step is None:
            # A concrete function of flat tensors is much quicker to call.
            step = shared_program(
                lambda *flat: self._gradient_step(tf.nest.pack_sequence_as(batch, flat)),
                self.uses_xla,
            )
            self._compiled_step = step.get_concrete_function(*tensors)
        metrics = self._compiled_step(*tensors).numpy().tolist()
        return dict(zip(self._tags, metrics, strict=True)) | {"Policy/Learning Rate": rate}

    def _gradient_step(self, batch: _Batch) -> tf.Tensor:
        """Updates the critics, the policy, the coefficients and the targets. Returns metrics."""
        size = batch.rewards.shape[0]
        seeds = batch.seed + tf.range(size, dtype=tf.int64)
        coefficients = tf.exp(self._log_coefficients)
        learning_rate, tau = batch.rates[0], batch.rates[1]

        taken = self._parts.stored(batch.actions, batch.raw_actions)
        steps = Replayed(batch.inputs, taken, batch.next_inputs, batch.continues)
        with tf.GradientTape() as policy_tape:
            inputs, next_inputs = self._policy_inputs(batch)

        next_readings = self._targets.read_next(steps)
        targets = self._q_targets(batch, next_inputs, next_readings, coefficients, seeds + size)
        with tf.GradientTape() as tape:
            readings = self._critics.read(steps)
            q1_loss, q2_loss = (
                tf.reduce_mean(losses.sac_critic_loss(q_values, targets))
                for q_values in self._critics.q_values(readings, taken)
            )
            critic_loss = q1_loss + q2_loss
        gradients = gradients_of(critic_loss, self._critic_variables.values(), tape)

        with policy_tape:
            q_pairs, entropies, target_entropies = self._evaluate_policy(
                inputs, self._critics, readings, seeds
            )
            signal_losses = [
                tf.reduce_mean(losses.sac_policy_loss(pair, entropies, coefficients))
                for pair in q_pairs
            ]
            policy_loss = tf.reduce_mean(signal_losses) + self.policy.regularization_loss()
            loss = policy_loss + tf.reduce_mean(
                losses.entropy_coefficient_loss(self._log_coefficients, entropies, target_entropies)
            )
        gradients += gradients_of(loss, trainable(self._policy_variables).values(), policy_tape)

        self._optimizer.learning_rate.assign(learning_rate)
        # Without XLA, TensorFlow's graph optimiser loses the order of reads and writes here, and
        # one loss could read weights that the other loss's gradient has already changed.
        with tf.control_dependencies(gradients):
            self._optimizer.apply(gradients, list(self._trained.values()))
        for target, variable in self._targets_and_sources():
            target.assign_add(tf.cast(tau, target.dtype) * (variable - target))

        metrics = {
            "Losses/Policy Loss": policy_loss,
            "Losses/Q1 Loss": q1_loss,
            "Losses/Q2 Loss": q2_loss,
            "Losses/Value Loss": critic_loss / 2,
            "Losses/Gradient Norm": tf.cast(tf.linalg.global_norm(gradients), tf.float32),
            "Policy/Entropy": tf.reduce_mean(tf.reduce_sum(entropies, -1)),
        }
        for signal, signal_loss in zip(self._signals, signal_losses, strict=True):
            metrics[f"Policy/{signal.name} Value"] = -signal_loss
        is_branch = self._parts.is_branch
        for kind, is_of_kind in (("Discrete", is_branch), ("Continuous", ~is_branch)):
            if is_of_kind.any():
                mean = tf.reduce_mean(tf.gather(coefficients, np.flatnonzero(is_of_kind)))
                metrics[f"Policy/{kind} Entropy Coeff"] = mean
        self._tags = list(metrics)
        return tf.stack(list(metrics.values()))

    def _policy_inputs(self, batch: _Batch) -> tuple[Tensors, Tensors]:
        """The inputs before and after each step, with the state that the present weights give."""
        if not self.policy.contract.roles.states:
            return batch.inputs, batch.next_inputs
        inputs = with_recomputed_states(
            self.policy, batch.inputs, batch.actions, batch.continues, self.sequence_length
        )
        next_states = self.policy.contract.run(inputs, given_action=batch.actions).next_states
        return inputs, batch.next_inputs | next_states

    def _q_targets(
        self,
        batch: _Batch,
        next_inputs: Tensors,
        next_readings: Readings,
        coefficients: tf.Tensor,
        seeds: tf.Tensor,
    ) -> tf.Tensor:
        """What the critics should give for the stored actions, [B, S]."""
        q_pairs, entropies, _ = self._evaluate_policy(
            next_inputs, self._targets, next_readings, seeds
        )
        rewards, gammas = tf.cast(batch.rewards, tf.float32), tf.unstack(batch.rates[2:])
        targets = [
            losses.q_targets(
                rewards[:, column],
                losses.soft_value(pair, entropies, coefficients),
                batch.terminated[:, column],
                gamma,
            )
            for column, (gamma, pair) in enumerate(zip(gammas, q_pairs, strict=True))
        ]
        return tf.stack(targets, axis=1)

    def _evaluate_policy(
        self, inputs: Tensors, critics: TwinCritics, readings: Readings, seeds: tf.Tensor
    ) -> tuple[list[list[tf.Tensor]], tf.Tensor, tf.Tensor]:
        """For a new action: [Q1, Q2] of each signal, the entropies [B, P] and their targets."""
        distribution = self.policy.contract.run(inputs, deterministic=True).distribution
        action, entropies, target_entropies = self._parts.sampled(distribution, seeds)
        q1, q2 = (tf.unstack(q, axis=1) for q in critics.q_values(readings, action))
        return [list(pair) for pair in zip(q1, q2, strict=True)], entropies, target_entropies

    def _targets_and_sources(self) -> list[tuple[keras.Variable, keras.Variable]]:
        targets, sources = self._target_variables.values(), self._critic_variables.values()
        return list(zip(targets, sources, strict=True))
