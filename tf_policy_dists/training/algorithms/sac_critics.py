"""SAC's pair of critics, with or without memory.

Using a pair takes two calls. `read` turns a batch into what each critic knows at each step, and
`q_values` then scores any action from that. So a recurrent critic runs along its sequences only
once, for the stored actions and for the policy's new ones.
"""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_policy_dists.training.algorithms.algorithm import AlgorithmSetup
from tf_policy_dists.training.algorithms.critic import Critic
from tf_policy_dists.training.algorithms.off_policy import Batch
from tf_policy_dists.training.algorithms.recurrence import unroll
from tf_policy_dists.training.algorithms.sac_actions import ActionParts, CriticAction
from tf_policy_dists.training.networks.dense import dense
from tf_policy_dists.training.networks.policy_network import Tensors
from tf_policy_dists.training.networks.variable_names import name_variables
from tf_policy_dists.training.settings.networks import Memory

_NAMES = ("q1", "q2")


class TwinCritics:
    """Two critics that know only the present observation, and any stored recurrent state.

    Attributes:
        weights: The variables of both, by name.
    """

    def __init__(self, setup: AlgorithmSetup, parts: ActionParts) -> None:
        self._parts, per_entity = parts, parts.are_entities
        outputs = len(setup.reward_signals) if per_entity else _output_count(setup, parts)
        self._critics = [
            Critic(setup, name, outputs, parts.continuous_size, per_entity) for name in _NAMES
        ]
        self.weights = self._critics[0].weights | self._critics[1].weights

    def read(self, batch: Batch, taken: CriticAction) -> list[Any]:
        """What each critic knows when a step begins. `taken` are the batch's actions."""
        return self._readings(batch.inputs)

    def read_next(self, batch: Batch, taken: CriticAction) -> list[Any]:
        """What each critic knows after a step."""
        return self._readings(batch.next_inputs)

    def q_values(self, readings: list[Any], action: CriticAction) -> list[tf.Tensor]:
        """Each critic's Q [B, S], for S reward signals."""
        if action.continuous:
            pairs = zip(self._critics, readings, strict=True)
            readings = [
                critic(inputs, tf.concat(action.continuous, -1)) for critic, inputs in pairs
            ]
        return [self._parts.q_values(outputs, action) for outputs in readings]

    def _readings(self, inputs: Tensors) -> list[Any]:
        """The inputs, or if no part is continuous the critics' outputs, which score any action."""
        return [inputs if self._parts.continuous_size else x(inputs) for x in self._critics]


class RecurrentTwinCritics:
    """Like `TwinCritics`, but each has an LSTM of its own over observations and earlier actions.

    Critics don't run while the agent acts, so they have no stored state, and their LSTMs start
    each segment from zeros. They read the policy's stored state instead, which stands for the
    steps before the segment. The action to score joins after the LSTM, so it changes no history.

    Args:
        setup, parts: The algorithm's.
        length: The steps in a sequence.
    """

    def __init__(self, setup: AlgorithmSetup, parts: ActionParts, length: int) -> None:
        settings = setup.settings.network_settings
        self._parts, self._length, width = parts, length, settings.hidden_units
        self._units = (settings.memory or Memory()).memory_size // 2
        action_size = parts.continuous_size + sum(parts.branches)
        self._encoders = [Critic(setup, name, width, action_size) for name in _NAMES]
        self._cells = [keras.layers.LSTMCell(self._units) for _ in _NAMES]
        for cell in self._cells:
            cell.build((None, width))
        self._q_networks = []
        self.weights = {k: x for k, x in self._encoders[0].weights.items() if not x.trainable}
        for name, encoder, cell in zip(_NAMES, self._encoders, self._cells, strict=True):
            joined = keras.Input((width + self._units + parts.continuous_size,))
            hidden = dense(width, settings.activation)(joined)
            outputs = dense(_output_count(setup, parts))(hidden)
            self._q_networks.append(network := keras.Model(joined, outputs))
            weights = [x for x in encoder.weights.values() if x.trainable]
            weights += cell.trainable_weights + network.trainable_weights
            self.weights |= name_variables(f"critic/{name}", weights)

    def read(self, batch: Batch, taken: CriticAction) -> list[Any]:
        return _joined(*self._along_sequences(batch, taken))

    def read_next(self, batch: Batch, taken: CriticAction) -> list[Any]:
        _, states = self._along_sequences(batch, taken)
        encoded = self._encoded(batch.next_inputs, _as_vector(taken))
        return _joined(encoded, self._advance(encoded, states))

    def q_values(self, readings: list[Any], action: CriticAction) -> list[tf.Tensor]:
        outputs = [
            network(tf.concat([reading, *action.continuous], -1))
            for network, reading in zip(self._q_networks, readings, strict=True)
        ]
        return [self._parts.q_values(tf.cast(x, tf.float32), action) for x in outputs]

    def _along_sequences(self, batch: Batch, taken: CriticAction) -> tuple[list[Any], list[Any]]:
        """Each critic's encoding of each step, and its LSTM's state once it has read that step."""
        rolled = tf.roll(_as_vector(taken), 1, axis=0)
        encoded = self._encoded(batch.inputs, tf.where(batch.continues[:, None], rolled, 0.0))
        zeros = tf.zeros([batch.continues.shape[0], self._units], self._cells[0].compute_dtype)
        before = unroll(self._advance, encoded, [[zeros] * 2] * 2, batch.continues, self._length)
        return encoded, self._advance(encoded, before)

    def _encoded(self, inputs: Tensors, previous_actions: tf.Tensor) -> list[tf.Tensor]:
        return [encoder(inputs, previous_actions) for encoder in self._encoders]

    def _advance(self, encoded: list[tf.Tensor], states: list[Any]) -> list[Any]:
        steps = zip(self._cells, encoded, states, strict=True)
        return [list(cell(x, state)[1]) for cell, x, state in steps]


def _output_count(setup: AlgorithmSetup, parts: ActionParts) -> int:
    """For each reward signal, a value for each action of each branch, or else one value."""
    return len(setup.reward_signals) * (sum(parts.branches) or 1)


def _joined(encoded: list[tf.Tensor], states: list[Any]) -> list[tf.Tensor]:
    """Each critic's encoding of a step, beside the output of its LSTM."""
    pairs = zip(encoded, states, strict=True)
    return [tf.concat([x, tf.cast(state[0], x.dtype)], -1) for x, state in pairs]


def _as_vector(action: CriticAction) -> tf.Tensor:
    return tf.concat([*action.continuous, *action.weights], -1)
