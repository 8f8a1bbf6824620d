"""The interface of a reward signal."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any

import gymnasium
import keras
import numpy as np

from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.networks.builder import NetworkBuilder
from tf_policy_dists.training.networks.policy_network import PolicyNetwork
from tf_policy_dists.training.networks.variable_names import Variables


@dataclasses.dataclass(frozen=True)
class SignalSetup:
    """What the trainer builds a reward signal from.

    Attributes:
        action_space: One agent's action.
    """

    action_space: gymnasium.Space
    policy: PolicyNetwork
    builder: NetworkBuilder
    cluster: Cluster
    jit_compile: bool


class RewardSignal(abc.ABC):
    """Scores steps. Subclass this or `LearnedSignal`, and call `register_reward_signal`.

    Args:
        settings: The signal's block of settings.
        setup: From the trainer.

    Attributes:
        settings, setup: The constructor's arguments.
        name: The registered name in title case, for TensorBoard tags.
        ignores_termination: Whether the return goes on past the end of an episode. A reward that
            is always positive would otherwise teach the agent to avoid ending its episodes.
        gamma: The discount of the signal's return.
        strength: The factor that algorithms apply to `rewards`.
    """

    ignores_termination = False

    def __init__(self, settings: Any, setup: SignalSetup) -> None:
        self.settings, self.setup = settings, setup
        self.name: str = settings.signal_name.title()
        self._saved_variables: Variables = {}
        self.gamma: float = settings.gamma
        self.strength: float = settings.strength

    @abc.abstractmethod
    def rewards(self, trajectory: Trajectory) -> np.ndarray:
        """The reward of each step, [T], before `strength`. The steps needn't be consecutive.

        It must change nothing: a step may be scored many times, or replayed long after.
        """

    def observe(self, trajectory: Trajectory) -> None:  # noqa: B027
        """Called once with each new step of this worker, for a signal that keeps statistics."""

    def observations(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The observations among a trajectory's `inputs`, without masks or recurrent state."""
        return {name: inputs[name] for name in self.setup.policy.spaces}

    def add_variable(self, name: str, value: Any) -> keras.Variable:
        """A new float32 variable that starts at `value`, isn't trained, and is in checkpoints."""
        variable = keras.Variable(np.asarray(value, np.float32), dtype="float32", trainable=False)
        self._saved_variables[f"rewards/{self.name.lower()}/{name}"] = variable
        return variable

    def variables(self) -> Variables:
        """The variables that a checkpoint must hold, by name."""
        return dict(self._saved_variables)

    def terminated(self, trajectory: Trajectory) -> np.ndarray:
        """Bool [T]: where this signal's next value is 0."""
        return trajectory.terminated & (not self.ignores_termination)

    def truncated(self, trajectory: Trajectory) -> np.ndarray:
        """Bool [T]: where this signal's return is bootstrapped from `next_inputs`."""
        return trajectory.truncated | (trajectory.terminated & self.ignores_termination)
