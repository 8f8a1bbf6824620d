"""Each agent's observation is 10 * its id + the time, and its action is minus its observation."""

import pickle

import keras
import numpy as np
import pytest

from tests.training.data.scripted_groups import LINE, agents, collected
from tf_policy_dists import GaussianHead
from tf_policy_dists.training.data.actor import Actor
from tf_policy_dists.training.data.collector import Collector
from tf_policy_dists.training.envs.environment import Steps
from tf_policy_dists.training.networks.policy_network import PolicyNetwork


@pytest.fixture(scope="module")
def actor():
    x = keras.Input((1,), name="x")
    head = GaussianHead(1, kernel_initializer=keras.initializers.Constant(-1))
    return Actor(PolicyNetwork(keras.Model(x, head(x)), LINE, None), False, deterministic=True)


@pytest.fixture
def collector(actor):
    return Collector("A", actor, np.random.default_rng(0), 64, with_groups=True)


def described(trajectory):
    """For each own observation: the mates', the reward, the next group's, and whether it ended."""
    group = trajectory.group
    seen, present = group.members.inputs["x"][..., 0], group.members.is_present
    np.testing.assert_array_equal(seen[:, 0], trajectory.inputs["x"][:, 0])
    np.testing.assert_array_equal(group.members.actions[..., 0], -seen)
    later, later_present = group.next_members.inputs["x"][..., 0], group.next_members.is_present
    return {
        seen[row, 0]: (
            sorted(seen[row, present[row]][1:]),
            group.rewards[row],
            sorted(later[row, later_present[row]]),
            group.terminated[row],
        )
        for row in range(trajectory.size)
    }


def test_a_step_earns_every_members_reward_and_the_groups_once(collector):
    script = [
        Steps(agents(0, {1: 99, 2: 99, 3: 99, 4: 99, 5: 99}, [7, 8, 7, 0, 0], group_reward=99)),
        Steps(agents(1, {5: 16, 4: 8, 3: 4, 2: 2, 1: 1}, [0, 0, 7, 8, 7], [0, 0, 100, 200, 100])),
    ]
    assert described(collected(collector, script)) == {
        10: ([30], 105, [11, 31], False),
        30: ([10], 105, [11, 31], False),
        20: ([], 202, [21], False),
        40: ([], 8, [41], False),
        50: ([], 16, [51], False),
    }


def test_a_leaver_leads_to_those_who_remain_but_never_to_the_next_episode(collector):
    script = [
        Steps(agents(0, {1: 0, 2: 0, 3: 0})),
        Steps(agents(1, {2: 2, 3: 0}), agents(1, {1: -1})),
        Steps(agents(5, {1: 0, 2: 0}), agents(2, {2: 0, 3: 0}, group_reward=8)),
        Steps(None, agents(6, {1: 0, 2: 0}, truncated=[False, True])),
    ]
    assert described(collected(collector, script)) == {
        10: ([20, 30], 1, [21, 31], False),
        20: ([10, 30], 1, [21, 31], False),
        30: ([10, 20], 1, [21, 31], False),
        21: ([31], 8, [22, 32], True),
        31: ([21], 8, [22, 32], True),
        15: ([25], 0, [26], False),
        25: ([15], 0, [26], False),
    }


def test_an_episode_says_whether_its_agent_left_early(collector):
    collected(collector, [Steps(agents(time, {1: 0, 2: 0, 3: 0})) for time in range(2)])
    first = collector.receive(Steps(None, agents(2, {2: 0})))
    last = collector.receive(Steps(agents(3, {4: 0}), agents(3, {1: 0, 3: 0})))
    assert [*first.left_early, *last.left_early] == [True, False, False]


