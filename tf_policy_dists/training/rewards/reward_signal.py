"""The interface of a reward signal."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import gymnasium
import keras
import numpy as np

from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.gradients.weights import SavedVariables
from tf_policy_dists.training.networks.builder import NetworkBuilder
from tf_policy_dists.training.networks.policy_network import PolicyNetwork
from tf_policy_dists.training.rewards.action_features import ActionFeatures


@dataclasses.dataclass(frozen=True, kw_only=True)
class SignalSetup:
    """What the trainer builds a reward signal from.

    Attributes:
        action_space: One agent's action.
        in_xla: Whether XLA compiles this run's minibatch loops.
    """

    action_space: gymnasium.Space
    policy: PolicyNetwork
    builder: NetworkBuilder
    cluster: Cluster
    in_xla: bool = False
    saved: SavedVariables = dataclasses.field(default_factory=SavedVariables)

    @functools.cached_property
    def action_features(self) -> ActionFeatures:
        return ActionFeatures(self.policy, self.action_space, self.builder.design.pads_one_hots)


class RewardSignal(abc.ABC):
    """Scores steps. Subclass this or `LearnedSignal`, and call `register_reward_signal`.

    Args:
        settings: The signal's block of settings.
        setup: From the trainer.

    Attributes:
        settings, setup: The constructor's arguments.
        name: The registered name in title case, for TensorBoard tags. Each episode's sum of rewards
            appears as `Policy/NAME Reward`.
        ignores_termination: Whether the return goes on past the end of an episode. A reward that
            is always positive would otherwise teach the agent to avoid ending its episodes.
        gamma: The discount of the signal's return.
        strength: The factor that algorithms apply to `rewards`.
    """

    ignores_termination = False

    def __init__(self, settings: Any, setup: SignalSetup) -> None:
        self.settings, self.setup = settings, setup
        self.name: str = settings.signal_name.title()
        self.gamma: float = settings.gamma
        self.strength: float = settings.strength

    @abc.abstractmethod
    def rewards(self, trajectory: Trajectory) -> np.ndarray:
        """The reward of each step, [T], before `strength`. The steps needn't be consecutive.

        It must change nothing: a step may be scored many times, or replayed long after.
        """

    def observe(self, trajectory: Trajectory) -> None:  # noqa: B027
        """Sees each new step of this worker once, before `rewards` first scores it."""

    def observations(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The observations among a trajectory's `inputs`, without masks or recurrent state."""
        return {name: inputs[name] for name in self.setup.policy.spaces}

    def add_variable(self, name: str, value: Any) -> keras.Variable:
        """A new variable that starts at the finite `value`, isn't trained, and is in checkpoints.

        It is float32, unless `value` has a signed NumPy integer dtype. Call it in the constructor.
        """
        return self.setup.saved.add(f"rewards/{self.name.lower()}/{name}", value, False)

    def terminated(self, trajectory: Trajectory) -> np.ndarray:
        """Bool [T]: where this signal's next value is 0."""
        return trajectory.terminated & (not self.ignores_termination)

    def truncated(self, trajectory: Trajectory) -> np.ndarray:
        """Bool [T]: where this signal's return is bootstrapped from `next_inputs`."""
        return trajectory.truncated | (trajectory.terminated & self.ignores_termination)


class ExtrinsicReward(RewardSignal):
    """Passes on the reward that the environment gave."""

    def rewards(self, trajectory: Trajectory) -> np.ndarray:
        return trajectory.rewards


def checked_rewards(signal: RewardSignal, trajectory: Trajectory) -> np.ndarray:
    """The signal's `rewards` as an array [T]. Another shape would broadcast into wrong returns."""
    rewards = np.asarray(signal.rewards(trajectory))
    if rewards.shape != (trajectory.size,):
        raise ValueError(
            f"{type(signal).__name__} must give one reward for each step, in the shape "
            f"({trajectory.size},), not {rewards.shape}. For a column, take [:, 0]."
        )
    return rewards
