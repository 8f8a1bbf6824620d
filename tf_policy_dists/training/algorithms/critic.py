"""A network that values observations, and perhaps actions."""

from __future__ import annotations

import tensorflow as tf

from tf_policy_dists.training.algorithms.algorithm import AlgorithmSetup
from tf_policy_dists.training.networks.policy_network import Tensors
from tf_policy_dists.training.networks.variable_names import name_variables


class Critic:
    """A new network by the behaviour's `network_settings`, which shares the policy's normalisers.

    It reads the observations and any recurrent state among the policy's inputs.

    Args:
        setup: The algorithm's.
        name: Tells the critics of one algorithm apart, such as "q1". A lone one needs none.
        outputs: How many values it gives for each row.
        action_size: The width of the action that it reads; 0 for none.
        per_entity: Whether it gives `outputs` values for each of the N entities that `points_at`
            names, as [B, outputs * N]. Reordering the entities reorders their values.

    Attributes:
        weights: Its variables by name, for `build_optimizer` and `make_target`.
    """

    def __init__(
        self,
        setup: AlgorithmSetup,
        name: str | None = None,
        outputs: int = 1,
        action_size: int = 0,
        per_entity: bool = False,
    ) -> None:
        self._input_names = list(setup.policy.input_specs)
        self._model = setup.builder.critic(setup.policy, outputs, action_size, per_entity)
        # The weights that aren't trainable are the normalisers', which all critics share.
        shared = self._model.weights if name is None else self._model.non_trainable_weights
        self.weights = name_variables("critic", shared)
        if name is not None:
            self.weights |= name_variables(f"critic/{name}", self._model.trainable_weights)

    def __call__(self, inputs: Tensors, action: tf.Tensor | None = None) -> tf.Tensor:
        """Float32 [B, outputs], for a trajectory's `inputs` and any `action` [B, action_size]."""
        arguments = [inputs[name] for name in self._input_names]
        return tf.cast(self._model(arguments + ([] if action is None else [action])), tf.float32)
