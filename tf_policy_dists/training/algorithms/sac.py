"""Soft actor-critic (Haarnoja et al. 2018) for continuous, discrete and hybrid actions."""

from __future__ import annotations

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists import losses
from tf_policy_dists.training.algorithms.algorithm import AlgorithmSetup
from tf_policy_dists.training.algorithms.off_policy import Batch, OffPolicyAlgorithm
from tf_policy_dists.training.algorithms.recurrence import with_recomputed_states
from tf_policy_dists.training.algorithms.sac_actions import ActionParts
from tf_policy_dists.training.algorithms.sac_critics import RecurrentTwinCritics, TwinCritics
from tf_policy_dists.training.gradients.gradient_step import Adam
from tf_policy_dists.training.networks.policy_network import Tensors
from tf_policy_dists.training.networks.variable_names import trainable


class Sac(OffPolicyAlgorithm):
    """Two critics, and one learned entropy coefficient per branch and per continuous part.

    A recurrent policy learns from sequences, each of which starts from the state that was stored.
    """

    supports_memory = True

    def __init__(self, setup: AlgorithmSetup) -> None:
        super().__init__(setup)
        self.require_density()
        points = setup.settings.network_settings.points_at is not None
        self._parts = parts = ActionParts(self.policy, setup.action_space, points)
        # With `points_at`, critics give a value for each entity, and have no LSTM of their own.
        self._critics = (
            RecurrentTwinCritics(setup, parts, self.sequence_length)
            if self.policy.contract.roles.states and not points
            else TwinCritics(setup, parts)
        )
        self._target = self.make_target(self._critics.weights)
        start = np.full(len(parts.is_branch), np.log(self.hyperparameters.init_entcoef))
        name = "entropy/log_coefficients"
        self._log_coefficients = self.add_variable(name, start)
        self._optimizer = Adam()
        self.build_optimizer(
            self._optimizer, self._critics.weights | {name: self._log_coefficients}
        )

    def gradient_step(self, batch: Batch) -> dict[str, tf.Tensor]:
        """Updates the critics, the policy and the coefficients on one loss, then the targets."""
        critics, parts = self._critics, self._parts
        coefficients = tf.exp(self._log_coefficients)
        taken = parts.stored(batch.actions, batch.raw_actions)
        with tf.GradientTape() as tape:
            inputs, next_inputs = self._policy_inputs(batch)
            with tape.stop_recording():
                distribution = self.run_policy(next_inputs).distribution
                action, entropies, _ = parts.sampled(distribution, batch.seeds + 2**52)
                with self._target.in_use():
                    pairs = _by_signal(critics.q_values(critics.read_next(batch, taken), action))
                next_values = [losses.soft_value(x, entropies, coefficients) for x in pairs]
                targets = batch.q_targets(tf.stack(next_values, 1))

            readings = critics.read(batch, taken)
            q1_loss, q2_loss = (
                tf.reduce_mean(losses.sac_critic_loss(q_values, targets))
                for q_values in critics.q_values(readings, taken)
            )

            distribution = self.run_policy(inputs).distribution
            action, entropies, target_entropies = parts.sampled(distribution, batch.seeds)
            # The policy's loss must not train the critics.
            constants = [(x, tf.stop_gradient(x)) for x in trainable(critics.weights).values()]
            with keras.StatelessScope(constants):
                readings = tf.nest.map_structure(tf.stop_gradient, readings)
                pairs = _by_signal(critics.q_values(readings, action))
            signal_losses = [
                tf.reduce_mean(losses.sac_policy_loss(x, entropies, coefficients)) for x in pairs
            ]
            policy_loss = tf.reduce_mean(signal_losses) + self.policy.regularization_loss()
            coefficient_loss = tf.reduce_mean(
                losses.entropy_coefficient_loss(self._log_coefficients, entropies, target_entropies)
            )
            loss = q1_loss + q2_loss + policy_loss + coefficient_loss
        gradient_norm = self.minimize(self._optimizer, loss, tape, batch.learning_rate)
        self._target.follow(batch.tau)

        metrics = {
            "Losses/Policy Loss": policy_loss,
            "Losses/Q1 Loss": q1_loss,
            "Losses/Q2 Loss": q2_loss,
            "Losses/Value Loss": (q1_loss + q2_loss) / 2,
            "Losses/Gradient Norm": gradient_norm,
            "Policy/Entropy": tf.reduce_mean(tf.reduce_sum(entropies, -1)),
        }
        for signal, signal_loss in zip(self.setup.reward_signals, signal_losses, strict=True):
            metrics[f"Policy/{signal.name} Value"] = -signal_loss
        for kind, is_of_kind in (("Discrete", parts.is_branch), ("Continuous", ~parts.is_branch)):
            if is_of_kind.any():
                mean = tf.reduce_mean(tf.gather(coefficients, np.flatnonzero(is_of_kind)))
                metrics[f"Policy/{kind} Entropy Coeff"] = mean
        return metrics

    def _policy_inputs(self, batch: Batch) -> tuple[Tensors, Tensors]:
        """The inputs before and after each step, with the state that the present weights give."""
        if not self.policy.contract.roles.states:
            return batch.inputs, batch.next_inputs
        inputs = with_recomputed_states(
            self.policy, batch.inputs, batch.actions, batch.continues, self.sequence_length
        )
        return inputs, batch.next_inputs | self.run_policy(inputs, batch.actions).next_states


def _by_signal(q_values: list[tf.Tensor]) -> list[list[tf.Tensor]]:
    """[Q1, Q2] for each reward signal, from each critic's Q [B, S]."""
    return [list(pair) for pair in zip(*(tf.unstack(q, axis=1) for q in q_values), strict=True)]
