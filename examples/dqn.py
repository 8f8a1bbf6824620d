"""Adds DQN (Mnih et al. 2015) to the trainer from outside the package, and learns masked Taxi.

The policy is the Q network: an `EpsilonGreedyHead` reads its scores as the values of the actions.
"""

import keras
import numpy as np
import tensorflow as tf

import tf_policy_dists as tpd
from tf_policy_dists.training import (
    OffPolicyAlgorithm,
    OffPolicyHyperparameters,
    register_algorithm,
)


class DqnHyperparameters(OffPolicyHyperparameters):
    """Epsilon falls from 1 to `final_epsilon` over the first `exploration_steps`."""

    final_epsilon: float = 0.05
    exploration_steps: int = 20_000


class Dqn(OffPolicyAlgorithm):
    """Q-learning for one Discrete action, on the sum of the reward signals."""

    @classmethod
    def default_head(cls, behavior, **options):
        options = {"epsilon": 1.0, **options}
        return tpd.head_for_space(behavior.action_space, "epsilon_greedy", **options)

    def __init__(self, setup):
        super().__init__(setup)
        self.head, *others = self.heads
        if others or not isinstance(self.head, tpd.EpsilonGreedyHead) or self.head.branches[1:]:
            raise ValueError(f"DQN needs one Discrete action, not {setup.action_space}.")
        self.target = self.make_target(self.policy_weights)
        self.optimizer = keras.optimizers.Adam()
        self.build_optimizer(self.optimizer)

    def update(self, trajectory, step, random):
        hyper = self.hyperparameters
        epsilon = np.interp(step, [0, hyper.exploration_steps], [1.0, hyper.final_epsilon])
        self.head.epsilon.assign(epsilon)
        metrics = super().update(trajectory, step, random)
        return metrics and metrics | {"Policy/Epsilon": epsilon}

    def gradient_step(self, batch):
        with self.target.in_use():
            (after,) = self.run_policy(batch.next_inputs).distribution.leaves()
        # `params` also scores masked actions. The greedy action is the best one that is allowed.
        targets = batch.q_targets(value_of(after.deterministic_sample(), after.params))
        with tf.GradientTape() as tape:
            (before,) = self.run_policy(batch.inputs).distribution.leaves()
            values = value_of(batch.raw_actions, before.params)
            loss = tf.reduce_mean(tpd.losses.value_loss(values, targets))
        self.minimize(self.optimizer, loss, tape, batch.learning_rate)
        self.target.follow(batch.tau)
        return {"Losses/Q Loss": loss, "Policy/Q Value": tf.reduce_mean(values)}


def value_of(actions, q_values):
    """[B], from the indices `actions` [B, 1] and `q_values` [B, N]."""
    return tf.gather(q_values, actions[:, 0], batch_dims=1)


register_algorithm("dqn", Dqn, DqnHyperparameters)

SETTINGS = {
    "env_settings": {"num_envs": 16},
    "default_settings": {
        "trainer_type": "dqn",
        "max_steps": 80_000,
        "summary_freq": 10_000,
        "checkpoint_interval": 80_000,
        "hyperparameters": {
            "buffer_size": 80_000,
            "steps_per_update": 16,
            "learning_rate": 3e-3,
            "learning_rate_schedule": "linear",
            "tau": 0.05,
            "exploration_steps": 50_000,
        },
        "network_settings": {"num_layers": 1, "activation": "relu"},
        "reward_signals": {"extrinsic": {"gamma": 0.95, "strength": 0.1}},
    },
}

if __name__ == "__main__":
    result = tpd.train("Taxi-v4", SETTINGS, run_id="dqn", seed=0, force=True)["Taxi-v4"]
    returns = tpd.evaluate(result.export_path, "Taxi-v4", episodes=100, seed=1000)
    print(f"The export at {result.export_path} earns a mean return of {returns.mean():.1f}")
