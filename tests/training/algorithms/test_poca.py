import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.layers.cases import FEATURES, all_cases
from tests.training.data.scripted_groups import LINE, agents, collected
from tests.training.toy_tasks import SIGN, Hybrid, Senses, config, logged, saved
from tf_policy_dists.training.algorithms import poca
from tf_policy_dists.training.algorithms.algorithm import AlgorithmSetup
from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.data.actor import Actor
from tf_policy_dists.training.data.collector import Collector
from tf_policy_dists.training.envs.environment import Agents, Behavior, Environment, Steps
from tf_policy_dists.training.networks.builder import NetworkBuilder
from tf_policy_dists.training.networks.policy_network import PolicyNetwork
from tf_policy_dists.training.rewards.reward_signal import ExtrinsicReward
from tf_policy_dists.training.settings import rewards
from tf_policy_dists.training.settings.networks import NetworkSettings

pytestmark = pytest.mark.slow

# Agent 1 leaves after one step. Agent 2 takes three, and then the group's episode terminates.
LEAVING = [
    Steps(agents(0, {1: 0, 2: 0})),
    Steps(agents(1, {2: 3}), agents(1, {1: -1})),
    Steps(agents(2, {2: 4})),
    Steps(None, agents(3, {2: 0}, group_reward=8)),
]


class SumCritic:
    """V is the sum of the members' observations, and Q is V plus the sum of the mates' actions."""

    def __init__(self, builder, policy, action_size, outputs):
        self._outputs, self.weights = outputs, []

    def values(self, inputs, is_present):
        return self._sum(inputs["x"][..., 0], is_present)

    def values_and_baselines(self, inputs, actions, is_present):
        values = self.values(inputs, is_present)
        mates = self._sum(tf.reshape(actions, tf.shape(is_present))[:, 1:], is_present[:, 1:])
        return tf.concat([values, values + mates], 1)

    def _sum(self, numbers, is_present):
        total = tf.reduce_sum(tf.where(is_present, numbers, 0.0), 1, keepdims=True)
        return tf.tile(total, [1, self._outputs])


class Endless(ExtrinsicReward):
    name, ignores_termination = "Endless", True


def test_returns_and_advantages_follow_the_group_past_an_agent_that_leaves(monkeypatch):
    monkeypatch.setattr(poca, "GroupCritic", SumCritic)
    # Each action is minus the observation.
    x = keras.Input((1,), name="x")
    head = tpd.GaussianHead(1, kernel_initializer=keras.initializers.Constant(-1))
    policy = PolicyNetwork(keras.Model(x, head(x)), LINE, None)
    actor = Actor(policy, False, deterministic=True)
    trajectory = collected(
        Collector("A", actor, np.random.default_rng(0), 64, with_groups=True), LEAVING
    )
    assert trajectory.inputs["x"][:, 0].tolist() == [10, 20, 21, 22]
    signals = [
        ExtrinsicReward(rewards.ExtrinsicSettings(gamma=0.5), None),
        Endless(rewards.ExtrinsicSettings(gamma=1, strength=2), None),
    ]
    setup = AlgorithmSetup(
        settings=None,
        action_space=None,
        policy=policy,
        builder=NetworkBuilder(NetworkSettings()),
        reward_signals=signals,
        cluster=Cluster(),
    )
    estimates = poca.GroupValueFunction(setup, lambd=0.5).estimate(trajectory)

    values, baselines = [30, 30, 21, 22], [30 - 20, 30 - 10, 21, 22]
    # G[t] = r[t] + gamma * (V[t + 1] + G[t + 1]) / 2, with the rewards 3 - 1, 4 and 8.
    # The leaver's goes on with V = 21, of the agent that remains.
    first = [2 + 0.5 * 21, 2 + 0.5 * (21 + 11.5) / 2, 4 + 0.5 * (22 + 8) / 2, 8]
    # The second signal doubles the rewards, and goes on with V = 23 after the group's last step.
    second = [4 + 21, 4 + (21 + 38.5) / 2, 8 + (22 + 39) / 2, 16 + 23]
    np.testing.assert_allclose(estimates.values.T, [values, values, baselines, baselines])
    np.testing.assert_allclose(estimates.targets.T, [first, second, first, second])
    np.testing.assert_allclose(estimates.advantages, np.mean([first, second], 0) - baselines)
    assert estimates.metrics["Policy/Extrinsic Baseline Estimate"] == np.mean(baselines)


