"""What the reward signals that have networks share: training, scoring and checkpoints."""

from __future__ import annotations

import abc
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.layers.activations import activation_named
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.gradients.gradient_loop import GradientLoop, Metrics, RowScorer
from tf_policy_dists.training.networks.variable_names import Variables, name_variables, trainable
from tf_policy_dists.training.rewards.action_features import ActionFeatures
from tf_policy_dists.training.rewards.reward_signal import RewardSignal, SignalSetup

# The arrays or tensors [T, ...] that a signal reads, nested under names of its choice.
Steps = dict[str, Any]


class LearnedSignal(RewardSignal):
    """A signal whose networks train on the policy's steps.

    A subclass's constructor builds its networks, and then calls `prepare`. The networks have the
    signal's own `network_settings` and normalisers, and never read masks or recurrent state.
    """

    def __init__(self, settings: Any, setup: SignalSetup) -> None:
        super().__init__(settings, setup)
        self.builder = setup.builder.with_settings(settings.network_settings)
        self._scorer = RowScorer(self.score)

    @abc.abstractmethod
    def steps_of(self, trajectory: Trajectory) -> Steps:
        """The parts of `trajectory` that `score` and `loss` read."""

    @abc.abstractmethod
    def score(self, steps: Steps) -> tf.Tensor:
        """The reward of each step, [B]."""

    @abc.abstractmethod
    def loss(self, steps: Steps, seed: tf.Tensor) -> tuple[tf.Tensor, Metrics]:
        """The loss of a minibatch, and metrics by tag. `seed` is for stateless random ops."""

    def after_step(self, metrics: Metrics) -> None:
        """Called after each gradient step, with the metrics' means over all workers."""

    def prepare(self, weights: Mapping[str, Sequence[keras.Variable]], tags: Sequence[str]) -> None:
        """Declares the variables of each network by its name, and the tags that `loss` gives.

        Checkpoints hold them all, and Adam trains those that are trainable.
        """
        self._weights: Variables = {}
        for network, variables in weights.items():
            self._weights |= name_variables(f"rewards/{self.name.lower()}/{network}", variables)
        cluster, jit_compile = self.setup.cluster, self.setup.jit_compile
        self.loop = GradientLoop(
            self.loss, tags, trainable(self._weights), cluster, jit_compile, self.after_step
        )

    def rewards(self, trajectory: Trajectory) -> np.ndarray:
        return self._scorer(self.steps_of(trajectory))

    def observe(self, trajectory: Trajectory) -> None:
        """Adds new steps to the normalisers' statistics."""
        self.builder.update_normalizers(trajectory.inputs, self.setup.cluster.sum)

    def learn(
        self, trajectory: Trajectory, schedule: np.ndarray, random: np.random.Generator
    ) -> dict[str, float]:
        """Takes a gradient step for each row of `schedule` [M, B], and returns metrics by tag."""
        return self.loop(self.steps_of(trajectory), schedule, self.settings.learning_rate, random)

    def variables(self) -> Variables:
        optimizer = self.loop.optimizer_variables(self.name.lower())
        return super().variables() | self._weights | optimizer

    @functools.cached_property
    def action_features(self) -> ActionFeatures:
        """A function from actions to floats [B, `action_features.size`], as for an `Algorithm`."""
        setup = self.setup
        return ActionFeatures(setup.policy, setup.action_space, setup.builder.design.pads_one_hots)

    def encoder(self, names: Sequence[str] | None = None, extra_size: int = 0) -> Encoder:
        """A new network that reads the observations `names`, by default all of them.

        Returns:
            A function from `observations`, and with `extra_size` also from floats [B, extra_size],
            to features [B, size]. It has the attributes `size` and `model`, a Keras model.
        """
        policy = self.setup.policy
        names = list(policy.spaces) if names is None else names
        inputs = {
            name: keras.Input(policy.input_specs[name].shape[1:], dtype="float32") for name in names
        }
        extra = [keras.Input((extra_size,), dtype="float32")] if extra_size else []
        features = self.builder.features(policy, inputs, extra)
        return Encoder(keras.Model([*inputs.values(), *extra], features), names)


class Encoder:
    """Turns observations by input name, and any further numbers [B, E], into features [B, size]."""

    def __init__(self, model: keras.Model, names: Sequence[str]) -> None:
        self.model, self._names = model, names
        self.size: int = model.outputs[0].shape[-1]

    def __call__(self, observations: Mapping[str, Any], *extra: tf.Tensor) -> tf.Tensor:
        inputs = [tf.cast(observations[name], tf.float32) for name in self._names]
        return tf.cast(self.model([*inputs, *extra]), tf.float32)


def dense(inputs: int, units: int, activation: str | None = None, gain: float = 1.0) -> Any:
    """A built float32 layer, whose weights have the standard deviation gain / sqrt(inputs)."""
    initializer = keras.initializers.VarianceScaling(gain**2)
    layer = keras.layers.Dense(
        units, activation_named(activation), kernel_initializer=initializer, dtype="float32"
    )
    layer.build((None, inputs))
    return layer
