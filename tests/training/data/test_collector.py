import keras
import numpy as np
import optree
import pytest
from gymnasium import spaces

import tf_policy_dists as tpd
from tf_policy_dists.training.data.actor import Actor
from tf_policy_dists.training.data.collector import Collector, blank_trajectory
from tf_policy_dists.training.data.replay_buffer import ReplayBuffer
from tf_policy_dists.training.envs.environment import Agents, Steps
from tf_policy_dists.training.networks.policy_network import PolicyNetwork

LINE = spaces.Box(-np.inf, np.inf, (1,))


@pytest.fixture(scope="module")
def actor():
    """A standard normal policy, whose state is the sum of the episode's observations."""
    x, state = keras.Input((1,), name="x"), keras.Input((1,), name="state")
    outputs = tpd.GaussianHead(1, kernel_initializer="zeros")(x)
    model = keras.Model([x, state], {**outputs, "next_state": state + x})
    return Actor(PolicyNetwork(model, LINE, None), jit_compile=False, with_log_probs=True)


def make_collector(actor, time_horizon=64, seed_hold_steps=1):
    return Collector("A", actor, np.random.default_rng(0), time_horizon, seed_hold_steps)


def agents(rows, truncated=None):
    """From rows of (id, observation, reward)."""
    ids, observations, rewards = np.array(rows, float).T
    return Agents(ids.astype(int).tolist(), observations[:, None], rewards, None, truncated)


def described(steps):
    x, next_x = steps.inputs["x"][:, 0], steps.next_inputs["x"][:, 0]
    columns = (x, steps.rewards, next_x, steps.terminated, steps.truncated, steps.ends_episode)
    return sorted(zip(*(column.tolist() for column in columns), strict=True))


def test_each_outcome_goes_to_the_agent_and_the_decision_that_earned_it(actor):
    collector = make_collector(actor)
    script = [
        Steps(agents([(7, 10, 99), (3, 20, 99), (4, 30, 99)])),
        Steps(agents([(3, 21, 1)]), agents([(555, 0, 99)], [False])),
        Steps(None),
        Steps(agents([(3, 40, 99), (7, 11, 2)]), agents([(3, 22, 3)], [False])),
        Steps(None, agents([(7, 12, 4)], [True])),
    ]
    actions, episodes = [], []
    for steps in script:
        episodes += collector.receive(steps)
        actions.append(collector.act())
    assert [None if each is None else len(each) for each in actions] == [3, 1, None, 2, None]
    assert [(x.reward, x.length) for x in episodes] == [(4, 2), (6, 2)]
    first = collector.drain()
    assert described(first) == [
        (10, 2, 11, False, False, False),
        (11, 4, 12, False, True, True),
        (20, 1, 21, False, False, False),
        (21, 3, 22, True, False, True),
    ]
    assert first.inputs["state"][:, 0].tolist() == [0, 10, 0, 20]
    assert first.next_inputs["state"][:, 0].tolist() == [10, 21, 20, 41]
    layouts = [
        optree.tree_map(lambda x: (x.shape, x.dtype), x)
        for x in (first, blank_trajectory(actor, 4))
    ]
    assert layouts[0] == layouts[1]

    # Two decisions were still waiting. They keep their actions and log-probs through the drain.
    collector.receive(Steps(agents([(4, 31, 5), (3, 41, 6)])))
    second = collector.drain()
    assert described(second) == [(30, 5, 31, False, True, False), (40, 6, 41, False, True, False)]
    taken = np.array([actions[0][2], actions[3][0]])
    np.testing.assert_array_equal(second.actions, taken)
    expected = -0.5 * (taken**2 + np.log(2 * np.pi))
    np.testing.assert_allclose(second.log_probs, expected, rtol=1e-5)


@pytest.mark.parametrize("is_drained", [False, True])
def test_an_abandoned_episode_neither_ends_nor_runs_on_into_the_next(actor, is_drained):
    collector = make_collector(actor)
    for _ in range(2):
        collector.receive(Steps(agents([(0, 0, 1)])))
        collector.act()
    parts = [collector.drain()] if is_drained else []
    collector.abandon_episodes()
    for steps in (Steps(agents([(0, 0, 0)])), Steps(None, agents([(0, 0, 2)]))):
        collector.receive(steps)
        collector.act()
    parts.append(collector.drain())
    steps = optree.tree_map(lambda *arrays: np.concatenate(arrays), *parts)
    assert steps.agent_ids[0] != steps.agent_ids[1]
    assert (steps.ends_episode.tolist(), steps.truncated.tolist()) == ([0, 1], [1, 0])


