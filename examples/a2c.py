"""Adds advantage actor-critic (A2C) to the trainer from outside the package, and learns CartPole.

The new algorithm gets the trainer's masks, checkpoints, evaluation, summaries and export.
"""

import keras
import numpy as np
import tensorflow as tf

import tf_policy_dists as tpd
from tf_policy_dists.training import Algorithm, Hyperparameters, ValueFunction, register_algorithm


class A2cHyperparameters(Hyperparameters):
    """The keys under `hyperparameters`, beside the sizes and the learning rate."""

    beta: float = 0.0
    lambd: float = 1.0


class A2c(Algorithm):
    """Takes one gradient step on each `buffer_size` steps, and then discards them."""

    is_on_policy = True

    def __init__(self, setup):
        super().__init__(setup)
        self.require_density()
        self.steps_per_update = self.hyperparameters.buffer_size
        self.critic = ValueFunction(setup, self.hyperparameters.lambd)
        self.optimizer = keras.optimizers.Adam(global_clipnorm=0.5)
        self.build_optimizer(self.optimizer, self.critic.critic_variables())
        self.compiled_step = self.compiled(self.gradient_step)

    def update(self, trajectory, step, random):
        estimates = self.critic.estimate(trajectory)
        rate = np.array(self.learning_rate(step), np.float32)
        seed = random.integers(2**62, size=trajectory.size)
        advantages, targets = estimates.advantages, estimates.targets
        metrics = self.compiled_step(trajectory, advantages, targets, rate, seed)
        return estimates.metrics | {tag: float(value) for tag, value in metrics.items()}

    def gradient_step(self, steps, advantages, targets, learning_rate, seed):
        with tf.GradientTape() as tape:
            run = self.run_policy(steps.inputs, steps.actions)
            log_prob = run.distribution.raw_log_prob(steps.raw_actions)
            policy_loss = -tf.reduce_mean(log_prob * advantages)
            values = self.critic(steps.inputs, run)
            value_loss = tf.reduce_mean(tpd.losses.value_loss(values, targets))
            entropy = tf.reduce_mean(run.distribution.estimate_entropy(seed=seed))
            loss = policy_loss + 0.5 * value_loss - self.hyperparameters.beta * entropy
        self.minimize(self.optimizer, loss, tape, learning_rate)
        return {
            "Losses/Policy Loss": policy_loss,
            "Losses/Value Loss": value_loss,
            "Policy/Entropy": entropy,
        }


register_algorithm("a2c", A2c, A2cHyperparameters)

SETTINGS = {
    "env_settings": {"num_envs": 8},
    "default_settings": {
        "trainer_type": "a2c",
        "max_steps": 200_000,
        "summary_freq": 10_000,
        "hyperparameters": {"batch_size": 128, "buffer_size": 128, "learning_rate": 2e-3},
        "network_settings": {"normalize": True, "hidden_units": 64, "activation": "tanh"},
        "evaluation": {"interval": 5000, "episodes": 20, "stop_at_return": 495},
    },
}

if __name__ == "__main__":
    result = tpd.train("CartPole-v1", SETTINGS, run_id="a2c", seed=0, force=True)["CartPole-v1"]
    returns = tpd.evaluate(result.export_path, "CartPole-v1", episodes=10, seed=1000)
    print(f"The export at {result.export_path} earns a mean return of {returns.mean():.1f}")
