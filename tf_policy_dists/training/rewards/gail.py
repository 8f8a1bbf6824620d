"""Generative adversarial imitation (Ho and Ermon 2016): a reward for resembling an expert."""

from __future__ import annotations

import math
from typing import Any

import gymnasium
import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.distributions.continuous.gaussian import Gaussian
from tf_policy_dists.spaces.description import describe_space
from tf_policy_dists.specs.action_spaces import ArraySpace
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.demonstrations.loading import read_recording
from tf_policy_dists.training.demonstrations.matching import (
    ExpertSteps,
    require_unchanged_actions,
    steps_for,
)
from tf_policy_dists.training.gradients.gradient_step import Metrics
from tf_policy_dists.training.rewards.learned_signal import LearnedSignal, SignalInputs, built_dense
from tf_policy_dists.training.rewards.reward_signal import SignalSetup

# ML-Agents' constants.
MAX_REWARD = -math.log(1e-7)
GRADIENT_PENALTY = 10.0
CODE_SIZE, TARGET_KL, BETA_RATE = 128, 0.5, 5e-4

# An ending counts as at most this many steps, so that its reward is finite for a gamma of 1.
MAX_ENDING_STEPS = 1000
# An ending's logit is this share of its last step's, plus a learned offset. With few demonstrations
# D rejects every step, and a share of 1 would then make no ending better than loitering.
ENDING_SHARE = 0.5
# The offset is one weight, so at the networks' learning rate it would move too slowly.
ENDING_SPEED = 30.0

LOSS, PENALTY = "Losses/GAIL Loss", "Policy/GAIL Grad Mag Loss"
POLICY_ESTIMATE, EXPERT_ESTIMATE = "Policy/GAIL Policy Estimate", "Policy/GAIL Expert Estimate"
KL_LOSS, BETA = "Losses/GAIL KL Loss", "Policy/GAIL Beta"


