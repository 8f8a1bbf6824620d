"""Multi-agent posthumous credit assignment (MA-POCA, Cohen et al. 2022).

It is PPO with another critic. V is the value of a group's observations, and Q_i is agent i's
counterfactual baseline, which also knows the actions of the other members. Both learn the group's
lambda-return G, and the advantage of agent i's action is G - Q_i. When an agent leaves before the
others, its return goes on with V of those who remain.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.training.algorithms.algorithm import AlgorithmSetup
from tf_policy_dists.training.algorithms.ppo import Ppo
from tf_policy_dists.training.algorithms.value_function import Estimates, Returns
from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.envs.environment import take_rows
from tf_policy_dists.training.gradients.compilation import score_rows
from tf_policy_dists.training.networks.group_critic import GroupCritic, member_rows
from tf_policy_dists.training.networks.variable_names import name_variables

logger = logging.getLogger(__name__)


class GroupValueFunction(Returns):
    """A `ValueFunction` for groups. Its values have 2 * S columns: each signal's V, then its Q."""

    def __init__(
        self, setup: AlgorithmSetup, lambd: float, normalize_rewards: bool = False
    ) -> None:
        super().__init__(setup, lambd, normalize_rewards)
        policy, count = setup.policy, len(setup.reward_signals)
        if policy.contract.roles.value is not None:
            logger.warning(
                "POCA has a critic of its own, so it doesn't train the output 'value' of `model`."
            )
        self._action_features = setup.action_features
        self.critic = GroupCritic(setup.builder, policy, self._action_features.size, count)
        self._variables |= name_variables("critic", self.critic.weights)
        self._evaluate = score_rows(self)
        self._evaluate_next = score_rows(lambda x: self.critic.values(x.inputs, x.is_present))

    def __call__(self, members: Any, run: Any = None) -> tf.Tensor:
        """The values and baselines [B, 2 * S] of `Members` that are tensors."""
        actions = self._action_features(tf.nest.map_structure(member_rows, members.actions))
        return self.critic.values_and_baselines(members.inputs, actions, members.is_present)

    def estimate(self, trajectory: Trajectory) -> Estimates:
        """The values and baselines, their targets, and the advantages of a group's trajectory."""
        group = trajectory.group
        assert group is not None
        outputs = self._evaluate(group.members)
        values, baselines = np.split(outputs, 2, axis=1)
        # An agent's last step is a cut in the group's episode, unless that has ended too.
        is_cut = (trajectory.terminated | trajectory.truncated) & ~group.terminated
        returns = self.from_values(
            trajectory._replace(
                rewards=group.rewards, terminated=group.terminated, truncated=is_cut
            ),
            values,
            lambda rows: self._evaluate_next(take_rows(group.next_members, rows)),
        )
        return Estimates(
            outputs,
            np.tile(returns.targets, 2),
            (returns.targets - baselines).mean(axis=1),
            returns.metrics | self.summaries("Baseline Estimate", baselines),
        )


class Poca(Ppo):
    """PPO's update, on trajectories and values of groups. The losses weigh as in ML-Agents."""

    needs_groups = True
    critic_class = GroupValueFunction
    critic_losses: Mapping[str, float] = {"Losses/Value Loss": 1.0, "Losses/Baseline Loss": 0.5}
