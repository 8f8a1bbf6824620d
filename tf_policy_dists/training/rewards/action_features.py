"""Turns an action of any head into numbers that a network can read or predict."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
import tensorflow as tf

from tf_policy_dists.spaces.description import describe_space
from tf_policy_dists.specs.action_spaces import ArraySpace, Space, has_open_sizes, subspaces
from tf_policy_dists.training.networks.policy_network import PolicyNetwork


class ActionFeatures:
    """One-hot rows for a discrete part; for a continuous part, its value on the scale -1 to 1.

    Of a OneOf, the alternatives that weren't chosen are zeros.

    Args:
        policy: The policy whose actions are read.
        action_space: The environment's.
        pads_one_hots: Whether every branch of a part is as wide as the largest.

    Attributes:
        size: The number of features, F.
    """

    def __init__(
        self, policy: PolicyNetwork, action_space: gymnasium.Space, pads_one_hots: bool
    ) -> None:
        self._pads_one_hots = pads_one_hots
        self._space = policy.contract.action_space
        if has_open_sizes(self._space):  # The environment knows how many candidates or units.
            self._space = describe_space(action_space)
        zeros = tf.nest.map_structure(
            lambda spec: tf.zeros([1, *spec.shape[1:]], spec.dtype), policy.action_specs
        )
        self._sizes = [part.shape.num_elements() for part in self._parts(self._space, zeros)]
        self.size: int = sum(self._sizes)

    def __call__(self, actions: Any) -> tf.Tensor:
        """The features [B, F] of the heads' samples."""
        parts = zip(self._parts(self._space, actions), self._sizes, strict=True)
        return tf.concat([tf.reshape(part, [-1, size]) for part, size in parts], -1)

    def prediction_loss(self, predicted: tf.Tensor, actions: Any) -> tf.Tensor:
        """[B]: the squared error of continuous parts, plus the cross-entropy of discrete ones.

        `predicted` is [B, F], and holds logits where the features are one-hot.
        """
        losses = []
        guesses = tf.split(predicted, self._sizes, -1)
        for part, flat in zip(self._parts(self._space, actions), guesses, strict=True):
            guess = tf.reshape(flat, [-1, *part.shape[1:]])
            if part.shape.rank == 2:
                losses.append(tf.reduce_sum(tf.square(guess - part), -1))
            else:
                losses.append(-tf.reduce_sum(part * tf.nn.log_softmax(guess), [1, 2]))
        return tf.add_n(losses)

    def _parts(self, space: Space, action: Any) -> list[tf.Tensor]:
        """[B, A] for each continuous part, and [B, branches, size] for branches of one size."""
        if space["type"] == "OneOf":
            index, alternatives = action
            choice = tf.one_hot(tf.reshape(index, [-1, 1]), len(alternatives))
            return [choice] + [
                part * tf.reshape(choice[:, 0, number], [-1] + [1] * (part.shape.rank - 1))
                for number, alternative in subspaces(space).items()
                for part in self._parts(alternative, alternatives[number])
            ]
        if inner := subspaces(space):
            return [part for key in inner for part in self._parts(inner[key], action[key])]
        members = ArraySpace(space)
        if members.branches:
            indices = tf.reshape(tf.cast(action, tf.int64), [-1, members.size]) - members.low
            sizes = np.array(members.branches)
            if self._pads_one_hots:
                sizes[:] = sizes.max()
            return [
                tf.one_hot(tf.gather(indices, np.flatnonzero(sizes == size), axis=1), size)
                for size in np.unique(sizes).tolist()
            ]
        centre, radius = members.centre_and_radius
        values = tf.reshape(tf.cast(action, tf.float64), [-1, members.size])
        return [tf.cast((values - centre) / radius, tf.float32)]