def test_an_agent_holds_its_own_noise_for_the_set_number_of_steps(actor):
    collector, actions = make_collector(actor, seed_hold_steps=3), []
    for _ in range(7):
        collector.receive(Steps(agents([(0, 0, 0), (1, 0, 0)])))
        actions.append(collector.act()[:, 0])
    assert (np.diff(actions, axis=0) != 0).T.tolist() == [[False, False, True] * 2] * 2
    assert len(np.unique(actions)) == 6


def test_an_environment_that_overwrites_its_arrays_changes_no_stored_step(actor):
    collector, step = make_collector(actor), agents([(0, 1, 0)])
    step = step._replace(observations=step.observations.astype(np.float32))
    collector.receive(Steps(step))
    action = collector.act()
    taken, action[:], step.observations[:] = action.copy(), 99, 2
    collector.receive(Steps(step))
    trajectory = collector.drain()
    assert (trajectory.inputs["x"], trajectory.actions) == (1, taken)


@pytest.mark.parametrize(
    ("deciding", "error", "message"),
    [
        (agents([(0, 0, 0), (9, np.inf, 0)]), FloatingPointError, "agent 9 a non-finite 'x'"),
        (agents([(0, 0, np.nan)]), FloatingPointError, "agent 0 the reward nan"),
        (Agents([0], np.zeros((1, 2)), np.zeros(1)), ValueError, r"must have shape \(1, 1\)"),
        (agents([(0, 0, 0)])._replace(action_mask=np.ones((1, 2))), ValueError, "every decision"),
    ],
)
def test_a_bad_step_is_named(actor, deciding, error, message):
    collector = make_collector(actor)
    collector.receive(Steps(agents([(0, 0, 0)])))
    collector.act()
    with pytest.raises(error, match=message):
        collector.receive(Steps(deciding))


def test_the_replay_buffer_keeps_only_the_newest(actor):
    buffer, random = ReplayBuffer(4), np.random.default_rng(0)
    for added, kept in [
        ([1, 2], [1, 2]),
        ([3, 4, 5], [2, 3, 4, 5]),
        (range(6, 12), [8, 9, 10, 11]),
    ]:
        steps = blank_trajectory(actor, len(added))
        steps.rewards[:] = steps.inputs["x"][:, 0] = added
        buffer.add(steps)
        assert buffer.oldest_first().rewards.tolist() == kept
        sample = buffer.sample(100, random)
        assert np.unique(sample.rewards).tolist() == kept
        np.testing.assert_array_equal(sample.inputs["x"][:, 0], sample.rewards)


def test_two_agents_that_decide_under_one_id_are_refused(actor):
    with pytest.raises(ValueError, match="one id to two agents"):
        make_collector(actor).receive(Steps(agents([(5, 0, 0), (2, 0, 0), (5, 0, 0)])))


def test_a_long_stretch_of_the_same_agents_keeps_every_step_across_a_drain_and_a_reset(actor):
    collector, parts, episodes = make_collector(actor), [], []
    for time in range(41):
        step = agents([(9, time, time), (4, 100 + time, 1)])
        episodes += collector.receive(Steps(None, step) if time == 40 else Steps(step))
        step.rewards[:] = np.nan  # The environment may reuse its arrays.
        if time in (9, 40):
            parts.append(collector.drain())
        if time == 19:
            collector.abandon_episodes()
        collector.act()
    steps = optree.tree_map(lambda *arrays: np.concatenate(arrays), *parts)
    times = [time for time in range(40) if time != 19]
    expected = [(t, t + 1, t + 1) for t in times] + [(100 + t, 1, 101 + t) for t in times]
    assert [row[:3] for row in described(steps)] == expected
    assert [(x.reward, x.length) for x in episodes] == [(sum(range(21, 41)), 20), (20, 20)]