class Volunteers(Environment):
    """Groups of two or three. Each agent sees a sign, and may leave at once or stay for a step.

    The group earns 1 after that step if exactly the agent with the sign +1 has left. Those who
    stay see whether it has.
    """

    name = "Volunteers"
    has_fixed_behaviors = True
    GROUPS = 8

    def __init__(self):
        self.behaviors = {"A": Behavior(SIGN, spaces.Discrete(2))}

    def reset(self, seed):
        self.random = np.random.default_rng(seed)
        return {"A": Steps(self._new_groups())}

    def step(self, actions):
        if self.staying is not None:
            ended = self._agents(self.staying, self.has_won)
            return {"A": Steps(self._new_groups(), ended)}
        leaves = actions["A"] == 1
        self.has_won = ~np.isin(self.groups, self.groups[leaves != (self.signs > 0)])
        self.staying = np.flatnonzero(~leaves)
        self.signs = 0.5 * self.has_won
        return {"A": Steps(self._agents(self.staying), self._agents(np.flatnonzero(leaves)))}

    def close(self):
        pass

    def _new_groups(self):
        sizes = self.random.integers(2, 4, self.GROUPS)
        self.groups, self.staying = np.repeat(np.arange(1, self.GROUPS + 1), sizes), None
        self.signs = np.where(np.diff(self.groups, prepend=0), 1.0, -1.0)
        return self._agents(np.arange(len(self.groups)))

    def _agents(self, ids, has_won=None):
        zeros = np.zeros(len(ids))
        earned = zeros if has_won is None else has_won[ids].astype(float)
        signs, groups = self.signs[ids, None], self.groups[ids]
        return Agents(ids.tolist(), signs, zeros, groups=groups, group_rewards=earned)


def test_an_agent_learns_to_leave_for_its_group_with_one_compilation(train, monkeypatch):
    traces, plain = [], poca.Poca._loss
    monkeypatch.setattr(poca.Poca, "_loss", lambda *x: traces.append(1) or plain(*x))
    settings = config("poca", gamma=0.9, max_steps=4000, summary_freq=1000)
    train(Volunteers(), settings, num_envs=1)
    tags = logged("results/Volunteers/A")
    assert list(tags["Environment/Group Cumulative Reward"].values())[-1] > 0.9
    assert {"Losses/Baseline Loss", "Policy/Extrinsic Baseline Estimate"} <= tags.keys()
    assert len(traces) == 1


def test_it_learns_a_gymnasium_task_with_masks_and_hybrid_actions(train):
    assert np.mean(train(Hybrid, config("poca", max_steps=5000)).returns) > 0.7


def test_a_run_with_memory_images_and_curiosity_resumes_with_all_its_state(train):
    network = {"normalize": True, "memory": {"sequence_length": 2, "memory_size": 4}}
    signals = {"extrinsic": {}, "curiosity": {"network_settings": {"hidden_units": 4}}}
    settings = config("poca", network, max_steps=64, reward_signals=signals, jit_compile=False)
    train(Senses, settings)
    header, before = saved("results/Senses")
    assert before["optimizer/iteration"] > 0
    train(Senses, settings, resume=True, max_steps=72)
    assert saved("results/Senses")[0]["steps"] == header["steps"] + 8
    np.testing.assert_equal(saved("results/Senses")[1], before)


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_the_baseline_reads_the_actions_of_every_head(case):
    x = keras.Input((FEATURES,), name="x")
    model = keras.Model(x, case.make()(case.inputs(x)))
    policy = PolicyNetwork(model, spaces.Box(-9, 9, (FEATURES,)), None)
    collector = Collector("A", Actor(policy, False), np.random.default_rng(0), 64, with_groups=True)
    group = Agents([1, 2], np.eye(2, FEATURES), np.zeros(2), groups=[1, 1])
    trajectory = collected(collector, [Steps(group)] * 9)
    builder = NetworkBuilder(NetworkSettings(hidden_units=8, num_layers=0))
    signals = [ExtrinsicReward(rewards.ExtrinsicSettings(), None)]
    setup = AlgorithmSetup(
        settings=None,
        action_space=case.action_space,
        policy=policy,
        builder=builder,
        reward_signals=signals,
        cluster=Cluster(),
    )
    function = poca.GroupValueFunction(setup, 0.5)
    members = tf.nest.map_structure(tf.constant, trajectory.group.members)
    values, baselines = function(members).numpy()[:8].T
    assert np.ptp(values) < 1e-6
    assert (np.ptp(baselines) > 1e-6) == case.is_random
