import functools
import re

import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList

from tests.training.envs.toy_envs import VECTOR, Counter, Fixed
from tf_policy_dists.training.envs.command_line import parse_wrapper
from tf_policy_dists.training.envs.opening import open_environment


def counts(agents):
    observations = agents.observations
    return (observations["count"] if isinstance(observations, dict) else observations).tolist()


def vector(makers, mode, as_list=False):
    envs = SyncVectorEnv(makers, copy=False, autoreset_mode=mode)
    return open_environment(DictInfoToList(envs) if as_list else envs)


def own_copies(makers, **options):
    remaining = iter(makers)
    return open_environment(lambda: next(remaining)(), len(makers), **options)


OPENERS = {"copies": own_copies, "deferred": functools.partial(own_copies, defer_resets=True)} | {
    mode.name + "-list" * as_list: functools.partial(vector, mode=mode, as_list=as_list)
    for mode in AutoresetMode
    for as_list in (False, True)
}
every_opener = pytest.mark.parametrize("kind", OPENERS)


@pytest.mark.parametrize("source", ["info", "info-list", "observation", "method"])
@every_opener
def test_each_copy_is_an_agent_with_whole_episodes_and_current_masks(kind, source):
    seen = {0: [], 1: []}
    with OPENERS[kind]([lambda: Counter(2, source), lambda: Counter(3, source)]) as environment:
        deciding, ended = environment.reset(0)["Counter"]
        for _ in range(14):
            if ended:
                assert ended.rewards.tolist() == counts(ended)
                assert [info["n"] for info in ended.infos] == counts(ended)
                for agent, count, cut in zip(
                    ended.ids, counts(ended), ended.truncated, strict=True
                ):
                    seen[agent].append((count, "truncated" if cut else "terminated"))
                assert ended.action_mask.argmax(1).tolist() == counts(ended)
            actions = {}
            if deciding:
                actions["Counter"] = deciding.action_mask.argmax(1)
                for agent, count in zip(deciding.ids, counts(deciding), strict=True):
                    seen[agent].append(count)
            deciding, ended = environment.step(actions)["Counter"]
    assert seen[0][:9] == [0, 1, (2, "terminated")] * 3
    assert seen[1][:12] == [0, 1, 2, (3, "truncated")] * 3


def test_a_mask_in_the_observation_is_no_part_of_the_observation_space():
    with open_environment(Counter(source="observation")) as environment:
        assert list(environment.behaviors["Counter"].observation_space) == ["count"]


@every_opener
@pytest.mark.parametrize(("first", "later"), [("info", "none"), ("none", "info")])
def test_a_mask_that_comes_or_goes_is_an_error(kind, first, later):
    env = Counter(source=first)
    with OPENERS[kind]([lambda: env]) as environment:
        environment.reset(0)
        env.source = later
        with pytest.raises(ValueError, match="mask with every step"):
            environment.step({"Counter": np.array([0])})


def one_step(env, action=None):
    with open_environment(env) as environment:
        environment.reset(0)
        action = np.zeros(environment.num_agents, int) if action is None else action
        return environment.step({environment.name: action})[environment.name]


@pytest.mark.parametrize(
    "changes",
    [
        {"reward": np.array([0.5])},
        {"reward": [[np.float32(0.5)]]},
        {"terminated": np.array([1])},
        {"terminated": np.True_, "truncated": 1.0},
        {"observation": [1, 2]},
        {"observation": np.array([[1.0, 2.0]])},
        {"observation": (np.array([1]), np.array([2]))},
        {"info": None},
    ],
    ids=str,
)
def test_loose_values_are_converted(changes):
    ended = one_step(
        Fixed(**{"observation": np.float32([1, 2]), "terminated": True} | changes)
    ).ended
    assert (ended.observations.tolist(), ended.observations.dtype) == ([[1, 2]], np.float32)
    assert (ended.rewards.tolist(), ended.truncated.tolist()) == ([0.5], [False])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": None}, "`reward` must be numeric"),
        ({"reward": "1"}, "`reward` must be numeric"),
        ({"reward": [1, 2]}, "`reward` must be one number"),
        ({"truncated": {}}, "`truncated` must be numeric"),
        ({"info": 3}, "`step` must return"),
        ({"observation": [1, 2, 3]}, r"must have shape \(2,\)"),
        ({"observation": [1, [2]]}, "can't be made a NumPy array"),
        ({"space": spaces.Box(0, 1, (2, 3)), "observation": np.ones((3, 2))}, "has shape"),
        ({"space": spaces.Box(0, 255, (1,), np.uint8), "observation": [0.5]}, "0.5.*uint8"),
        ({"space": spaces.Box(0, 255, (1,), np.uint8), "observation": [256]}, "256.*uint8"),
        ({"space": spaces.Dict(a=VECTOR), "observation": {"b": 1}}, r"keys \['a'\]"),
        ({"space": spaces.Tuple([VECTOR]), "observation": ([1, 2], 3)}, "tuple of 1"),
    ],
)
def test_a_value_with_no_clear_meaning_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        one_step(Fixed(**changes))


