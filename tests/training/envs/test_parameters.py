"""Environment parameters: their settings, their samplers, and how Gymnasium gets them."""

import cProfile
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from scipy import stats

from tests.checks import assert_follows
from tf_policy_dists.training.envs.opening import open_environment
from tf_policy_dists.training.settings.file import load_settings, settings_as_yaml


def sampler(kind, **parameters):
    return {"sampler_type": kind, "sampler_parameters": parameters}


def samplers(**parameters):
    settings = load_settings({"environment_parameters": parameters})
    return {name: x.curriculum[0].value for name, x in settings.environment_parameters.items()}


every_sampler = pytest.mark.parametrize(
    ("given", "cdf"),
    [
        (sampler("uniform", min_value=2, max_value=5), stats.uniform(2, 3).cdf),
        (sampler("gaussian", mean=-1, st_dev=3), stats.norm(-1, 3).cdf),
        (
            sampler("multirangeuniform", intervals=[[0, 1], [5, 8]]),
            lambda x: np.interp(x, [0, 1, 5, 8], [0, 0.25, 0.25, 1]),
        ),
    ],
)


@every_sampler
def test_a_sampler_follows_its_distribution(given, cdf):
    draw, random = samplers(x=given)["x"].sample, np.random.default_rng(0)
    assert_follows(np.array([draw(random) for _ in range(2000)]), cdf)


def test_a_record_of_the_settings_reads_back(tmp_path):
    lessons = [
        {"name": "007", "value": sampler("multirangeuniform"), "completion_criteria": {}},
        {"value": sampler("constant", value=3, seed=-1), "completion_criteria": None},
    ]
    settings = load_settings({"environment_parameters": {"a": "1e3", "b": {"curriculum": lessons}}})
    (tmp_path / "a.yaml").write_text(settings_as_yaml(settings))
    again = load_settings(tmp_path / "a.yaml").environment_parameters
    assert again["a"].curriculum[0].value.value == 1000
    first, last = again["b"].curriculum
    assert (first.name, first.value.intervals, last.value.value) == ("007", [(0, 1)], 3)


def lesson(**criteria):
    return {"curriculum": [{"value": 1, "completion_criteria": criteria}, {"value": 2}]}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("heavy", "must be a number"),
        (None, "must be a number, or a block"),
        ([{"value": 1}], "goes under 'curriculum'"),
        (sampler("normal"), "sampler_type"),
        (sampler("uniform", mean=1), "belongs under .* gaussian"),
        (sampler("uniform", min_value=2), "must not exceed max_value"),
        (sampler("multirangeuniform", intervals=[[2, 1]]), "lowest, highest"),
        (sampler("multirangeuniform", intervals=[[1, 1]]), "longer than 0"),
        ({"curriculum": []}, "at least 1"),
        ({"curriculum": [{"value": 1}, {"value": 2}]}, "lesson 0 would never end"),
        (lesson(measure="progress", threshold=50), "from 0 to 1"),
        (lesson(treshold=1), "Did you mean 'threshold'"),
    ],
)
def test_a_wrong_parameter_is_refused_by_name(given, message):
    with pytest.raises(ValueError, match=rf"environment_parameters\.mass.*{message}"):
        samplers(mass=given)


class Weighted(gymnasium.Env):
    """Shows (mass at the reset, mass now, legs at the first step), for one to three steps."""

    observation_space, action_space = spaces.Box(-9, 9, (3,), np.float64), spaces.Discrete(2)
    mass, legs = -1.0, 2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.first, self.left = self.mass, self.np_random.integers(1, 4)
        return np.array([self.first, self.mass, len(range(self.legs))], float), {}

    def step(self, action):
        self.left -= 1
        return np.array([self.first, self.mass, 0.0]), 0.0, self.left == 0, False, {}


def wrapped():
    return gymnasium.wrappers.TimeLimit(Weighted(), 9)


def observations(env, seed=0):
    """All that the deciding agents see in twelve steps."""
    ((name, steps),), seen = env.reset(seed).items(), []
    for _ in range(12):
        actions = {}
        if steps.deciding:
            seen += list(steps.deciding.observations)
            actions[name] = np.zeros((len(steps.deciding.ids), 1), int)
        steps = env.step(actions)[name]
    return np.array(seen)


def vector(kind, mode):
    return kind([wrapped] * 2, autoreset_mode=mode), {}


