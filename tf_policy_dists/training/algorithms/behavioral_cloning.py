"""Behavioural cloning beside an algorithm: gradient steps towards an expert's actions."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists import losses
from tf_policy_dists.model import graphs
from tf_policy_dists.model.contract import ModelRun
from tf_policy_dists.model.fit.dropped_rows import Cause, by_first_cause, report_dropped
from tf_policy_dists.model.fit.row_faults import scoring_off_bounds, total_log_prob, unusable_rows
from tf_policy_dists.spaces.description import describe_space
from tf_policy_dists.training.algorithms.algorithm import AlgorithmSetup
from tf_policy_dists.training.algorithms.recurrence import with_recomputed_states
from tf_policy_dists.training.data.trajectory import places_in_runs, sequences
from tf_policy_dists.training.demonstrations.loading import read_recording
from tf_policy_dists.training.demonstrations.matching import (
    require_unchanged_actions,
    steps_for,
)
from tf_policy_dists.training.gradients.compilation import score_rows
from tf_policy_dists.training.gradients.gradient_loop import GradientLoop, shuffled_minibatches
from tf_policy_dists.training.gradients.gradient_step import Adam, Metrics
from tf_policy_dists.training.settings.networks import Memory

logger = logging.getLogger(__name__)

LOSS = "Losses/Pretraining Loss"
# ML-Agents' number of epochs for an algorithm that has none of its own.
DEFAULT_EPOCHS = 3


class BehavioralCloning:
    """Minimises minus the log-prob of the expert's actions, with an optimizer of its own.

    A recurrent policy learns from sequences that start with zero state, each within one episode.
    As in ML-Agents, checkpoints don't hold the optimizer, so a resumed run may add or drop cloning.
    """

    def __init__(self, setup: AlgorithmSetup) -> None:
        self._policy, settings = setup.policy, setup.settings
        self._settings, hyper = settings.behavioral_cloning, settings.hyperparameters
        require_unchanged_actions(self._policy, "`behavioral_cloning`")
        self._first_rate = hyper.learning_rate * self._settings.strength
        self._epochs = self._settings.num_epoch or getattr(hyper, "num_epoch", DEFAULT_EPOCHS)

        recording = read_recording(self._settings.demo_path)
        expert = steps_for(recording, self._policy, describe_space(setup.action_space))
        steps = {"inputs": expert.inputs, "actions": expert.actions}
        *by_cause, is_kept = score_rows(self._fates)(steps).T
        dropped = dict(zip(Cause, by_cause, strict=True))
        counts = {cause: rows.sum() for cause, rows in dropped.items()}
        if notice := report_dropped(is_kept.sum(), counts, f"actions in {recording.source}"):
            logger.warning(notice)
        # A weight of 0 doesn't stop a NaN, so a usable row stands in for one that gives NaN, and
        # for the padding, which reads a further row.
        is_stand_in = np.append(dropped[Cause.NO_GRADIENT], True)
        rows = np.where(is_stand_in, is_kept.argmax(), np.arange(len(is_stand_in)))
        steps = tf.nest.map_structure(lambda x: x[rows], steps)
        steps["weights"] = np.append(is_kept, False).astype(np.float32)
        self._steps = tf.nest.map_structure(tf.constant, steps)

        batch_size, length = self._settings.batch_size or hyper.batch_size, 1
        if self._policy.contract.roles.states:
            length = (settings.network_settings.memory or Memory()).sequence_length
        is_last = np.roll(expert.starts_sequence, -1)
        longest = places_in_runs(is_last).max() + 1
        rows, is_real = sequences(is_last, min(length, batch_size, longest))
        self._sequences = np.where(is_real, rows, len(is_last)).astype(np.int32)
        count, length = self._sequences.shape
        per_batch = min(batch_size // length, count)
        self._minibatches = count // per_batch
        if limit := self._settings.samples_per_update:
            self._minibatches = min(self._minibatches, max(limit // (per_batch * length), 1))
        self._per_worker = max(per_batch // setup.cluster.size, 1)
        optimizer, trained = Adam(), [x for x in self._policy.model.weights if x.trainable]
        optimizer.build(trained)
        self._loop = GradientLoop(self._loss, optimizer, trained, setup)

    def update(self, step: int, random: np.random.Generator) -> dict[str, float]:
        """Makes `num_epoch` passes over the demonstrations, at the learning rate of `step`."""
        last_step = self._settings.steps
        rate = self._first_rate * (1 - step / last_step if last_step else 1)
        if rate <= 0:
            return {LOSS: 0.0}
        chosen = shuffled_minibatches(
            len(self._sequences), self._minibatches, self._per_worker, self._epochs, random
        )
        schedule = self._sequences[chosen].reshape(len(chosen), -1)
        return self._loop(self._steps, schedule, rate, random)

    def _fates(self, steps: Any) -> tf.Tensor:
        """Bool [B, causes + 1]: why each row is dropped, and last whether it is kept."""
        dropped, is_kept = by_first_cause(unusable_rows(self._run(steps)), tf.constant(True))
        return tf.stack([*dropped.values(), is_kept], -1)

    def _loss(self, steps: Any, seed: tf.Tensor) -> tuple[tf.Tensor, Metrics]:
        """The loss of a minibatch, which holds one sequence after another."""
        run, weights = self._run(steps, self._sequences.shape[1]), steps["weights"]
        log_probs = tf.cast(total_log_prob(run), tf.float32)
        total = tf.reduce_sum(weights * losses.cloning_loss(log_probs))
        loss = total / tf.maximum(tf.reduce_sum(weights), 1.0)
        return loss + self._policy.regularization_loss(), {LOSS: loss}

    def _run(self, steps: Any, length: int = 1) -> ModelRun:
        """Scores each action, in sequences of `length` that start with zero state."""
        policy, inputs, actions = self._policy, dict(steps["inputs"]), steps["actions"]
        count = graphs.batch_size(inputs)
        for name in policy.contract.roles.states:
            spec = policy.input_specs[name]
            inputs[name] = tf.zeros([count, *spec.shape[1:]], spec.dtype)
        inputs = with_recomputed_states(policy, inputs, actions, tf.ones([count], tf.bool), length)
        with scoring_off_bounds():
            return policy.contract.run(inputs, given_action=actions)
