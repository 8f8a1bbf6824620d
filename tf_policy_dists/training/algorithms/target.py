"""Target networks, as a second set of weights for the same layers."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_policy_dists.training.networks.variable_names import Variables, trainable


class Target:
    """A copy of trainable weights that trails them. `Algorithm.make_target` makes one.

    It has no layers of its own, so it copies any model. Normalisers and head settings, such as
    `epsilon`, aren't trainable, so the target shares them with the original.

    Attributes:
        weights: The copies, by their names in a checkpoint.
    """

    def __init__(self, weights: Variables) -> None:
        originals = trainable(weights)
        self.weights = {
            f"target/{name.removeprefix('critic/')}": keras.Variable(
                x.numpy(), dtype=x.dtype, trainable=False, autocast=False
            )
            for name, x in originals.items()
        }
        self._pairs = list(zip(originals.values(), self.weights.values(), strict=True))

    def in_use(self) -> keras.StatelessScope:
        """A context in which the policy and the critics compute with the copies."""
        return keras.StatelessScope(self._pairs)

    def follow(self, tau: Any) -> None:
        """copy += tau * (original - copy). A `tau` of 1 copies the weights."""
        for original, copy in self._pairs:
            copy.assign_add(tf.cast(tau, copy.dtype) * (original - copy))
