"""The intrinsic curiosity module (Pathak et al. 2017): a reward for a surprising outcome."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.gradients.gradient_step import Metrics
from tf_policy_dists.training.rewards.learned_signal import LearnedSignal, SignalInputs, built_dense
from tf_policy_dists.training.rewards.reward_signal import SignalSetup

# ML-Agents' constants.
HIDDEN_UNITS = 256
FORWARD_WEIGHT, INVERSE_WEIGHT = 2.0, 8.0

FORWARD_LOSS, INVERSE_LOSS = "Losses/Curiosity Forward Loss", "Losses/Curiosity Inverse Loss"


class CuriosityReward(LearnedSignal):
    """reward = |forward(features, action) - next features|^2 / 2, and at most 1 / strength.

    An inverse model predicts the action from the features before and after it. That keeps in the
    features what the agent can influence, and lets them drop the rest. The reward is 0 until the
    models have taken their first gradient step.
    """

    ignores_termination = True

    def __init__(self, settings: Any, setup: SignalSetup) -> None:
        super().__init__(settings, setup)
        self._encoder = self.encoder()
        self._actions = self.action_features
        features, actions = self._encoder.size, self._actions.size
        self._forward = _Perceptron(features + actions, features)
        self._inverse = _Perceptron(2 * features, actions)
        weights = {
            "encoder": self._encoder.model.weights,
            "forward": self._forward.weights,
            "inverse": self._inverse.weights,
        }
        self.prepare(weights)

    def steps_of(self, trajectory: Trajectory) -> SignalInputs:
        return {
            "before": self.observations(trajectory.inputs),
            "actions": trajectory.actions,
            "after": self.observations(trajectory.next_inputs),
        }

    def score(self, steps: SignalInputs) -> tf.Tensor:
        before, after = self._encoder(steps["before"]), self._encoder(steps["after"])
        surprise = self._surprise(before, steps["actions"], after)
        if self.strength:
            surprise = tf.minimum(surprise, 1 / abs(self.strength))
        return tf.where(self.optimizer.iterations > 0, surprise, 0.0)

    def loss(self, steps: SignalInputs, seed: tf.Tensor) -> tuple[tf.Tensor, Metrics]:
        before, after = self._encoder(steps["before"]), self._encoder(steps["after"])
        forward = tf.reduce_mean(self._surprise(before, steps["actions"], after))
        predicted = self._inverse(before, after)
        inverse = tf.reduce_mean(self._actions.prediction_loss(predicted, steps["actions"]))
        loss = FORWARD_WEIGHT * forward + INVERSE_WEIGHT * inverse
        return loss, {FORWARD_LOSS: forward, INVERSE_LOSS: inverse}

    def _surprise(self, before: tf.Tensor, actions: Any, after: tf.Tensor) -> tf.Tensor:
        predicted = self._forward(before, self._actions(actions))
        return tf.reduce_sum(tf.square(predicted - after), -1) / 2


class _Perceptron:
    """One hidden layer, on its arguments side by side."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self._hidden, self._output = (
            built_dense(inputs, HIDDEN_UNITS, "swish"),
            built_dense(HIDDEN_UNITS, outputs),
        )
        self.weights = [*self._hidden.weights, *self._output.weights]

    def __call__(self, *parts: tf.Tensor) -> tf.Tensor:
        return self._output(self._hidden(tf.concat(parts, -1)))