def test_the_old_gym_api_is_named():
    env = Fixed()
    del env.result["truncated"]
    with pytest.raises(ValueError, match="old Gym API"):
        one_step(env)
    env.first = np.zeros(2)
    with pytest.raises(ValueError, match=r"must return \(observation, info\)"):
        one_step(env)


def test_an_action_is_a_member_of_its_space_and_a_copy():
    either = spaces.OneOf([spaces.Discrete(2), VECTOR])
    space = spaces.Dict(a=spaces.Box(0, 0.1, (1,), np.float64), b=either, c=VECTOR)
    env, ones = Fixed(action_space=space), np.ones((1, 2), np.float32)
    choice = np.array([[1]])
    one_step(env, {"a": np.float32([[0.1]]), "b": (choice, (choice, 2 * ones)), "c": ones})
    assert space.contains(env.action)
    assert (env.action["b"][0], env.action["b"][1].tolist()) == (1, [2, 2])
    assert not np.shares_memory(env.action["c"], ones)


@every_opener
@pytest.mark.parametrize(
    ("mask", "pairs"),
    [
        (np.ones(3, bool), [1, 1, 1, 1, 1, 1]),
        ([True, False, True], [1, 1, 1, 0, 1, 1]),
        (np.int8([0, 1, 2]), [1, 0, 0, 1, 1, 1]),
    ],
)
def test_only_gymnasiums_int8_codes_force_a_bit_on(kind, mask, pairs):
    env = Fixed(action_space=spaces.MultiBinary(3), first_info={"action_mask": mask})
    with OPENERS[kind]([lambda: env]) as environment:
        assert environment.reset(0)["Fixed"].deciding.action_mask.tolist() == [pairs]


@every_opener
def test_one_object_is_refused_as_several_copies(kind):
    env = Fixed()
    with pytest.raises(ValueError, match="same object"):
        OPENERS[kind]([lambda: wrappers.TimeLimit(env, 8)] * 4).__enter__()


INDICES = spaces.Dict(
    room=spaces.Discrete(3, start=-1),
    rest=spaces.Tuple([spaces.MultiDiscrete([2, 9], start=[1, 0]), spaces.MultiBinary(2), VECTOR]),
)


def indices(room=-1, cells=(2, 8), bits=(0, 1), position=(0, 0)):
    return {"room": room, "rest": (np.array(cells), np.int8(bits), np.float32(position))}


@every_opener
@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"room": 2}, r"observation\['room'\]` holds 2,"),
        ({"room": -2}, r"observation\['room'\]` holds -2,"),
        ({"cells": (3, 0)}, r"observation\['rest'\]\[0\]` holds 3,"),
        ({"cells": (0, 0)}, r"observation\['rest'\]\[0\]` holds 0,"),
        ({"bits": (1, 2)}, r"observation\['rest'\]\[1\]` holds 2,"),
    ],
)
def test_an_index_outside_its_space_is_named(kind, truncated, changes, message):
    observations = indices(), indices(**changes)
    makers = [lambda x=x: Fixed(INDICES, observation=x, truncated=truncated) for x in observations]
    with OPENERS[kind](makers) as environment:
        environment.reset(0)
        with pytest.raises(ValueError, match=message):
            environment.step({"Fixed": np.zeros(2, int)})


@every_opener
def test_a_box_may_be_overstepped_and_an_episode_may_terminate_off_the_grid(kind):
    makers = [
        lambda: Fixed(INDICES, observation=indices(room=1, position=(9.5, 0))),
        lambda: Fixed(INDICES, observation=indices(room=2), terminated=True),
    ]
    with OPENERS[kind](makers) as environment:
        environment.reset(0)
        deciding, ended = environment.step({"Fixed": np.zeros(2, int)})["Fixed"]
    assert deciding.observations["rest"][2][0].tolist() == [9.5, 0]
    assert ended.observations["room"].tolist() == [1]


@every_opener
def test_a_part_that_fits_no_network_is_named_with_a_remedy_that_works(kind):
    def make():
        parts = {"action_mask": spaces.MultiBinary(2), "mission": spaces.Text(5), "view": VECTOR}
        env = Fixed(spaces.Dict(parts))
        env.first[0]["action_mask"][:] = 1, 0
        return env

    with pytest.raises(TypeError, match=r"\['mission'\]") as caught:
        OPENERS[kind]([make]).__enter__()
    wrap = parse_wrapper(re.search('--wrapper "(.*)"', str(caught.value))[1])
    with OPENERS[kind]([lambda: wrap(make())]) as environment:
        deciding = environment.reset(0)["Fixed"].deciding
    assert (list(deciding.observations), deciding.action_mask.tolist()) == (["view"], [[1, 0]])
