"""Random network distillation (Burda et al. 2018): a reward for seeing something rare."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.gradients.gradient_step import Metrics
from tf_policy_dists.training.rewards.learned_signal import LearnedSignal, SignalInputs
from tf_policy_dists.training.rewards.reward_signal import SignalSetup

LOSS = "Losses/RND Loss"


class RndReward(LearnedSignal):
    """reward = |predictor(observation) - target(observation)|^2.

    The target keeps its random weights. The predictor learns to match it on the observations that
    the agent sees, so the reward fades as an observation becomes familiar.
    """

    ignores_termination = True

    def __init__(self, settings: Any, setup: SignalSetup) -> None:
        super().__init__(settings, setup)
        self._predictor, self._target = self.encoder(), self.encoder()
        target_weights = self._target.model.trainable_weights
        for weight in target_weights:
            weight.trainable = False
        self.prepare({"predictor": self._predictor.model.weights, "target": target_weights})

    def steps_of(self, trajectory: Trajectory) -> SignalInputs:
        return self.observations(trajectory.inputs)

    def score(self, steps: SignalInputs) -> tf.Tensor:
        return tf.reduce_sum(tf.square(self._predictor(steps) - self._target(steps)), -1)

    def loss(self, steps: SignalInputs, seed: tf.Tensor) -> tuple[tf.Tensor, Metrics]:
        loss = tf.reduce_mean(self.score(steps))
        return loss, {LOSS: loss}
