"""POCA's critic, which attends to the members of a group, however many there are."""

from __future__ import annotations

import math

import keras
import tensorflow as tf

from tf_policy_dists.training.networks.attention import HEADS, Entities, SelfAttention
from tf_policy_dists.training.networks.builder import NetworkBuilder
from tf_policy_dists.training.networks.dense import dense
from tf_policy_dists.training.networks.policy_network import PolicyNetwork, Tensors


class GroupCritic:
    """Gives a group's value, and the counterfactual baseline of its first member.

    The value reads each member's observation and recurrent state. The baseline also reads the
    actions of all members but the first. The two share every layer but a member's embedding, and
    neither depends on the order of the other members, or on the padding.

    Args:
        builder: The builder of the behaviour's networks.
        policy: Says which inputs are observations and which are state.
        action_size: A, the number of features of an action.
        outputs: S, the number of reward signals.

    Attributes:
        weights: Every variable, with the statistics of the observation normalisers.
    """

    def __init__(
        self, builder: NetworkBuilder, policy: PolicyNetwork, action_size: int, outputs: int
    ) -> None:
        settings = builder.settings
        self._names = list(policy.input_specs)
        self._width = width = HEADS * math.ceil(settings.hidden_units / HEADS)
        self._encoder = builder.encoder(policy)
        size = self._encoder.outputs[0].shape[-1]
        self._embed, self._embed_with_action = (dense(width, settings.activation) for _ in range(2))
        self._embed.build((None, size))
        self._embed_with_action.build((None, size + action_size))
        self._attention = SelfAttention(width)
        for layer in self._attention.layers:
            layer.build((None, width))
        summary = keras.Input((width + 1,))
        self._top = keras.Model(summary, dense(outputs)(builder.hidden_layers(summary)))
        embeddings = [self._embed, self._embed_with_action]
        parts = [self._encoder, *embeddings, *self._attention.layers, self._top]
        self.weights = [variable for part in parts for variable in part.weights]

    def values(self, inputs: Tensors, is_present: tf.Tensor) -> tf.Tensor:
        """The values [B, S] of groups, from the `inputs` and flags of members, [B, M, ...]."""
        embedded = self._by_member(self._embed(self._encoded(inputs)), is_present)
        return self._summarised(embedded, is_present)

    def values_and_baselines(
        self, inputs: Tensors, actions: tf.Tensor, is_present: tf.Tensor
    ) -> tf.Tensor:
        """[B, 2 * S]: the values, then the baselines. `actions` are features [B * M, A]."""
        encoded = self._encoded(inputs)
        observed = self._by_member(self._embed(encoded), is_present)
        with_actions = tf.concat([encoded, tf.cast(actions, encoded.dtype)], 1)
        acted = self._by_member(self._embed_with_action(with_actions), is_present)
        counterfactual = tf.concat([observed[:, :1], acted[:, 1:]], 1)
        # Values and baselines go through as one batch, which halves the operations.
        both = self._summarised(
            tf.concat([observed, counterfactual], 0), tf.tile(is_present, [2, 1])
        )
        return tf.concat(tf.split(both, 2), 1)

    def _encoded(self, inputs: Tensors) -> tf.Tensor:
        return self._encoder([member_rows(inputs[name]) for name in self._names])

    def _by_member(self, rows: tf.Tensor, is_present: tf.Tensor) -> tf.Tensor:
        return tf.reshape(rows, [-1, is_present.shape[1], self._width])

    def _summarised(self, members: tf.Tensor, is_present: tf.Tensor) -> tf.Tensor:
        flags = tf.cast(is_present, members.dtype)[..., None]
        # A mean over the members doesn't say how many they are.
        log_size = tf.math.log(tf.reduce_sum(flags, 1))
        summary = tf.concat([self._attention(Entities(members, flags)).mean(), log_size], 1)
        return tf.cast(self._top(summary), tf.float32)


def member_rows(by_member: tf.Tensor) -> tf.Tensor:
    """[B, M, ...] as [B * M, ...]."""
    return tf.reshape(by_member, [-1, *by_member.shape[2:]])
