"""The pace and the batches of an `OffPolicyAlgorithm`."""

import numpy as np
import pytest
import tensorflow as tf

from tests.training.toy_tasks import Guess, saved
from tf_policy_dists import training

SIZE = 1000  # Batches this large make a short run long enough for XLA.


class Numbered(Guess):
    """Step n pays n, and ends its episode unless n is a multiple of 3."""

    count = 0

    def step(self, action):
        self.count += 1
        return self.observe(), float(self.count), self.count % 3 > 0, False, {}


class Audit(training.OffPolicyAlgorithm):
    """Learns nothing. It counts its steps, and those whose batch repeats or has wrong targets."""

    def __init__(self, setup):
        super().__init__(setup)
        self.steps, self.faults = self.add_variable("steps", 0), self.add_variable("faults", 0)
        self.last_rewards = self.add_variable("last_rewards", np.zeros(SIZE))

    def gradient_step(self, batch):
        rewards = batch.rewards[:, 0]
        expected = rewards + tf.where(rewards % 6 == 0, 0.5 * 10, 0.0)
        is_wrong = tf.reduce_any(batch.q_targets(tf.fill([SIZE], 10.0)) != expected)
        is_repeat = tf.reduce_all(rewards == self.last_rewards)
        self.faults.assign_add(tf.cast(is_wrong | is_repeat, tf.float32))
        self.last_rewards.assign(rewards)
        self.steps.assign_add(1)
        return {}


training.register_algorithm("audit", Audit, training.OffPolicyHyperparameters)


@pytest.mark.slow
@pytest.mark.parametrize(("steps_per_update", "expected"), [(1, 102), (0.25, 408), (3, 34)])
def test_gathered_steps_keep_the_pace_and_each_get_a_new_batch(train, steps_per_update, expected):
    hyper = {"batch_size": SIZE, "buffer_size": 10_000, "steps_per_update": steps_per_update}
    behavior = {
        "trainer_type": "audit",
        "hyperparameters": hyper,
        "reward_signals": {"extrinsic": {"gamma": 0.5, "strength": 2}},
        "max_steps": SIZE + 101,  # Learning starts with the step that completes one batch.
    }
    train(Numbered(), {"default_settings": behavior})
    _, arrays = saved("results/Numbered")
    assert (arrays["steps"], arrays["faults"]) == (expected, 0)
