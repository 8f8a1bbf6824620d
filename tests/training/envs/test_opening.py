import sys
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import tf_policy_dists as tpd
from tests.training.envs.toy_envs import Counter
from tf_policy_dists.training.envs.opening import is_unity, open_environment


def test_only_copies_made_here_are_closed():
    given, made = Counter(), Counter()
    with open_environment(given), open_environment(lambda: made):
        pass
    assert (given.is_closed, made.is_closed) == (False, True)


def test_an_unknown_id_and_a_wrong_type_are_refused():
    with pytest.raises(ValueError, match="CartPole"), open_environment("Cartpole-v1"):
        pass
    with pytest.raises(TypeError, match="env must be"), open_environment(3):
        pass


def test_a_new_copy_is_independent_or_is_not_made():
    env = Counter()
    for source in (env, lambda: env):
        with open_environment(source) as environment:
            assert environment.new_copy() is None
    with open_environment(Counter, env_kwargs={"length": 1}) as environment:
        copy = environment.new_copy()
    copy.reset(0)
    assert copy.step({"Counter": np.zeros(1, int)})["Counter"].ended.ids == [0]


def test_arguments_for_an_object_are_refused():
    with pytest.raises(ValueError, match="already made"):
        open_environment(Counter(), env_kwargs={"length": 1}).__enter__()


def test_unity_is_recognised_without_being_opened():
    base_env = SimpleNamespace(get_steps=None, set_actions=None)
    assert is_unity(base_env)
    assert is_unity(tpd.mlagents.UnityProcess("missing.x86_64", sys.executable))
    assert not any(map(is_unity, ["CartPole-v1", Counter, Counter(), SyncVectorEnv([Counter])]))


def test_the_vector_environment_of_another_library_is_refused_with_a_remedy():
    with pytest.raises(TypeError, match="function that makes one copy"):
        open_environment(SimpleNamespace(num_envs=2, step_wait=None)).__enter__()
