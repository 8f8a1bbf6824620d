"""How SAC's critics read an action that has continuous and discrete parts.

A critic takes the observation and the continuous parts of the action. It gives one value for each
action of each branch, and Q is the mean over branches of the chosen values. So the expectation
over the discrete parts is exact, and only the continuous parts are sampled.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import gymnasium
import numpy as np
import tensorflow as tf

from tf_policy_dists.arguments import merge_last_axes
from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.distributions.discrete.categorical import MultiCategorical
from tf_policy_dists.distributions.discrete.pointer import Pointer
from tf_policy_dists.spaces.description import describe_space
from tf_policy_dists.specs.action_spaces import ArraySpace
from tf_policy_dists.specs.numbers import IMPOSSIBLE
from tf_policy_dists.training.algorithms.algorithm import entropy_of
from tf_policy_dists.training.networks.policy_network import PolicyNetwork, Tensors, nested_spaces

# A branch aims for this share of the entropy of a uniform draw from its allowed actions.
DISCRETE_ENTROPY_SHARE = 0.2


class CriticAction(NamedTuple):
    """An action, or a policy's mix of actions, as a critic reads it.

    Attributes:
        continuous: One [B, A] for each continuous part, on the scale of -1 to 1.
        weights: One [B, N] for each discrete part: one-hot rows or probabilities.
    """

    continuous: list[tf.Tensor]
    weights: list[tf.Tensor]


class _BoxScale:
    """Maps a Box onto -1 to 1 wherever it has two distinct bounds."""

    def __init__(self, space: gymnasium.spaces.Box) -> None:
        members = ArraySpace(describe_space(space))
        self._centre, self._radius = members.centre_and_radius
        self.size = members.size
        # The usual target of -1 for each free dimension, converted to the units of the action.
        self.target_entropy = float(np.sum((np.log(self._radius) - 1)[members.low < members.high]))

    def __call__(self, sample: tf.Tensor) -> tf.Tensor:
        flat = tf.reshape(tf.cast(sample, tf.float32), [-1, self.size])
        return (flat - self._centre) / self._radius


class ActionParts:
    """The parts of a policy's action. Raises if SAC can't train one of them.

    Attributes:
        are_entities: Whether the action is one of the entities that `points_at` names.
        branches: The size of each discrete branch.
        continuous_size: The number of continuous dimensions.
        is_branch: Bool [P], for each entropy coefficient: True for a branch, and False for a
            continuous part.
    """

    def __init__(
        self, policy: PolicyNetwork, action_space: gymnasium.Space, are_entities: bool
    ) -> None:
        self.are_entities = are_entities
        spaces = tf.nest.flatten(nested_spaces(action_space))

        def inspect(inputs: Tensors) -> None:
            parts = self._leaves(policy.contract.run(inputs, deterministic=True).distribution)
            if len(parts) != len(spaces) or not policy.contract.heads.are_independent:
                raise ValueError(
                    f"SAC needs independent parts of an action, not {spaces}. Use PPO."
                )
            self._parts = list(map(_describe_part, parts, spaces))

        tf.function(inspect, autograph=False).get_concrete_function(policy.input_specs)
        self.branches = [n for part in self._parts if isinstance(part, tuple) for n in part]
        self.continuous_size = sum(x.size for x in self._parts if isinstance(x, _BoxScale))
        self.is_branch = np.concatenate(
            [[True] * len(part) if isinstance(part, tuple) else [False] for part in self._parts]
        )

    def stored(self, actions: Any, raw_actions: Any) -> CriticAction:
        """The actions of a trajectory."""
        action = CriticAction([], [])
        samples, raw_samples = tf.nest.flatten(actions), tf.nest.flatten(raw_actions)
        for part, sample, raw_sample in zip(self._parts, samples, raw_samples, strict=True):
            if isinstance(part, _BoxScale):
                action.continuous.append(part(sample))
            else:
                indices = tf.unstack(tf.reshape(raw_sample, [-1, len(part)]), axis=1)
                action.weights.extend(map(tf.one_hot, indices, part))
        return action

    def sampled(
        self, distribution: Distribution, seeds: tf.Tensor
    ) -> tuple[CriticAction, tf.Tensor, tf.Tensor]:
        """A differentiable action from `distribution`, its entropies [B, P] and their targets."""
        action, entropies, targets = CriticAction([], []), [], []
        leaves = self._leaves(distribution)
        for index, (leaf, part) in enumerate(zip(leaves, self._parts, strict=True)):
            if isinstance(part, _BoxScale):
                part_seeds = seeds + index * 2**53
                action.continuous.append(part(leaf.draw((), part_seeds, True).sample))
                entropies.append(entropy_of(leaf, part_seeds)[:, None])
                share = tf.ones_like(entropies[-1])
                if (present := getattr(leaf, "present", None)) is not None:
                    # Absent units add no entropy, so they must add no target either.
                    by_row = merge_last_axes(present, present.shape.rank - 1)
                    share *= tf.reduce_mean(tf.cast(by_row, share.dtype), -1, keepdims=True)
                targets.append(share * part.target_entropy)
            else:
                action.weights.append(tf.cast(leaf.probs(), tf.float32))
                entropies.append(tf.cast(leaf.branch_entropies(), tf.float32))
                allowed = leaf.branch_sums(tf.cast(leaf.log_probs() > IMPOSSIBLE, tf.float32))
                targets.append(DISCRETE_ENTROPY_SHARE * tf.math.log(tf.maximum(allowed, 1.0)))
        return action, tf.concat(entropies, -1), tf.concat(targets, -1)

    def q_values(self, outputs: tf.Tensor, action: CriticAction) -> tf.Tensor:
        """Q [B, S] of `action` for each of S reward signals, from a critic's outputs [B, S * N]."""
        if not action.weights:
            return outputs
        weights = tf.concat(action.weights, -1)[:, None]
        by_signal = tf.reshape(outputs, [outputs.shape[0], -1, sum(self.branches)])
        return tf.reduce_sum(by_signal * weights, -1) / len(self.branches)

    def _leaves(self, distribution: Distribution) -> list[Any]:
        """The simple parts. A pointer at a fixed number of entities is read as one branch."""
        return [
            MultiCategorical(x.params, [x.params.shape[-1]], x.allowed)
            if self.are_entities and isinstance(x, Pointer)
            else x
            for x in distribution.leaves()
        ]


def _describe_part(part: Distribution, space: gymnasium.Space) -> tuple[int, ...] | _BoxScale:
    """The branch sizes of a discrete part, or the scale of a continuous one."""
    if isinstance(part, MultiCategorical) and not part.has_pathwise_draw:
        return tuple(part.branches)
    if part.has_pathwise_draw and isinstance(space, gymnasium.spaces.Box):
        return _BoxScale(space)
    raise ValueError(
        "SAC needs each part of the action to be categorical, or continuous with a reparameterised "
        f"draw. {type(part).__name__} for {space} is neither. Use PPO."
    )
