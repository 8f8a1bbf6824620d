"""The dense layers of the standard networks, and the flat features [B, F] that they take."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tf_policy_dists.layers.activations import activation_named
from tf_policy_dists.training.networks.attention import layer_norm
from tf_policy_dists.training.settings.networks import MAX_HIDDEN_WEIGHTS

_GOAL_LAYERS = 2


def dense(units: int, activation: str | None = None) -> keras.layers.Dense:
    """A dense layer with the initial weights of the standard networks."""
    return keras.layers.Dense(
        units, activation_named(activation), kernel_initializer="lecun_normal"
    )


def goal_conditioned_dense(x: Any, goal: Any, units: int, activation: str) -> Any:
    """Returns activation(x @ kernel(goal) + bias(goal)), for symbolic x [B, F] and goal [B, G].

    As in ML-Agents, a hypernetwork (Ha et al. 2016) computes each row's kernel [F, units] from that
    row's goal. The hypernetwork's last layer has units * F * units weights.
    """
    width = x.shape[-1]
    if (weight_count := units * width * units) > MAX_HIDDEN_WEIGHTS:
        raise ValueError(
            f"goal_conditioning_type 'hyper' would need {weight_count:,} weights, and the limit is "
            f"{MAX_HIDDEN_WEIGHTS:,}. Lower hidden_units, or set goal_conditioning_type to 'none'."
        )
    for _ in range(_GOAL_LAYERS):
        goal = dense(units, "swish")(goal)
    # The goal's features have variance 1, so the kernel starts with variance 1 / (3 F).
    goal = layer_norm(goal)
    limit = 1 / math.sqrt(units * width)
    initializer = keras.initializers.RandomUniform(-limit, limit)
    kernel = keras.layers.Dense(width * units, kernel_initializer=initializer)(goal)
    bias = keras.layers.Dense(units, kernel_initializer="zeros")(goal)
    product = ops.matmul(ops.reshape(x, (-1, 1, width)), ops.reshape(kernel, (-1, width, units)))
    activate = keras.layers.Activation(activation_named(activation))
    return activate(ops.reshape(product, (-1, units)) + bias)


def joined(parts: Sequence[Any]) -> Any:
    """Symbolic batches [B, F] side by side."""
    return parts[0] if len(parts) == 1 else keras.layers.Concatenate()(list(parts))


def flat(x: Any) -> Any:
    """A symbolic batch as [B, F]."""
    return x if len(x.shape) == 2 else keras.layers.Flatten()(x)
