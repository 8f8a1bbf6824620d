"""Adds TD3 (Fujimoto et al. 2018) to the trainer from outside the package, and learns Pendulum.

The policy ends in a `DeterministicHead`, whose noise explores, and also smooths the target action.
"""

import gymnasium
import keras
import numpy as np
import tensorflow as tf

import tf_policy_dists as tpd
from tf_policy_dists.training import (
    Critic,
    OffPolicyAlgorithm,
    OffPolicyHyperparameters,
    register_algorithm,
)


class Td3Hyperparameters(OffPolicyHyperparameters):
    """The policy and the targets take one step for every `policy_delay` of the critics."""

    policy_delay: int = 2


class Td3(OffPolicyAlgorithm):
    """Two critics of the sum of the reward signals, and a policy that climbs the first."""

    @classmethod
    def default_head(cls, behavior, **options):
        space = behavior.action_space
        if not isinstance(space, gymnasium.spaces.Box) or not space.is_bounded():
            raise ValueError(f"TD3 needs a bounded Box action, not {space}. Use SAC or PPO.")
        radius = float(np.min(space.high - space.low)) / 2
        usual = {"tanh_squash": True, "noise_sigma": 0.2 * radius, "noise_clip": 0.5 * radius}
        return tpd.head_for_space(space, "deterministic", **usual | options)

    def __init__(self, setup):
        super().__init__(setup)
        size = self.action_features.size
        self.critics = [Critic(setup, name, action_size=size) for name in ("q1", "q2")]
        weights = self.critics[0].weights | self.critics[1].weights
        self.target = self.make_target(self.policy_weights | weights)
        self.policy_adam, self.critic_adam = keras.optimizers.Adam(), keras.optimizers.Adam()
        self.build_optimizer(self.policy_adam)
        self.build_optimizer(self.critic_adam, weights, with_policy=False, name="critics")

    def q_values(self, inputs, actions):
        return [critic(inputs, self.action_features(actions))[:, 0] for critic in self.critics]

    def gradient_step(self, batch):
        with self.target.in_use():
            actions = self.run_policy(batch.next_inputs).distribution.sample(seed=batch.seeds)
            targets = batch.q_targets(tf.minimum(*self.q_values(batch.next_inputs, actions)))
        with tf.GradientTape() as tape:
            q_values = self.q_values(batch.inputs, batch.actions)
            loss = tf.reduce_mean([tpd.losses.value_loss(q, targets) for q in q_values])
        self.minimize(self.critic_adam, loss, tape, batch.learning_rate)
        is_due = self.critic_adam.iterations % self.hyperparameters.policy_delay == 0
        tf.cond(is_due, lambda: self.policy_step(batch), lambda: None)
        return {"Losses/Q Loss": loss, "Policy/Q Value": tf.reduce_mean(q_values)}

    def policy_step(self, batch):
        with tf.GradientTape() as tape:
            actions = self.run_policy(batch.inputs).distribution.deterministic_sample()
            loss = -tf.reduce_mean(self.q_values(batch.inputs, actions)[0])
        self.minimize(self.policy_adam, loss, tape, batch.learning_rate)
        self.target.follow(batch.tau)


register_algorithm("td3", Td3, Td3Hyperparameters)

SETTINGS = {
    "env_settings": {"num_envs": 4},
    "default_settings": {
        "trainer_type": "td3",
        "max_steps": 14_000,
        "summary_freq": 2000,
        "hyperparameters": {"buffer_init_steps": 1000, "steps_per_update": 2, "tau": 0.02},
        "reward_signals": {"extrinsic": {"gamma": 0.98, "strength": 0.1}},
    },
}

if __name__ == "__main__":
    result = tpd.train("Pendulum-v1", SETTINGS, run_id="td3", seed=0, force=True)["Pendulum-v1"]
    returns = tpd.evaluate(result.export_path, "Pendulum-v1", episodes=20, seed=1000)
    print(f"The export at {result.export_path} earns a mean return of {returns.mean():.1f}")