@pytest.mark.parametrize(
    "make",
    [
        lambda: (wrapped(), {}),
        lambda: (wrapped, {"num_envs": 2}),
        lambda: (wrapped, {"num_envs": 2, "subprocesses": True}),
        *(functools.partial(vector, SyncVectorEnv, mode) for mode in AutoresetMode),
        functools.partial(vector, AsyncVectorEnv, AutoresetMode.SAME_STEP),
    ],
)
def test_each_episode_gets_a_new_value_before_its_reset_and_keeps_it(make):
    source, options = make()
    with open_environment(source, **options) as env:
        with_legs = samplers(mass=sampler("uniform"), legs=4)
        env.set_parameters(with_legs)
        at_reset, now, legs = observations(env).T
        first_steps = at_reset[legs > 0]
        assert (at_reset == now).all()
        assert set(legs) == {0, 4}
        assert first_steps.min() >= 0
        assert len(set(first_steps)) == len(first_steps) >= 4
        assert (observations(env)[:, 0] == at_reset).all()
        assert observations(env, seed=1)[0, 0] != at_reset[0]
        with pytest.raises(ValueError, match=r"has 'mas', but .* no data attribute"):
            env.set_parameters(samplers(mas=1))
        env.close()


def test_a_sampler_with_a_seed_ignores_that_of_the_run():
    with open_environment(wrapped, 2) as env:
        env.set_parameters(samplers(mass=sampler("uniform", seed=3)))
        first, second = (observations(env, seed)[:2, 0].tolist() for seed in (0, 50))
        with pytest.raises(ValueError, match="no data attribute"):
            env.set_parameters(samplers(step=1))
    assert first == second
    assert first[0] != first[1]


def test_a_vectorised_simulator_samples_only_into_an_array():
    simulator = CartPoleVectorEnv(3)
    with open_environment(simulator) as env:
        with pytest.raises(ValueError, match="an entry for each copy"):
            env.set_parameters(samplers(gravity=sampler("uniform")))
        simulator.gravity = np.full(3, 9.8)
        env.set_parameters(samplers(gravity=sampler("uniform"), force_mag=3))
        env.reset(0)
    assert simulator.force_mag == 3
    assert len(set(simulator.gravity)) == 3
    assert simulator.gravity.max() < 1


class Timers(gymnasium.vector.VectorEnv):
    """A simulator whose episodes end at random. It counts how often `mass` is written."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012
    single_observation_space, single_action_space = (
        spaces.Box(-99, 99, (), float),
        spaces.Discrete(2),
    )

    def __init__(self, count):
        self.num_envs, self.mass, self.writes = count, np.zeros(count, int), 0

    def __setattr__(self, name, value):
        self.__dict__["writes"] = self.__dict__.get("writes", 0) + (name == "mass")
        super().__setattr__(name, value)

    def reset(self, *, seed=None, options=None):
        self.random, self.ends = np.random.default_rng(seed), np.zeros(self.num_envs, bool)
        return self.mass, {}

    def step(self, actions):
        self.ends = ~self.ends & (self.random.random(self.num_envs) < 0.5)
        return self.mass, 0.0, self.ends, False, {}


def masses(simulator, given, seed=0, steps=40):
    """The mass in each finished episode, by copy."""
    seen = [[] for _ in range(simulator.num_envs)]
    with open_environment(simulator) as env:
        env.set_parameters(samplers(mass=given))
        ((name, (deciding, _)),) = env.reset(seed).items()
        for _ in range(steps):
            actions = {name: np.zeros(len(deciding.ids), int)} if deciding else {}
            deciding, ended = env.step(actions)[name]
            for copy, mass in zip(ended.ids, ended.observations, strict=True) if ended else ():
                seen[copy].append(mass)
    return seen


@every_sampler
def test_the_draws_of_a_simulator_are_independent_and_follow_their_distribution(given, cdf):
    draws = np.array([each[:5] for each in masses(Timers(500), given)])
    assert_follows(draws.ravel(), cdf)
    for one, other in ((draws[1:], draws[:-1]), (draws[:, 1:], draws[:, :-1])):
        assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 4 / np.sqrt(one.size)


def test_a_seeded_sampler_gives_a_copy_the_same_draws_whenever_episodes_end():
    first, second = (masses(Timers(8), sampler("uniform", seed=3), seed) for seed in (0, 1))
    assert list(map(len, first)) != list(map(len, second))
    assert [each[:5] for each in first] == [each[:5] for each in second]


def test_a_constant_is_written_once_and_stays_an_integer():
    assert set(np.concatenate(masses(simulator := Timers(8), 3))) == {3}
    assert (simulator.writes, simulator.mass.dtype.kind) == (1, "i")


def test_the_calls_that_set_parameters_do_not_grow_with_the_copies():
    def calls(count):
        with open_environment(Timers(count)) as env, cProfile.Profile() as profile:
            env.set_parameters(samplers(mass=sampler("gaussian")))
            env.reset(0)
            env.step({env.name: np.zeros(count, int)})
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(64) >= calls(4096)
