"""The interface of an algorithm, and helpers for writing one."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.distributions.base import Distribution
from tf_policy_dists.layers.head import PolicyHead
from tf_policy_dists.model.contract import ModelRun
from tf_policy_dists.model.sublayers import layers_within
from tf_policy_dists.spaces.actions import head_for_space
from tf_policy_dists.training.algorithms.target import Target
from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.data.memory_limit import bytes_per_step, require_room
from tf_policy_dists.training.data.replay_buffer import ReplayBuffer
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.envs.environment import Behavior
from tf_policy_dists.training.gradients.adam import global_norm
from tf_policy_dists.training.gradients.compilation import as_tf_function
from tf_policy_dists.training.gradients.gradient_loop import gradients_of
from tf_policy_dists.training.networks.builder import NetworkBuilder
from tf_policy_dists.training.networks.policy_network import PolicyNetwork, Tensors
from tf_policy_dists.training.networks.variable_names import (
    Variables,
    name_optimizer_variables,
    name_variables,
    trainable,
)
from tf_policy_dists.training.rewards.action_features import ActionFeatures
from tf_policy_dists.training.rewards.learned_signal import LearnedSignal
from tf_policy_dists.training.rewards.reward_signal import RewardSignal
from tf_policy_dists.training.settings.hyperparameters import OffPolicyHyperparameters
from tf_policy_dists.training.settings.networks import Memory

# Where ML-Agents' linear schedule ends.
FINAL_LEARNING_RATE = 1e-10
# With one agent, a step that waits in a collector is several small arrays, about this size in all.
WAITING_STEP_BYTES = 500
# An off-policy step is quicker than an update of the normalisers, so they wait for this many.
NORMALIZER_BATCH = 128


@dataclasses.dataclass(frozen=True)
class Setup:
    """What the trainer builds an algorithm from. Pass it on to `Critic` and `ValueFunction`.

    Attributes:
        settings: The behaviour's settings, each key as an attribute, such as `max_steps`.
        action_space: One agent's action.
        reward_signals: The `RewardSignal`s to maximise. The environment's, if used, comes first.
    """

    settings: Any
    action_space: gymnasium.Space
    policy: PolicyNetwork
    builder: NetworkBuilder
    reward_signals: Sequence[RewardSignal]
    cluster: Cluster


class Algorithm(abc.ABC):
    """Improves a policy from trajectories. Subclass it, and call `register_algorithm`.

    A subclass sets `is_on_policy` and `steps_per_update`, builds its critics and optimizers in its
    constructor, and writes `update`. To learn from a replay buffer, start from
    `OffPolicyAlgorithm`. The trainer acts, updates the observation normalisers, and checkpoints
    every variable that `build_optimizer`, `make_target` or `add_variable` has seen.

    Attributes:
        is_on_policy: Whether trajectories need log-probs. As in ML-Agents, it also gives the
            standard Gaussian head a sigma that doesn't depend on the observation.
        steps_per_update: How many new steps `update` needs, on this worker.
        supports_workers: Whether every worker takes the same number of gradient steps, each
            through `minimize`.
        supports_memory: Whether `update` trains recurrent state through time.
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

    def __init__(self, setup: Setup) -> None:
        self.setup, self.policy = setup, setup.policy
        self.hyperparameters = setup.settings.hyperparameters
        is_learned = any(isinstance(x, LearnedSignal) for x in setup.reward_signals)
        has_pace = self.is_on_policy or isinstance(self.hyperparameters, OffPolicyHyperparameters)
        if (is_learned or setup.settings.behavioral_cloning) and not has_pace:
            raise ValueError(
                f"{type(self).__name__} can't train a reward signal's networks, or clone. Remove "
                "them from the settings, or derive it from OffPolicyAlgorithm."
            )
        self.policy_weights = name_variables("policy", self.policy.model.weights)
        self._saved_variables = dict(self.policy_weights)
        self._trained_by: dict[keras.Optimizer, list[keras.Variable]] = {}
        self._unobserved: list[dict[str, np.ndarray]] = []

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
        """The policy's simple heads, without those that only wrap or join them."""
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
        return np.stack([signal.rewards(trajectory) * signal.strength for signal in signals], 1)

    @functools.cached_property
    def action_features(self) -> ActionFeatures:
        """A function from actions to floats [B, `action_features.size`], for a `Critic`.

        Discrete parts are one-hot, and bounded continuous ones are scaled onto -1 to 1.
        """
        return ActionFeatures(self.policy, self.setup.action_space, pads_one_hots=False)

    def add_variable(self, name: str, value: Any) -> keras.Variable:
        """A new float32 variable that starts at `value`, and that checkpoints hold as `name`."""
        variable = keras.Variable(np.asarray(value, np.float32), dtype="float32")
        self._keep({name: variable})
        return variable

    def make_target(self, weights: Variables) -> Target:
        """A copy of `weights`, such as `policy_weights` or a critic's, that checkpoints hold."""
        target = Target(weights)
        self._keep(target.weights)
        return target

    def build_optimizer(
        self,
        optimizer: keras.Optimizer,
        other_weights: Variables | None = None,
        *,
        with_policy: bool = True,
        name: str | None = None,
    ) -> list[keras.Variable]:
        """Builds `optimizer`, and has checkpoints hold it and the weights. Returns those it trains.

        Args:
            optimizer: A new Keras optimizer.
            other_weights: What it trains beside the policy, such as a critic's `weights`.
            with_policy: Whether it trains the policy.
            name: Tells the optimizers of one algorithm apart.
        """
        weights = (self.policy_weights if with_policy else {}) | (other_weights or {})
        trained = trainable(weights)
        self._trained_by[optimizer] = list(trained.values())
        optimizer.build(self._trained_by[optimizer])
        state = name_optimizer_variables(optimizer, trained)
        if name is not None:
            state = {key.replace("/", f"/{name}/", 1): x for key, x in state.items()}
        self._keep(weights | state)
        return list(trained.values())

    def minimize(
        self, optimizer: keras.Optimizer, loss: tf.Tensor, tape: tf.GradientTape, learning_rate: Any
    ) -> tf.Tensor:
        """Takes one step down the scalar `loss` that `tape` recorded. Returns the gradient's norm.

        Only the weights of `optimizer` change, by the mean gradient of all workers.
        """
        if (trained := self._trained_by.get(optimizer)) is None:
            raise ValueError("`optimizer` isn't built. Give it to `build_optimizer` in __init__.")
        gradients = self.setup.cluster.mean(gradients_of(loss, trained, tape))
        optimizer.learning_rate.assign(learning_rate)
        # Without XLA, TensorFlow's graph optimiser loses the order of reads and writes here, and
        # one gradient could read weights that another has already changed.
        with tf.control_dependencies(gradients):
            optimizer.apply(gradients, trained)
        return tf.cast(global_norm(gradients), tf.float32)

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
        """`function` as a `tf.function` without AutoGraph, under XLA if the settings allow it."""
        return as_tf_function(function, self.uses_xla)

    def require_density(self) -> None:
        """Raises unless every head of the policy has log-probs that can be trained."""
        for head in self.policy.contract.heads:
            if not head.has_density:
                raise ValueError(
                    f"{self.setup.settings.trainer_type.upper()} needs a head with a density, and "
                    f"{head.label} has none. Use a Gaussian or categorical head."
                )

    # The rest is for the trainer, and isn't public.

    @property
    def uses_xla(self) -> bool:
        """Whether the settings allow XLA. It can't compile an exchange between workers."""
        return self.setup.settings.jit_compile and self.setup.cluster.size == 1

    def sequence_length_within(self, batch_size: int) -> int:
        """The settings' `sequence_length`, up to `batch_size`; 1 if the policy has no state."""
        memory = self.setup.settings.network_settings.memory or Memory()
        return min(memory.sequence_length, batch_size) if self.policy.contract.roles.states else 1

    def variables(self) -> Variables:
        """Every variable that a checkpoint must hold, by name. The policy's start "policy/"."""
        return dict(self._saved_variables)

    def observe(self, trajectory: Trajectory) -> None:
        """Adds new steps to the observation normalisers. The trainer calls it before `update`."""
        builder, cluster, waiting = self.setup.builder, self.setup.cluster, self._unobserved
        if not builder.normalizers:
            return
        waiting.append({name: trajectory.inputs[name] for name in builder.normalizers})
        name = next(iter(builder.normalizers))
        is_due = self.is_on_policy or cluster.size > 1
        if is_due or sum(len(inputs[name]) for inputs in waiting) >= NORMALIZER_BATCH:
            joined = {name: np.concatenate([x[name] for x in waiting]) for name in waiting[0]}
            builder.update_normalizers(joined, cluster.sum)
            waiting.clear()

    def replayed(self, count: int, random: np.random.Generator) -> Trajectory:
        """`count` independent past steps, from which an off-policy run's reward signals learn."""
        raise NotImplementedError(f"{type(self).__name__} must derive from OffPolicyAlgorithm.")

    def buffer_bytes(self, step_bytes: int) -> int:
        """About the most memory that the run's stored steps take, if one takes `step_bytes`."""
        steps = min(self.steps_per_update, self.setup.settings.max_steps)
        # An update copies the steps that were collected.
        return steps * (2 * step_bytes + WAITING_STEP_BYTES)

    def require_memory(self) -> None:
        """Raises if the steps that the run will store can't fit in memory."""
        step_bytes = bytes_per_step(self.policy)
        require_room(self.buffer_bytes(step_bytes), step_bytes, self.replay_buffer is not None)

    def _keep(self, variables: Variables) -> None:
        for name, variable in variables.items():
            if self._saved_variables.setdefault(name, variable) is not variable:
                raise ValueError(
                    f"Two variables of {type(self).__name__} are named {name!r}. Give each critic, "
                    "optimizer and variable a `name` of its own, and each network one target."
                )


def entropy_of(distribution: Distribution, seed: tf.Tensor) -> tf.Tensor:
    """The exact entropy [B] if the distribution has one, and otherwise an estimate."""
    exact = distribution.has_exact_entropy
    entropy = distribution.entropy() if exact else distribution.estimate_entropy(seed=seed)
    return tf.cast(entropy, tf.float32)
