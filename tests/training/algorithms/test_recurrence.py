import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_policy_dists as tpd
from tests.training.toy_tasks import Corridor, Recall, config, saved
from tf_policy_dists.training.algorithms.recurrence import unroll
from tf_policy_dists.training.data.trajectory import sequences


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, True])
def test_state_and_gradient_flow_along_an_episode_and_no_further(jit_compile):
    inputs = tf.range(1.0, 9.0)[:, None]
    continues = tf.constant([True, True, False, False, True, True, True, False])

    @tf.function(jit_compile=jit_compile)
    def states_and_gradient(decay):
        with tf.GradientTape() as tape:
            tape.watch(decay)
            states = unroll(lambda x, state: decay * state + x, inputs, 10 * inputs, continues, 4)
        return states, tape.gradient(states, decay)

    states, gradient = states_and_gradient(tf.constant(0.5))
    np.testing.assert_allclose(states[:, 0], [10, 6, 30, 40, 50, 30, 21, 80])
    # Three states depend on the decay d: 10d + 1, 50d + 5 and d(50d + 5) + 6.
    np.testing.assert_allclose(gradient, 10 + 50 + 55)


def test_a_sequence_stays_within_its_trajectory_and_is_padded_with_its_last_step():
    rows, is_real = sequences(np.isin(np.arange(10), [1, 8, 9]), 3)
    assert rows.tolist() == [[0, 1, 1], [2, 3, 4], [5, 6, 7], [8, 8, 8], [9, 9, 9]]
    assert is_real.tolist() == [[True] * n + [False] * (3 - n) for n in (2, 3, 3, 1, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(("time_horizon", "sequences_per_episode"), [(64, 1), (2, 2)])
def test_padding_counts_toward_ppos_buffer_and_batch_as_in_mlagents(
    train, time_horizon, sequences_per_episode
):
    network = {"memory": {"sequence_length": 16, "memory_size": 4}}
    settings = config(network=network, max_steps=48, time_horizon=time_horizon, jit_compile=False)
    train(Recall, settings, num_envs=1)
    # 16 episodes of 3 steps. A batch of 64 holds 4 sequences, and there are 4 epochs.
    assert saved("results/Recall")[1]["optimizer/iteration"] == 16 * sequences_per_episode // 4 * 4


class Reported(tpd.Callback):
    def on_update(self, run, metrics):
        self.metrics = metrics


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["ppo", "sac"])
def test_state_that_holds_the_last_action_is_recomputed_from_the_action_taken(train, trainer):
    """The first action is a fair draw. After a 0 the second is too, and after a 1 it is certain."""

    class TwoSteps(Corridor):
        action_space = gymnasium.spaces.Discrete(2)

    room, last = keras.Input((), dtype="int64", name="room"), keras.Input((1,), name="last")
    head = tpd.MultiCategoricalHead([2], kernel_initializer=keras.initializers.Constant([[0, 30]]))
    outputs = head(last + 0 * keras.ops.cast(room, "float32")[:, None])
    next_last = keras.ops.cast(outputs["sample"], "float32")
    model = keras.Model([room, last], outputs | {"next_last": next_last})
    hyper = {"learning_rate": 0, "batch_size": 512, "buffer_size": 512}
    network = {"memory": {"sequence_length": 2, "memory_size": 2}}
    settings = config(trainer, network, hyper=hyper, max_steps=520, jit_compile=False)
    train(lambda: TwoSteps(False), settings, model=model, callbacks=[seen := Reported()])
    # From the greedy first action, 0, every step would have the entropy log(2).
    assert seen.metrics["Policy/Entropy"] == pytest.approx(0.75 * np.log(2), abs=0.06)