def test_members_that_take_turns_count_each_reward_once_and_see_no_later_action(collector):
    # The group earns 100, 200, 400 and 800 just before the times 1 to 4.
    script = [
        Steps(agents(0, {1: 0, 2: 0})),
        Steps(agents(1, {1: 1}, group_reward=100)),
        Steps(agents(2, {1: 2}, group_reward=200)),
        Steps(agents(3, {2: 4}, group_reward=700)),
        Steps(agents(4, {1: 8}, group_reward=1200)),
    ]
    assert described(collected(collector, script)) == {
        10: ([20], 101, [11, 20], False),
        11: ([20], 202, [12, 20], False),
        20: ([10], 707, [12, 23], False),
        12: ([20], 1212, [14, 23], False),
    }


@pytest.mark.parametrize("is_over", [False, True])
def test_a_leaver_between_decisions_waits_for_the_outcome(collector, is_over):
    outcome = agents(2, {2: 2}, group_reward=300)
    script = [
        Steps(agents(0, {1: 0, 2: 0})),
        Steps(None, agents(1, {1: 1}, group_reward=100)),
        Steps(None, outcome) if is_over else Steps(outcome),
        Steps(agents(3, {2: 1000})),
    ]
    steps = described(collected(collector, script))
    assert (steps[10], steps[20]) == (([20], 303, [22], is_over), ([10], 303, [22], is_over))


def test_agents_join_and_change_groups(collector):
    script = [
        Steps(agents(0, {1: 0, 2: 0}, [1, 2])),
        Steps(agents(1, {1: 1, 2: 2, 3: 99}, [2, 2, 2], [100, 200, 99])),
        Steps(agents(2, {1: 4, 2: 0, 3: 0, 4: 99}, [2, 2, 2, 1], [400, 400, 400, 99])),
    ]
    assert described(collected(collector, script)) == {
        10: ([], 101, [11, 21, 31], False),
        20: ([], 202, [11, 21, 31], False),
        11: ([21, 31], 404, [12, 22, 32], False),
        21: ([11, 31], 404, [12, 22, 32], False),
        31: ([11, 21], 404, [12, 22, 32], False),
    }


def test_a_reset_ends_every_group_and_the_padding_never_shrinks(collector):
    for time in range(2):
        collector.receive(Steps(agents(time, {1: 0, 2: 0, 3: 0})))
        collector.act()
    collector.abandon_episodes()
    steps = described(collected(collector, [Steps(agents(time, {1: 0})) for time in (5, 6)]))
    assert (steps[10], steps[15]) == (([20, 30], 0, [11, 21, 31], False), ([], 0, [16], False))
    later = collected(collector, [Steps(agents(7, {1: 0}))])
    assert later.group.members.is_present.tolist() == [[True, False, False]]


def test_a_collector_that_only_acts_holds_on_to_nothing(collector):
    collector.keeps_steps = False

    def size_after(times):
        for time in times:
            ended = agents(time, {time - 1: 0}, [time]) if time else None
            collector.receive(Steps(agents(time, {time: 0}, [time + 1]), ended))
            collector.act()
        held = {k: x for k, x in vars(collector).items() if k not in ("_actor", "_policy")}
        return len(pickle.dumps(held))

    # Only counters grow, by a byte each.
    assert -size_after(range(5)) + size_after(range(5, 300)) < 20


def test_a_group_reward_that_follows_a_leavers_last_reaches_the_whole_group(collector):
    script = [
        Steps(agents(0, {1: 0, 2: 0})),
        Steps(agents(1, {2: 0}, group_reward=300), agents(1, {1: 0}, group_reward=100)),
    ]
    steps = described(collected(collector, script))
    assert (steps[10][1], steps[20][1]) == (300, 300)


def test_a_late_joiner_earns_nothing_from_before_it_joined(collector):
    # The group earns 100, 200 and 400 just before the times 1 to 3.
    script = [
        Steps(agents(0, {1: 0})),
        Steps(agents(1, {2: 0})),
        Steps(agents(2, {1: 0}, group_reward=300)),
        Steps(agents(3, {2: 0, 1: 0}, group_reward=[600, 400])),
    ]
    steps = described(collected(collector, script))
    assert [steps[seen][1] for seen in (10, 21, 12)] == [300, 600, 400]
