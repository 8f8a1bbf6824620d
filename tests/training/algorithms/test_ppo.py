import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.training.toy_tasks import Aim, Guess, Recall, config, saved
from tf_policy_dists import losses
from tf_policy_dists.training.algorithms.algorithm import AlgorithmSetup
from tf_policy_dists.training.algorithms.value_function import ValueFunction
from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.data.actor import Actor
from tf_policy_dists.training.data.collector import Collector
from tf_policy_dists.training.envs.environment import Agents, Steps
from tf_policy_dists.training.networks.policy_network import PolicyNetwork
from tf_policy_dists.training.rewards.reward_signal import ExtrinsicReward
from tf_policy_dists.training.settings import rewards

pytestmark = pytest.mark.slow


class Metrics(tpd.Callback):
    def __init__(self):
        self.seen = []

    def on_update(self, run, metrics):
        self.seen.append(metrics)


def test_a_trajectory_cut_at_the_time_horizon_bootstraps_each_signal_from_the_cut():
    x = keras.Input((1,), name="x")
    value = keras.ops.concatenate([10 * x, 100 * x], axis=1)
    model = keras.Model(x, {**tpd.GaussianHead(1)(x), "value": value})
    policy = PolicyNetwork(model, spaces.Box(0, 9, (1,)), None)
    collector = Collector("A", Actor(policy, False, True), np.random.default_rng(0), time_horizon=2)
    # One episode through the observations 0 to 5, which pays 1 for each step and then terminates.
    for time in range(6):
        agent = Agents([0], np.full((1, 1), time), np.ones(1))
        collector.receive(Steps(agent) if time < 5 else Steps(None, agent))
        collector.act()
    signals = [
        ExtrinsicReward(rewards.ExtrinsicSettings(gamma=gamma, strength=strength), None)
        for gamma, strength in [(0.5, 1), (1, 2)]
    ]
    setup = AlgorithmSetup(
        settings=None,
        action_space=None,
        policy=policy,
        builder=None,
        reward_signals=signals,
        cluster=Cluster(),
    )
    estimates = ValueFunction(setup, lambd=1.0).estimate(collector.drain())

    first = [1 + 0.5 + 0.25 * 20, 1 + 0.5 * 20, 1 + 0.5 + 0.25 * 40, 1 + 0.5 * 40, 1]
    second = [2 + 2 + 200, 2 + 200, 2 + 2 + 400, 2 + 400, 2]
    targets, values = np.transpose([first, second]), np.outer(range(5), [10, 100])
    np.testing.assert_allclose(estimates.targets, targets)
    np.testing.assert_allclose(estimates.advantages, (targets - values).mean(axis=1))
    explained = 1 - np.var(targets - values) / np.var(targets)
    assert estimates.metrics["Policy/Explained Variance"] == pytest.approx(explained)


def test_unchanged_weights_give_ratios_of_one_through_memory_and_masks(train, monkeypatch):
    worst, plain = tf.Variable(-1.0), losses.clipped_surrogate

    def watched(new, old, *others):
        worst.assign(tf.maximum(worst, tf.reduce_max(abs(new - old))))
        return plain(new, old, *others)

    monkeypatch.setattr(losses, "clipped_surrogate", watched)
    # Large weights make the log-probs depend on the state, and 5 doesn't divide an episode.
    head = tpd.head_for_space(
        Recall.action_space, kernel_initializer=keras.initializers.RandomNormal(0, 5)
    )
    network, metrics = {"memory": {"sequence_length": 5, "memory_size": 8}}, Metrics()
    settings = config(network=network, hyper={"learning_rate": 0}, max_steps=400)
    train(Recall, settings, head=head, callbacks=[metrics])
    assert 0 <= worst.numpy() < 1e-5
    assert metrics.seen[-1]["Policy/Approximate KL"] < 1e-9
    assert metrics.seen[-1]["Policy/Clip Fraction"] == 0


@pytest.mark.parametrize(("target_kl", "gradient_steps"), [(1e-9, 1), (1e3, 2 * 4)])
def test_an_update_stops_before_the_first_minibatch_past_target_kl(
    train, target_kl, gradient_steps
):
    hyper, metrics = {"target_kl": target_kl, "learning_rate_schedule": "constant"}, Metrics()
    settings = config(hyper={**hyper, "epsilon": 1e-4}, max_steps=128, jit_compile=target_kl < 1)
    train(Aim, settings, callbacks=[metrics])
    assert saved("results/Aim")[1]["optimizer/iteration"] == gradient_steps
    # Only the first minibatch meets the weights that acted. Later, nearly all ratios move.
    visited = max(gradient_steps, 2)
    assert metrics.seen[0]["Policy/Clip Fraction"] == pytest.approx(1 - 1 / visited, abs=0.05)


@pytest.mark.parametrize("trainer_type", ["ppo", "sac"])
def test_an_output_that_no_loss_reads_is_left_as_it_was(train, trainer_type):
    x, head, extra = keras.Input((1,)), tpd.MultiCategoricalHead([2]), keras.layers.Dense(1)
    model = keras.Model(x, {**head(x), "extra": extra(x)})
    head_before, extra_before = head.get_weights(), extra.get_weights()
    hyper = {"learning_rate_schedule": "constant"}
    train(Guess, config(trainer_type, hyper=hyper, max_steps=128, jit_compile=False), model=model)
    np.testing.assert_equal(extra.get_weights(), extra_before)
    assert (head.get_weights()[0] != head_before[0]).all()


@pytest.mark.parametrize(("way", "gaussians"), [("total", 3), ("per_dimension", 1)])
def test_the_entropy_per_dimension_averages_only_continuous_parts(train, way, gaussians):
    class Mixed(Guess):
        action_space = spaces.Dict(
            move=spaces.Box(-np.inf, np.inf, (3,)), press=spaces.MultiDiscrete([2, 5])
        )

        def score(self, action):
            return 0.0

    head = tpd.head_for_space(Mixed.action_space, kernel_initializer="zeros")
    hyper, metrics = {"learning_rate": 0, "entropy": way}, Metrics()
    settings = config(hyper=hyper, max_steps=128, jit_compile=False)
    train(Mixed, settings, head=head, callbacks=[metrics])
    expected = gaussians * 0.5 * np.log(2 * np.pi * np.e) + np.log(2) + np.log(5)
    assert metrics.seen[0]["Policy/Entropy"] == pytest.approx(expected, rel=1e-5)
