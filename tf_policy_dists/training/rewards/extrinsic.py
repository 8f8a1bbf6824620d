"""The environment's own reward."""

import numpy as np

from tf_policy_dists.training.data.trajectory import Trajectory
from tf_policy_dists.training.rewards.reward_signal import RewardSignal


class ExtrinsicReward(RewardSignal):
    """Passes on the reward that the environment gave."""

    def rewards(self, trajectory: Trajectory) -> np.ndarray:
        return trajectory.rewards
