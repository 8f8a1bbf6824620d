"""SAC's pair of critics, with or without memory.

Using a pair takes two calls. `read` turns a batch into what each critic knows at each step, and
`q_values` then scores any action from that. So a recurrent critic runs along its sequences only
once, for the stored actions and for the policy's new ones.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_policy_dists.training.algorithms.algorithm import Setup
from tf_policy_dists.training.algorithms.recurrence import unroll
from tf_policy_dists.training.algorithms.sac_actions import ActionParts, CriticAction
from tf_policy_dists.training.networks.builder import dense
from tf_policy_dists.training.networks.policy_network import Tensors
from tf_policy_dists.training.networks.variable_names import Variables, name_variables
from tf_policy_dists.training.settings.networks import Memory

# For each critic, the arguments of its Q network that come before the action.
Readings = list[list[tf.Tensor]]


class Replayed(NamedTuple):
    """Steps from the replay buffer, as the critics read them.

    Attributes:
        inputs, next_inputs: As in a `Trajectory`, with the recurrent state that was stored.
        actions: The actions that were taken.
        continues: Whether each step continues the row before it. Only a recurrent pair reads it.
    """

    inputs: Tensors
    actions: CriticAction
    next_inputs: Tensors
    continues: Any


class TwinCritics:
    """Two critics that know only the present observation."""

    def __init__(self, setup: Setup, parts: ActionParts) -> None:
        self._setup, self._parts = setup, parts
        self._outputs = len(setup.reward_signals) * (sum(parts.branches) or 1)
        self._q_networks = [self._q_network() for _ in range(2)]

    def trained_variables(self, group: str) -> Variables:
        """The trainable weights, named "`group`/q1/..." and "`group`/q2/..."."""
        variables: Variables = {}
        for index in range(2):
            weights = [x for layer in self._layers(index) for x in layer.trainable_variables]
            variables |= name_variables(f"{group}/q{index + 1}", weights)
        return variables

    def shared_variables(self, group: str) -> Variables:
        """The statistics of the observation normalisers, which all critics share."""
        return name_variables(group, self._layers(0)[0].non_trainable_weights)

    def read(self, steps: Replayed) -> Readings:
        """What each critic knows when a step begins."""
        return [self._in_order(steps.inputs)] * 2

    def read_next(self, steps: Replayed) -> Readings:
        """What each critic knows after a step."""
        return [self._in_order(steps.next_inputs)] * 2

    def q_values(self, readings: Readings, action: CriticAction) -> list[tf.Tensor]:
        """Each critic's Q [B, S], for S reward signals."""
        continuous = [tf.concat(action.continuous, -1)] if action.continuous else []
        outputs = [
            tf.cast(network([*reading, *continuous]), tf.float32)
            for network, reading in zip(self._q_networks, readings, strict=True)
        ]
        return [self._parts.q_values(output, action) for output in outputs]

    def _q_network(self) -> keras.Model:
        setup = self._setup
        return setup.builder.critic(setup.policy, self._outputs, self._parts.continuous_size)

    def _layers(self, index: int) -> list[keras.Layer]:
        """The parts of critic number `index`. The first one reads the observation."""
        return [self._q_networks[index]]

    def _in_order(self, inputs: Tensors) -> list[tf.Tensor]:
        return [inputs[name] for name in self._setup.policy.input_specs]


class RecurrentTwinCritics(TwinCritics):
    """Two critics, each with an LSTM of its own over observations and earlier actions.

    Critics don't run while the agent acts, so they have no stored state, and their LSTMs start
    each segment from zeros. They read the policy's stored state instead, which stands for the
    steps before the segment. The action to score joins after the LSTM, so it changes no history.

    Args:
        setup, parts: The algorithm's.
        length: The steps in a sequence.
    """

    def __init__(self, setup: Setup, parts: ActionParts, length: int) -> None:
        self._length, self._network_settings = length, setup.settings.network_settings
        self._width = self._network_settings.hidden_units
        self._units = (self._network_settings.memory or Memory()).memory_size // 2
        action_size = parts.continuous_size + sum(parts.branches)
        self._encoders = [
            setup.builder.critic(setup.policy, self._width, action_size) for _ in range(2)
        ]
        self._cells = [keras.layers.LSTMCell(self._units) for _ in range(2)]
        for cell in self._cells:
            cell.build((None, self._width))
        super().__init__(setup, parts)

    def read(self, steps: Replayed) -> Readings:
        encoded, states = self._along_sequences(steps)
        return [[x, state[0]] for x, state in zip(encoded, states, strict=True)]

    def read_next(self, steps: Replayed) -> Readings:
        _, states = self._along_sequences(steps)
        encoded = self._encoded(steps.next_inputs, _as_vector(steps.actions))
        states = self._advance(encoded, states)
        return [[x, state[0]] for x, state in zip(encoded, states, strict=True)]

    def _along_sequences(self, steps: Replayed) -> tuple[list[tf.Tensor], list[Any]]:
        """Each critic's encoding of each step, and its LSTM's state once it has read that step."""
        rolled = tf.roll(_as_vector(steps.actions), 1, axis=0)
        encoded = self._encoded(steps.inputs, tf.where(steps.continues[:, None], rolled, 0.0))
        zeros = [[tf.zeros([x.shape[0], self._units], x.dtype)] * 2 for x in encoded]
        before = unroll(self._advance, encoded, zeros, steps.continues, self._length)
        return encoded, self._advance(encoded, before)

    def _encoded(self, inputs: Tensors, previous_actions: tf.Tensor) -> list[tf.Tensor]:
        return [encoder([*self._in_order(inputs), previous_actions]) for encoder in self._encoders]

    def _advance(self, encoded: list[tf.Tensor], states: list[Any]) -> list[Any]:
        steps = zip(self._cells, encoded, states, strict=True)
        return [list(cell(x, state)[1]) for cell, x, state in steps]

    def _q_network(self) -> keras.Model:
        sizes = (self._width, self._units, self._parts.continuous_size)
        inputs = [keras.Input((size,)) for size in sizes if size]
        x = keras.layers.Concatenate()(inputs)
        hidden = dense(self._width, self._network_settings.activation)(x)
        return keras.Model(inputs, dense(self._outputs)(hidden))

    def _layers(self, index: int) -> list[keras.Layer]:
        return [self._encoders[index], self._cells[index], self._q_networks[index]]


def _as_vector(action: CriticAction) -> tf.Tensor:
    return tf.concat([*action.continuous, *action.weights], -1)
