"""`evaluate`, on live models and on environments that don't fit or don't end."""

import gymnasium
import keras
import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.checks import run_python
from tests.model import models
from tests.serving.models import FORMAT_1
from tests.training.envs.toy_envs import Fixed
from tf_policy_dists.training import playing


class PaysTheAction(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, length=None):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), action.item(), self.steps == self.length, False, {}


@pytest.fixture
def counter():
    return tpd.PolicyModel(models.counter(), {"h": "new_h"})


def test_a_live_model_starts_each_episode_afresh_and_keeps_its_own_state(counter):
    counter.act([0.0])
    returns = tpd.evaluate(counter, PaysTheAction, 2, env_kwargs={"length": 4})
    assert returns.tolist() == [0 + 1 + 2 + 3] * 2
    assert counter.act([0.0]).item() == 1


def test_a_step_limit_cuts_episodes_short(counter):
    assert tpd.evaluate(counter, PaysTheAction(), 2, max_episode_steps=3).tolist() == [3, 3]
    with pytest.raises(ValueError, match="`max_episode_steps` must be an integer of at least 1"):
        tpd.evaluate(counter, PaysTheAction(), max_episode_steps=0)


class PaysTheSeed(PaysTheAction):
    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)  # It takes only Python's integers.
        self.seed = seed
        return super().reset()

    def step(self, action):
        return np.zeros(1, np.float32), self.seed, False, False, {}


@pytest.mark.parametrize("number", [np.int64, np.uint8, np.array])
def test_numpy_numbers_are_taken_as_python_numbers(counter, number):
    options = {"max_episode_steps": number(2), "deterministic": np.array(True)}
    returns = tpd.evaluate(counter, PaysTheSeed, number(2), seed=number(255), **options)
    assert returns.tolist() == [2 * 255, 2 * 256]
    with pytest.raises(ValueError, match="`seed` must be an integer of at least 0"):
        tpd.evaluate(counter, PaysTheSeed, seed=np.array(-1))


def test_a_model_that_takes_any_number_is_not_played_outside_the_space():
    model = keras.Sequential(
        [keras.Input(()), keras.layers.Reshape((1,)), tpd.MultiCategoricalHead([2])]
    )
    with pytest.raises(ValueError, match="`observation` holds 7"):
        tpd.evaluate(model, Fixed(gymnasium.spaces.Discrete(3), observation=7), max_episode_steps=3)


@pytest.mark.parametrize(("length", "notices"), [(5, 0), (12, 1)])
def test_a_long_episode_gets_one_notice(counter, length, notices, monkeypatch):
    warnings = []
    monkeypatch.setattr(playing, "LONG_EPISODE", 5)
    monkeypatch.setattr(playing.logger, "warning", lambda text, *_: warnings.append(text))
    assert tpd.evaluate(counter, PaysTheAction(length), 1).tolist() == [sum(range(length))]
    assert ["max_episode_steps" in text for text in warnings] == [True] * notices


@pytest.mark.parametrize(
    "head",
    [lambda: tpd.MultiCategoricalHead([2]), lambda: tpd.GaussianHead(1)],
    ids=["two actions for three", "continuous"],
)
def test_a_policy_for_other_actions_is_refused(head):
    model = keras.Sequential([keras.Input((2,)), head()])
    with pytest.raises(ValueError, match="does not act in this environment's action space"):
        tpd.evaluate(model, "MountainCar-v0")


def test_a_policy_that_takes_a_mask_needs_an_environment_that_gives_one():
    observation, mask = keras.Input((2,)), keras.Input((2,), name="action_mask")
    outputs = tpd.MultiCategoricalHead([2])(observation, action_mask=mask)
    model = keras.Model([observation, mask], outputs)
    with pytest.raises(ValueError, match=r"Fixed gives none. Give it as info\['action_mask'\]"):
        tpd.evaluate(model, Fixed(terminated=True))
    env = Fixed(first_info={"action_mask": [0, 1]}, terminated=True)
    tpd.evaluate(model, env, 1)
    assert env.action == 1


def test_what_is_no_policy_is_refused():
    with pytest.raises(TypeError, match="must be a Keras model, the path of an export"):
        tpd.evaluate({"CartPole-v1": None}, "CartPole-v1")


WITHOUT_TENSORFLOW = """
import sys, gymnasium, numpy as np, tf_policy_dists as tpd

class Once(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 9, (5,))
    action_space = gymnasium.spaces.MultiDiscrete([3, 2])
    def reset(self, *, seed=None, options=None):
        return np.float32([0, 0, 9, 0, 9]), {"action_mask": np.ones(5, bool)}
    def step(self, action):
        return np.zeros(5, np.float32), float(action.sum()), True, False, {}

print(tpd.evaluate(sys.argv[1], Once, 1), "tensorflow" in sys.modules)
"""


@pytest.mark.slow
def test_a_converted_file_is_evaluated_without_tensorflow():
    assert run_python("-c", WITHOUT_TENSORFLOW, FORMAT_1 / "policy.onnx").strip() == "[3.] False"
