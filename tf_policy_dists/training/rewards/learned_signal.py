"""What the reward signals that have networks share: training, scoring and checkpoints."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.layers.activations import activation_named
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.gradients.compilation import score_rows
from tf_policy_dists.training.gradients.gradient_loop import GradientLoop
from tf_policy_dists.training.gradients.gradient_step import Adam, Metrics
from tf_policy_dists.training.gradients.weights import Weights, named
from tf_policy_dists.training.rewards.action_features import ActionFeatures
from tf_policy_dists.training.rewards.reward_signal import RewardSignal, SignalSetup

# The arrays or tensors [T, ...] that a signal reads, nested under names of its choice.
SignalInputs = dict[str, Any]


class LearnedSignal(RewardSignal):
    """A signal whose networks train on the policy's steps.

    A subclass's constructor builds its networks, and then calls `prepare`. The networks have the
    signal's own `network_settings` and normalisers, and never read masks or recurrent state.

    Attributes:
        updates_normalizers: Whether the trainer adds the policy's steps to those normalisers.
        optimizer: The Adam that `prepare` makes.
    """

    updates_normalizers = True

    def __init__(self, settings: Any, setup: SignalSetup) -> None:
        super().__init__(settings, setup)
        self.builder = setup.builder.with_settings(settings.network_settings)
        self._scorer = score_rows(self.score)

    @abc.abstractmethod
    def steps_of(self, trajectory: Trajectory) -> SignalInputs:
        """The parts of `trajectory` that `score` and `loss` read."""

    @abc.abstractmethod
    def score(self, steps: SignalInputs) -> tf.Tensor:
        """The reward of each step, [B]."""

    @abc.abstractmethod
    def loss(self, steps: SignalInputs, seed: tf.Tensor) -> tuple[tf.Tensor, Metrics]:
        """The loss of a minibatch, and metrics by tag. `seed` is for stateless random ops."""

    def after_step(self, metrics: Metrics) -> None:
        """Called after each gradient step, with the metrics' means over all workers."""

    def prepare(self, weights: Weights) -> None:
        """Declares the weights of each built network, as in `{"encoder": model.weights}`.

        Checkpoints hold them all, and Adam trains those that are trainable. Call it once.
        """
        name, self.optimizer = self.name.lower(), Adam()
        variables = named(weights, f"rewards/{name}/")
        trained = self.setup.saved.build_optimizer(self.optimizer, variables, name)
        self.gradient_loop = GradientLoop(
            self.loss, self.optimizer, trained, self.setup, after_step=self.after_step
        )

    def rewards(self, trajectory: Trajectory) -> np.ndarray:
        return self._scorer(self.steps_of(trajectory))

    @property
    def action_features(self) -> ActionFeatures:
        """A function from actions to floats [B, `action_features.size`], as for an `Algorithm`."""
        return self.setup.action_features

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


def built_dense(inputs: int, units: int, activation: str | None = None, gain: float = 1.0) -> Any:
    """A built float32 layer, whose weights have the standard deviation gain / sqrt(inputs)."""
    initializer = keras.initializers.VarianceScaling(gain**2)
    layer = keras.layers.Dense(
        units, activation_named(activation), kernel_initializer=initializer, dtype="float32"
    )
    layer.build((None, inputs))
    return layer
