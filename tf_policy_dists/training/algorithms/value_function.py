"""The critic of an on-policy algorithm, and the advantages that follow from it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_policy_dists import losses
from tf_policy_dists.layers.normalization import RunningNormalizer
from tf_policy_dists.training.algorithms.algorithm import AlgorithmSetup
from tf_policy_dists.training.algorithms.critic import Critic
from tf_policy_dists.training.data.episodes import EpisodeSums
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.envs.environment import take_rows
from tf_policy_dists.training.gradients.compilation import compiled, score_rows
from tf_policy_dists.training.networks.policy_network import Tensors
from tf_policy_dists.training.networks.variable_names import Variables
from tf_policy_dists.training.rewards.reward_signal import RewardSignal, checked_rewards

# In standard deviations of the return. It bounds the first reward of a sparse task.
REWARD_CLIP = 10.0


class Estimates(NamedTuple):
    """What the critic makes of T steps, with S reward signals. The arrays are float32.

    Attributes:
        values: [T, S].
        targets: [T, S], the returns that the critic should learn.
        advantages: [T], the mean over reward signals.
        metrics: By TensorBoard tag.
    """

    values: np.ndarray
    targets: np.ndarray
    advantages: np.ndarray
    metrics: dict[str, float]


class Returns:
    """Estimates each reward signal's lambda-returns and advantages, from a critic's values.

    The arguments are those of `ValueFunction`.

    Attributes:
        statistics: The variables that hold the running statistics of each signal's return.
    """

    def __init__(
        self, setup: AlgorithmSetup, lambd: float, normalize_rewards: bool = False
    ) -> None:
        self._signals = setup.reward_signals
        self._lambd, self._normalize_rewards = lambd, normalize_rewards
        self._scalers = [_RewardScaler(signal.gamma, setup.cluster.sum) for signal in self._signals]
        self._advantages = compiled(losses.generalized_advantages, any_rows=True)
        self.statistics = {
            f"returns/{signal.name.lower()}/{variable.name}": variable
            for signal, scaler in zip(self._signals, self._scalers, strict=True)
            for variable in scaler.statistics.weights
        }
        self._variables: Variables = dict(self.statistics) if normalize_rewards else {}

    def critic_variables(self) -> Variables:
        """For `build_optimizer`: the critic's weights, and what `normalize_rewards` tracks."""
        return self._variables

    def from_values(
        self,
        trajectory: Trajectory,
        values: np.ndarray,
        next_values_at: Callable[[np.ndarray], np.ndarray],
    ) -> Estimates:
        """The estimates for a collector's trajectory.

        Args:
            trajectory: T steps.
            values: [T, S], before each step.
            next_values_at: Gives the values [n, S] after the steps with these n row numbers.
        """
        values = values.astype(np.float64)
        # A step's next value is the next row's value, except where the trajectory is cut.
        next_values = np.roll(values, -1, axis=0)
        is_cut = np.any([signal.truncated(trajectory) for signal in self._signals], axis=0)
        if len(cuts := np.flatnonzero(is_cut)):
            next_values[cuts] = next_values_at(cuts)

        advantages, metrics = np.empty_like(values), self.summaries("Value Estimate", values)
        for column, (signal, scaler) in enumerate(zip(self._signals, self._scalers, strict=True)):
            advantages[:, column] = self._advantages(
                self._rewards(signal, scaler, trajectory),
                values[:, column],
                next_values[:, column],
                signal.terminated(trajectory),
                signal.truncated(trajectory),
                np.float64(signal.gamma),
                np.float64(self._lambd),
            )
        targets = advantages + values
        if variance := targets.var():
            metrics["Policy/Explained Variance"] = float(1 - advantages.var() / variance)
        with np.errstate(over="ignore"):  # The update reports an overflow, as an infinite loss.
            arrays = [x.astype(np.float32) for x in (values, targets, advantages.mean(axis=1))]
        return Estimates(arrays[0], arrays[1], arrays[2], metrics)

    def summaries(self, kind: str, values: np.ndarray) -> dict[str, float]:
        """The mean of each signal's `values` [T, S] in unscaled rewards, by TensorBoard tag."""
        return {
            f"Policy/{signal.name} {kind}": float(column.mean()) * scaler.scale()
            for signal, scaler, column in zip(self._signals, self._scalers, values.T, strict=True)
        }

    def _rewards(
        self, signal: RewardSignal, scaler: _RewardScaler, trajectory: Trajectory
    ) -> np.ndarray:
        rewards = checked_rewards(signal, trajectory).astype(np.float64)
        if self._normalize_rewards:
            scaler.update(rewards, trajectory)
            rewards = np.clip(rewards / scaler.scale(), -REWARD_CLIP, REWARD_CLIP)
        return rewards * signal.strength


class ValueFunction(Returns):
    """One value for each reward signal: the policy's output "value", or else a separate critic's.

    Args:
        setup: The algorithm's.
        lambd: The lambda of generalised advantage estimation.
        normalize_rewards: Whether to divide rewards by the standard deviation of their return.
    """

    def __init__(
        self, setup: AlgorithmSetup, lambd: float, normalize_rewards: bool = False
    ) -> None:
        super().__init__(setup, lambd, normalize_rewards)
        self._policy = setup.policy
        contract, count = setup.policy.contract, len(self._signals)
        self._critic = None
        if contract.roles.value is None:
            self._critic = Critic(setup, outputs=count)
            self._variables |= self._critic.weights
        elif (
            shape := contract.output_specs[contract.roles.value].shape[1:]
        ).num_elements() != count:
            raise ValueError(
                f"The output 'value' of `model` must hold {count} number(s) for each row, one per "
                f"reward signal, but its rows have shape {shape}. Resize it, or rename it."
            )
        self._evaluate = score_rows(self)

    def __call__(self, inputs: Tensors, run: Any = None) -> tf.Tensor:
        """The values [B, S] of `inputs`. Pass the policy's `run` on them, if there is one."""
        if self._critic is not None:
            values = self._critic(inputs)
        else:
            values = (run or self._policy.contract.run(inputs, deterministic=True)).value
        return tf.cast(tf.reshape(values, [-1, len(self._signals)]), tf.float32)

    def estimate(self, trajectory: Trajectory) -> Estimates:
        """The values, targets and advantages of a collector's trajectory."""
        return self.from_values(
            trajectory,
            self._evaluate(trajectory.inputs),
            lambda rows: self._evaluate(take_rows(trajectory.next_inputs, rows)),
        )


class _RewardScaler:
    """Tracks the standard deviation of the discounted sum of each episode's rewards so far."""

    def __init__(self, gamma: float, sum_over_workers: Any) -> None:
        self._sums, self._sum_over_workers = EpisodeSums(gamma), sum_over_workers
        self.statistics = RunningNormalizer()
        self.statistics.build((None,))

    def scale(self) -> float:
        return float(np.sqrt(self.statistics.variance.numpy()))

    def update(self, rewards: np.ndarray, trajectory: Trajectory) -> None:
        sums = self._sums.add(rewards, trajectory.agent_ids, trajectory.ends_episode)
        self.statistics.update(sums, self._sum_over_workers)
