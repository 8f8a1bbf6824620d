"""The interface of an algorithm, and helpers for writing one."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.layers.head import PolicyHead
from tf_policy_dists.model.contract import ModelRun
from tf_policy_dists.model.sublayers import layers_within
from tf_policy_dists.spaces.actions import head_for_space
from tf_policy_dists.training.data.replay_buffer import ReplayBuffer
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.envs.environment import Behavior
from tf_policy_dists.training.gradients.compilation import compiled
from tf_policy_dists.training.gradients.gradient_step import GRADIENT_NORM, descend
from tf_policy_dists.training.gradients.weights import TargetWeights, Weights, named
from tf_policy_dists.training.networks.policy_network import Tensors
from tf_policy_dists.training.networks.variable_names import (
    name_variables,
)
from tf_policy_dists.training.rewards.action_features import ActionFeatures
from tf_policy_dists.training.rewards.reward_signal import (
    RewardSignal,
    SignalSetup,
    checked_rewards,
)
from tf_policy_dists.training.settings.networks import Memory

# Where ML-Agents' linear schedule ends.
FINAL_LEARNING_RATE = 1e-10


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlgorithmSetup(SignalSetup):
    """What the trainer builds an algorithm from. Pass it on to `Critic` and `ValueFunction`.

    Attributes:
        settings: The behaviour's settings, each key as an attribute, such as `max_steps`.
        action_space: One agent's action.
        reward_signals: The `RewardSignal`s to maximise. The environment's, if used, comes first.
    """

    settings: Any
    reward_signals: Sequence[RewardSignal]


class Algorithm(abc.ABC):
    """Improves a policy from trajectories. Subclass it, and call `register_algorithm`.

    A subclass sets `is_on_policy` and `steps_per_update`, builds its critics and optimizers in its
    constructor, and writes `update`. To learn from a replay buffer, start from
    `OffPolicyAlgorithm`. The trainer acts, updates the observation normalisers, and checkpoints
    every variable that the constructor gave to `build_optimizer`, `make_target` or `add_variable`.
    The normalisers change just before each `update` or, off-policy, every 128 steps.

    Attributes:
        is_on_policy: Whether trajectories need log-probs. As in ML-Agents, it also gives the
            standard Gaussian head a sigma that doesn't depend on the observation.
        steps_per_update: The trainer calls `update` once a worker has at least this many new steps.
            It counts for each worker, so n workers learn from n times as many.
        supports_workers: Whether every `update` calls `minimize` equally often and in the same
            order on every worker, whatever its trajectory holds. Otherwise the workers would hang.
        supports_memory: Whether `update` trains recurrent state through time. If not, a recurrent
            policy is refused.
        needs_groups: Whether the trajectories that `update` takes have a `group`.
        sequence_length: The steps in each sequence that trains recurrent state; otherwise 1.
        replay_buffer: A `ReplayBuffer` that checkpoints should hold, or None.
        setup: The constructor's argument.
        hyperparameters: The settings under `hyperparameters`.
        policy_weights: The policy's variables, by their names in a checkpoint.
    """

    is_on_policy: bool
    steps_per_update: int
    supports_workers = False
    supports_memory = False
    needs_groups = False
    sequence_length = 1
    replay_buffer: ReplayBuffer | None = None

    def __init__(self, setup: AlgorithmSetup) -> None:
        self.setup, self.policy = setup, setup.policy
        self.hyperparameters = setup.settings.hyperparameters
        self.policy_weights = name_variables("policy", self.policy.model.weights)
        setup.saved.keep(self.policy_weights)
        self._trained_by: dict[keras.Optimizer, list[keras.Variable]] = {}

    @abc.abstractmethod
    def update(
        self, trajectory: Trajectory, step: int, random: np.random.Generator
    ) -> dict[str, float]:
        """Learns from new steps. Later actions use the weights and head settings that it leaves.

        Args:
            trajectory: The steps since the last call.
            step: The agent steps of the whole run so far, for schedules.
            random: The source of minibatches and seeds. With no other, one seed gives one result.

        Returns:
            Metrics by TensorBoard tag, or none if nothing was learned. A metric that isn't finite
            stops the run.
        """

    @classmethod
    def default_head(cls, behavior: Behavior, **options: Any) -> PolicyHead:
        """The standard network's head, unless `train` is given a `head` or a `model`.

        Args:
            behavior: Has the `action_space`.
            options: The settings under `network_settings: head`.
        """
        if behavior.make_head is not None:
            return behavior.make_head(cls.is_on_policy, **options)
        usual: dict[str, Any] = {"condition_sigma": not cls.is_on_policy}
        return head_for_space(behavior.action_space, **(usual | options))

    @property
    def heads(self) -> list[PolicyHead]:
        """The policy's simple heads, without those that only wrap or join them.

        To schedule exploration, assign to a head's `epsilon` or `noise_sigma` in `update`.
        """
        heads = layers_within(self.policy.model, PolicyHead)
        return list({id(leaf): leaf for head in heads for leaf in head.leaves()}.values())

    def run_policy(self, inputs: Tensors, actions: Any = None) -> ModelRun:
        """Calls the policy on a trajectory's `inputs` or `next_inputs`, with their masks.

        Args:
            inputs: Tensors [B, ...], by name.
            actions: The trajectory's `actions`, to score them. A model whose later heads or state
                read its action then reads these, and otherwise the greedy action.

        Returns:
            An object with the `distribution` of the whole action, the model's output `value` or
            None, and its recurrent `next_states` by input name.
        """
        return self.policy.contract.run(inputs, deterministic=True, given_action=actions)

    def rewards_of(self, trajectory: Trajectory) -> np.ndarray:
        """[T, S]: the rewards of each of the S signals, times its `strength`."""
        signals = self.setup.reward_signals
        return np.stack([checked_rewards(x, trajectory) * x.strength for x in signals], 1)

    @property
    def action_features(self) -> ActionFeatures:
        """A function from actions to floats [B, `action_features.size`], for a `Critic`.

        Discrete parts are one-hot, and bounded continuous ones are scaled onto -1 to 1.
        """
        return self.setup.action_features

    def add_variable(self, name: str, value: Any) -> keras.Variable:
        """A new variable that starts at the finite `value`, and that checkpoints hold as `name`.

        It is float32, unless `value` has a signed NumPy integer dtype. To train it, give
        `{name: variable}` to `build_optimizer`. `initialize_from` carries it over too, so a counter
        doesn't start again.
        """
        return self.setup.saved.add(name, value, is_trainable=True)

    def make_target(self, weights: Weights) -> TargetWeights:
        """A copy of `weights`, in the form that `build_optimizer` takes. Checkpoints hold both."""
        variables = named(weights)
        target = TargetWeights(variables)
        self.setup.saved.keep(variables | target.weights)
        return target

    def build_optimizer(
        self,
        optimizer: keras.Optimizer,
        other_weights: Weights | None = None,
        *,
        with_policy: bool = True,
        name: str | None = None,
    ) -> list[keras.Variable]:
        """Builds `optimizer`, and has checkpoints hold it and the weights. Returns those it trains.

        Args:
            optimizer: A new Keras optimizer.
            other_weights: What it trains beside the policy: a critic's `weights`, a Keras network's
                as `{"name": network.weights}`, or several such dicts joined by `|`.
            with_policy: Whether it trains the policy.
            name: Tells the optimizers of one algorithm apart.
        """
        variables = dict(self.policy_weights) if with_policy else {}
        others = {} if other_weights is None else named(other_weights)
        self.setup.saved.keep(others)  # Refuses a name that would replace one of the policy's.
        trained = self.setup.saved.build_optimizer(optimizer, variables | others, name)
        self._trained_by[optimizer] = trained
        return list(trained)

    def minimize(
        self, optimizer: keras.Optimizer, loss: tf.Tensor, tape: tf.GradientTape, learning_rate: Any
    ) -> tf.Tensor:
        """Takes one step down the scalar `loss` that `tape` recorded. Returns the gradient's norm.

        Only the weights of `optimizer` change, by the mean gradient of all workers.
        """
        if (trained := self._trained_by.get(optimizer)) is None:
            raise ValueError("`optimizer` isn't built. Give it to `build_optimizer` in __init__.")
        optimizer.learning_rate.assign(learning_rate)
        return descend(optimizer, trained, loss, tape, self.setup.cluster, {})[GRADIENT_NORM]

    def learning_rate(self, step: int) -> float:
        """The learning rate at `step`."""
        rate = self.hyperparameters.learning_rate
        return self.scheduled(rate, FINAL_LEARNING_RATE, None, step)

    def scheduled(self, start: float, end: float, schedule: str | None, step: int) -> float:
        """A value that a "linear" `schedule` lowers from `start` to `end` over the run.

        A "constant" one keeps `start`. With None, the schedule of the learning rate applies.
        """
        if (schedule or self.hyperparameters.learning_rate_schedule) == "constant":
            return start
        return start + min(end - start, 0.0) * min(step / self.setup.settings.max_steps, 1.0)

    def compiled(self, function: Callable[..., Any]) -> Any:
        """`function` as a graph, which is traced once for any number of rows, without AutoGraph.

        It takes nests, such as a `Trajectory`, and returns a nest of tensors or nothing. Arrays and
        numbers reach it as tensors. The first axis of each is open: read it with `tf.shape(x)[0]`.
        """

        def with_a_result(*args: Any, **kwargs: Any) -> tuple[Any, tf.Tensor]:
            return function(*args, **kwargs), tf.constant(0)  # A program must return a tensor.

        program = compiled(with_a_result, any_rows=True, cluster=self.setup.cluster)
        return lambda *args, **kwargs: program(*args, **kwargs)[0]

    def require_density(self) -> None:
        """Raises unless every head of the policy has log-probs that can be trained."""
        for head in self.policy.contract.heads:
            if not head.has_density:
                raise ValueError(
                    f"{self.setup.settings.trainer_type.upper()} needs a head with a density, and "
                    f"{head.label} has none. Use a Gaussian or categorical head."
                )


def sequence_length_within(setup: AlgorithmSetup, batch_size: int) -> int:
    """The settings' `sequence_length`, up to `batch_size`; 1 if the policy has no state."""
    memory = setup.settings.network_settings.memory or Memory()
    return min(memory.sequence_length, batch_size) if setup.policy.contract.roles.states else 1


def entropy_of(distribution: Distribution, seed: tf.Tensor) -> tf.Tensor:
    """The exact entropy [B] if the distribution has one, and otherwise an estimate."""
    exact = distribution.has_exact_entropy
    entropy = distribution.entropy() if exact else distribution.estimate_entropy(seed=seed)
    return tf.cast(entropy, tf.float32)
