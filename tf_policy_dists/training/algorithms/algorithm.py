"""The interface of an algorithm, and helpers for writing one."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.compilation import as_tf_function
from tf_policy_dists.training.data.memory_limit import memory_limit
from tf_policy_dists.training.data.replay_buffer import ReplayBuffer
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.networks.builder import NetworkBuilder
from tf_policy_dists.training.networks.policy_network import PolicyNetwork
from tf_policy_dists.training.networks.variable_names import (
    Variables,
    name_optimizer_variables,
    name_variables,
    trainable,
)
from tf_policy_dists.training.rewards.reward_signal import RewardSignal
from tf_policy_dists.training.settings.networks import Memory

# Where ML-Agents' linear schedule ends.
FINAL_LEARNING_RATE = 1e-10
# With one agent, a step that waits in a collector is several small arrays, about this size in all.
WAITING_STEP_BYTES = 500


@dataclasses.dataclass(frozen=True)
class Setup:
    """What an algorithm is built from.

    Attributes:
        settings: The behaviour's settings, with the algorithm's own `hyperparameters`.
        action_space: One agent's action.
        policy: The policy to improve.
        builder: Builds critics, and owns the observation normalisers.
        reward_signals: The rewards to maximise. The environment's, if used, comes first.
        cluster: The workers that train together.
    """

    settings: Any
    action_space: gymnasium.Space
    policy: PolicyNetwork
    builder: NetworkBuilder
    reward_signals: Sequence[RewardSignal]
    cluster: Cluster


class Algorithm(abc.ABC):
    """Improves a policy from trajectories. To add one, subclass this and `register_algorithm`.

    Attributes:
        is_on_policy: Whether trajectories need log-probs. As in ML-Agents, it also gives the
            standard Gaussian head a sigma that doesn't depend on the observation.
        supports_workers: Whether `update` averages its gradients over the cluster.
        supports_memory: Whether `update` trains recurrent state through time.
        needs_groups: Whether the trajectories that `update` takes have a `group`.
        steps_per_update: How many new steps `update` needs, on this worker.
        sequence_length: The steps in each sequence that trains recurrent state; otherwise 1.
        replay_buffer: A buffer that checkpoints should hold, or None.
    """

    is_on_policy: bool
    supports_workers = False
    supports_memory = False
    needs_groups = False
    steps_per_update: int
    sequence_length = 1
    replay_buffer: ReplayBuffer | None = None

    def __init__(self, setup: Setup) -> None:
        self.setup, self.policy = setup, setup.policy
        self.hyperparameters = setup.settings.hyperparameters
        self._saved_variables = name_variables("policy", self.policy.model.weights)

    @abc.abstractmethod
    def update(
        self, trajectory: Trajectory, step: int, random: np.random.Generator
    ) -> dict[str, float]:
        """Learns from new steps.

        Args:
            trajectory: The steps since the last call.
            step: The agent steps of the whole run so far, for schedules.
            random: The source of minibatches and seeds.

        Returns:
            Metrics by TensorBoard tag, or none if the policy didn't change. A metric that isn't
            finite stops the run.
        """

    def variables(self) -> Variables:
        """Every variable that a checkpoint must hold, by name. The policy's start "policy/".

        By default these are the policy's, and those that `build_optimizer` was given or made.
        """
        return dict(self._saved_variables)

    def build_optimizer(
        self, optimizer: keras.Optimizer, other_weights: Variables
    ) -> list[keras.Variable]:
        """Builds the algorithm's one optimizer, and returns the variables that it trains.

        Args:
            optimizer: It trains the policy and `other_weights`.
            other_weights: Such as a critic's, by their names in a checkpoint.
        """
        self._saved_variables |= other_weights
        trained = trainable(self._saved_variables)
        optimizer.build(list(trained.values()))
        self._saved_variables |= name_optimizer_variables(optimizer, trained)
        return list(trained.values())

    def replayed(self, count: int, random: np.random.Generator) -> Trajectory:
        """`count` independent past steps, from which an off-policy run's reward signals learn."""
        raise NotImplementedError(f"{type(self).__name__} can't train a reward signal.")

    def learning_rate(self, step: int) -> float:
        """The learning rate at `step`."""
        rate = self.hyperparameters.learning_rate
        return self.scheduled(rate, FINAL_LEARNING_RATE, None, step)

    def scheduled(self, start: float, end: float, schedule: str | None, step: int) -> float:
        """A value that a linear schedule lowers from `start` to `end` over the run.

        With no `schedule`, that of the learning rate applies.
        """
        if (schedule or self.hyperparameters.learning_rate_schedule) == "constant":
            return start
        return start + min(end - start, 0.0) * min(step / self.setup.settings.max_steps, 1.0)

    def sequence_length_within(self, batch_size: int) -> int:
        """The settings' `sequence_length`, up to `batch_size`; 1 if the policy has no state."""
        memory = self.setup.settings.network_settings.memory or Memory()
        return min(memory.sequence_length, batch_size) if self.policy.contract.roles.states else 1

    @property
    def uses_xla(self) -> bool:
        """Whether the settings allow XLA. It can't compile an exchange between workers."""
        return self.setup.settings.jit_compile and self.setup.cluster.size == 1

    def compiled(self, function: Callable[..., Any]) -> Any:
        """`function` as a TensorFlow function, under XLA if `uses_xla`."""
        return as_tf_function(function, self.uses_xla)

    def buffer_bytes(self, step_bytes: int) -> int:
        """About the most memory that the run's stored steps take, if one takes `step_bytes`."""
        steps = min(self.steps_per_update, self.setup.settings.max_steps)
        # An update copies the steps that were collected.
        return steps * (2 * step_bytes + WAITING_STEP_BYTES)

    def require_memory(self) -> None:
        """Raises if the steps that the run will store can't fit in memory."""
        specs = [*self.policy.input_specs.values(), *tf.nest.flatten(self.policy.action_specs)]
        # A step has the inputs before and after it, and the action as played and as drawn.
        step_bytes = 2 * sum(math.prod(spec.shape[1:]) * spec.dtype.size for spec in specs)
        needed, limit = self.buffer_bytes(step_bytes), memory_limit()
        if needed > limit:
            remedy = "Lower `buffer_size`, or use smaller observations."
            if self.replay_buffer is not None:
                remedy += (
                    " `save_replay_buffer: false` halves the need, as no checkpoint copies it."
                )
            raise ValueError(
                f"The buffer needs about {needed / 2**30:,.1f} GiB of memory, for steps of "
                f"{step_bytes:,} bytes, but there are {limit / 2**30:,.1f} GiB. {remedy}"
            )

    def require_density(self) -> None:
        """Raises unless every head of the policy has log-probs that can be trained."""
        for head in self.policy.contract.heads:
            if not head.has_density:
                raise ValueError(
                    f"{self.setup.settings.trainer_type.upper()} needs a head with a density, and "
                    f"{head.label} has none. Use a Gaussian or categorical head."
                )


def entropy_of(distribution: Distribution, seed: tf.Tensor) -> tf.Tensor:
    """The exact entropy [B] if the distribution has one, and otherwise an estimate."""
    exact = distribution.has_exact_entropy
    entropy = distribution.entropy() if exact else distribution.estimate_entropy(seed=seed)
    return tf.cast(entropy, tf.float32)