class GailReward(LearnedSignal):
    """reward = -log(2 (1 - D)), where the discriminator D is the chance that a step is expert.

    The reward is 0 where D can't tell. A terminated episode stays in an absorbing state for ever
    (Kostrikov et al. 2019), so its last step also earns the discounted sum of that state's rewards.
    D judges that state by the step that led there, and by who ends more often. So the agent is
    paid for ending as the expert does. A judge with weights of its own would memorise the few
    endings that were demonstrated.

    D reads the observation and, with `use_actions`, the action and whether the episode ended. With
    `use_vail`, D reads them through a noisy code that carries little information (Peng et al.
    2018), which keeps it from winning too easily.
    """

    # As in ML-Agents, the normalisers hold the expert's statistics.
    updates_normalizers = False

    def __init__(self, settings: Any, setup: SignalSetup) -> None:
        super().__init__(settings, setup)
        policy = setup.policy
        self._actions = None
        if settings.use_actions:
            require_unchanged_actions(policy, "GAIL's `use_actions`")
            self._actions = self.action_features
        recording = read_recording(settings.demo_path)
        expert = steps_for(recording, policy, describe_space(setup.action_space))
        self._expert = tf.nest.map_structure(tf.constant, self.steps_of(expert))
        self._expert_size = recording.size

        self._boxes = {
            name: space
            for name, space in policy.spaces.items()
            if isinstance(space, gymnasium.spaces.Box)
        }
        self._indices = {
            name: ArraySpace(describe_space(space))
            for name, space in policy.spaces.items()
            if name not in self._boxes
        }
        _, extra = self._inputs(tf.nest.map_structure(lambda x: x[:1], self._expert))
        self._encoder = self.encoder(list(self._boxes), sum(part.shape[-1] for part in extra))
        self._bottleneck = _Bottleneck(self._encoder.size) if settings.use_vail else None
        features = CODE_SIZE if self._bottleneck else self._encoder.size
        self._logit = built_dense(features, 1, gain=0.2)
        self._ending = keras.Variable(0.0, dtype="float32", name="offset")
        weights = {
            "encoder": self._encoder.model.weights,
            "logit": self._logit.weights,
            "ending": [self._ending],
        }
        if self._bottleneck:
            weights["bottleneck"] = self._bottleneck.weights
        self.prepare(weights)
        # Every worker holds all of the demonstrations, so there is nothing to sum.
        self.builder.update_normalizers(expert.inputs, np.asarray)

    def steps_of(self, trajectory: Trajectory | ExpertSteps) -> SignalInputs:
        steps = {
            "observations": self.observations(trajectory.inputs),
            "terminated": trajectory.terminated,
        }
        if self._actions is None:
            return steps
        return steps | {"actions": trajectory.actions, "ends_episode": trajectory.ends_episode}

    def score(self, steps: SignalInputs) -> tf.Tensor:
        logits, _ = self._discriminate(self._inputs(steps), seed=None)
        rewards = tf.minimum(tf.nn.softplus(logits), MAX_REWARD) - math.log(2)
        step, ending = tf.unstack(rewards, axis=1)
        ending_steps = self.gamma / max(1 - self.gamma, 1 / MAX_ENDING_STEPS)
        return step + tf.where(steps["terminated"], ending_steps * ending, 0.0)

    def loss(self, steps: SignalInputs, seed: tf.Tensor) -> tuple[tf.Tensor, Metrics]:
        seeds = tf.unstack(tf.random.split(seed, 5))
        count = tf.nest.flatten(steps)[0].shape[0]
        rows = tf.random.stateless_uniform([count], seeds[0], 0, self._expert_size, tf.int32)
        expert_steps = tf.nest.map_structure(lambda x: tf.gather(x, rows), self._expert)
        policy, expert = self._inputs(steps), self._inputs(expert_steps)

        policy_logits, policy_kl = self._discriminate(policy, seeds[1])
        expert_logits, expert_kl = self._discriminate(expert, seeds[2])
        metrics = {
            LOSS: _cross_entropy(-policy_logits, steps)
            + _cross_entropy(expert_logits, expert_steps),
            PENALTY: GRADIENT_PENALTY * self._gradient_penalty(policy, expert, *seeds[3:]),
            POLICY_ESTIMATE: tf.reduce_mean(tf.sigmoid(policy_logits[:, 0])),
            EXPERT_ESTIMATE: tf.reduce_mean(tf.sigmoid(expert_logits[:, 0])),
        }
        loss = metrics[LOSS] + metrics[PENALTY]
        if self._bottleneck:
            metrics[KL_LOSS] = tf.reduce_mean(policy_kl + expert_kl)
            metrics[BETA] = tf.convert_to_tensor(self._bottleneck.beta)
            loss += metrics[BETA] * (metrics[KL_LOSS] - TARGET_KL)
        return loss, metrics

    def after_step(self, metrics: Metrics) -> None:
        if self._bottleneck:
            beta = metrics[BETA] + BETA_RATE * (metrics[KL_LOSS] - TARGET_KL)
            self._bottleneck.beta.assign(tf.maximum(beta, 0.0))

    def _inputs(self, steps: SignalInputs) -> tuple[dict[str, tf.Tensor], list[tf.Tensor]]:
        """The Box observations, and a list of all else as one vector, or an empty list.

        All are floats in units of about 1, so that steps can be blended for the gradient penalty.
        """
        observations, others = steps["observations"], []
        boxes = {x: tf.cast(observations[x], tf.float32) * self._scale(x) for x in self._boxes}
        for name, members in self._indices.items():
            indices = tf.reshape(tf.cast(observations[name], tf.int64), [-1, members.size])
            one_hot = self.builder.one_hot(indices - members.low, members.branches)
            others.append(tf.cast(one_hot, tf.float32))
        if self._actions is not None:
            others.append(self._actions(steps["actions"]))
            others.append(tf.cast(steps["ends_episode"], tf.float32)[:, None])
        return boxes, [tf.concat(others, -1)] if others else []

    def _scale(self, name: str) -> Any:
        return self.builder.image_scale(name, self._boxes[name])

    def _discriminate(self, inputs: Any, seed: tf.Tensor | None) -> tuple[tf.Tensor, Any]:
        """D's logits [B, 2], for the step and for an ending after it, and VAIL's KL [B] or None.

        With no seed, there is no noise.
        """
        boxes, extra = inputs
        features = self._encoder({x: box / self._scale(x) for x, box in boxes.items()}, *extra)
        kl = None
        if self._bottleneck:
            features, kl = self._bottleneck(features, seed)
        step = self._logit(features)
        return tf.concat([step, ENDING_SHARE * step + ENDING_SPEED * self._ending], axis=1), kl

    def _gradient_penalty(
        self, policy: Any, expert: Any, blend_seed: tf.Tensor, noise_seed: tf.Tensor
    ) -> tf.Tensor:
        """The mean of max(|gradient of D| - 1, 0)^2, at random blends of policy and expert steps.

        A slope below 1 is free (Petzka et al. 2018). ML-Agents penalises it too, which tilts D even
        where the policy and the expert agree, and can teach the opposite of the demonstrations.
        """
        pairs = list(zip(tf.nest.flatten(policy), tf.nest.flatten(expert), strict=True))
        seeds = tf.unstack(tf.random.split(blend_seed, len(pairs)))
        blends = [
            ours + tf.random.stateless_uniform(ours.shape, seed) * (theirs - ours)
            for (ours, theirs), seed in zip(pairs, seeds, strict=True)
        ]
        with tf.GradientTape() as tape:
            tape.watch(blends)
            logits, _ = self._discriminate(tf.nest.pack_sequence_as(policy, blends), noise_seed)
            estimates = tf.sigmoid(logits[:, 0])
        squares = [
            tf.reduce_sum(tf.square(tf.reshape(gradient, [gradient.shape[0], -1])), -1)
            for gradient in tape.gradient(estimates, blends)
        ]
        return tf.reduce_mean(tf.square(tf.sqrt(tf.maximum(tf.add_n(squares), 1.0)) - 1))


def _cross_entropy(logits: tf.Tensor, steps: SignalInputs) -> tf.Tensor:
    """The mean of -log sigmoid(`logits` [B, 2]) over steps. An ending counts if it happened."""
    step, ending = tf.unstack(tf.nn.softplus(-logits), axis=1)
    return tf.reduce_mean(step + tf.where(steps["terminated"], ending, 0.0))


class _Bottleneck:
    """VAIL's code: a Gaussian around the features. `beta` weighs its KL from a unit Gaussian."""

    def __init__(self, inputs: int) -> None:
        self._mean = built_dense(inputs, CODE_SIZE, gain=0.1)
        self._log_sigma = keras.Variable(np.zeros(CODE_SIZE), dtype="float32", name="log_sigma")
        self.beta = keras.Variable(0.0, dtype="float32", trainable=False, name="beta")
        self.weights = [*self._mean.weights, self._log_sigma, self.beta]

    def __call__(self, features: tf.Tensor, seed: tf.Tensor | None) -> tuple[tf.Tensor, Any]:
        mean, log_sigma = self._mean(features), tf.convert_to_tensor(self._log_sigma)
        if seed is None:
            return mean, None
        code = mean + tf.exp(log_sigma) * tf.random.stateless_normal(mean.shape, seed)
        return code, Gaussian(mean, log_sigma).kl(Gaussian(tf.zeros_like(mean), 0.0))
