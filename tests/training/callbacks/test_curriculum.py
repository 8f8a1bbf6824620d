"""When lessons end, and what a run does then."""

from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.training.toy_tasks import Guess, config, logged, saved
from tf_policy_dists.training.callbacks.curriculum import Curriculum
from tf_policy_dists.training.cluster import Cluster
from tf_policy_dists.training.data.recorded_statistics import RecordedStatistics
from tf_policy_dists.training.settings.file import load_settings


def lessons(*criteria):
    """A curriculum whose values are 0, 1, 2 and so on."""
    listed = [{"value": n, "completion_criteria": x} for n, x in enumerate([*criteria, None])]
    return {"curriculum": listed}


def values_after_each(returns, parameters, cluster=None):
    """The parameters' values after each of up to 10 steps. A return of None ends no episode."""
    settings = load_settings({"environment_parameters": parameters})
    curriculum, sent, values = Curriculum(settings, {}, cluster or Cluster()), [], []
    env = SimpleNamespace(set_parameters=sent.append, behaviors={}, has_fixed_behaviors=False)
    curriculum.add_environment(env)
    own_settings = SimpleNamespace(max_steps=10, self_play=None)
    run = SimpleNamespace(behavior="A?team=0", steps=0, settings=own_settings)
    run.set_lessons, run.statistics = lambda *_: None, RecordedStatistics()
    curriculum.add_behavior(run, is_only=False)
    curriculum.on_start(run)
    for episode_return in returns:
        run.steps += 1
        if episode_return is not None:
            curriculum.on_episodes_end(run, SimpleNamespace(rewards=np.array([episode_return])))
        curriculum.on_step(run)
        values.append("".join(str(sampler) for sampler in sent[-1].values()))
    return " ".join(values)


RAW = {"behavior": "A", "signal_smoothing": False, "threshold": 1}
EARLY = {"measure": "progress", "threshold": 0.2}


@pytest.mark.parametrize(
    ("criteria", "returns", "expected"),
    [
        ([RAW], [None, 1, 1.5], "0 0 1"),  # The threshold must be exceeded.
        ([RAW], [-9, 2], "0 1"),  # Without a min_lesson_length, only the last episode counts.
        ([{**RAW, "min_lesson_length": 2}], [9, -9, 9, 0], "0 0 0 1"),
        ([RAW, RAW], [2, None, 2], "1 1 2"),  # A new lesson starts without returns.
        # The window is the behaviour's longest min_lesson_length.
        ([RAW, {**RAW, "min_lesson_length": 3}], [-9, 2, 2, 2], "0 0 0 1"),
        # Smoothed at each step, 1.05 gives 0.79, 0.98 and 1.03.
        ([{"threshold": 1}], [1.05, None, None], "0 0 1"),
        ([EARLY], [None] * 3, "0 0 1"),
        ([{**EARLY, "min_lesson_length": 1}], [None, None, None, 0], "0 0 0 1"),
        ([{**RAW, "behavior": "B"}], [5, 5], "0 0"),
    ],
)
def test_a_lesson_ends_by_the_rules_of_ml_agents(criteria, returns, expected):
    assert values_after_each(returns, {"x": lessons(*criteria)}) == expected


def test_a_new_lesson_of_one_parameter_clears_the_returns_of_all():
    parameters = {
        "x": lessons(RAW),
        "y": lessons(RAW),
        "z": lessons({**RAW, "min_lesson_length": 2}),
    }
    assert values_after_each([2, 2, 2], parameters) == "110 110 111"


def test_a_worker_takes_the_lessons_of_the_chief_whatever_it_earns():
    of_chief = iter([[1], [1], [2]])  # At the start, as on resuming, and then at each update.
    worker = SimpleNamespace(size=2, is_chief=False, from_chief=lambda _: next(of_chief))
    assert values_after_each([9, -9], {"x": lessons(RAW, RAW)}, worker) == "1 2"


class Costly(Guess):
    """Each episode returns minus the `cost` of its reset, so later lessons earn less."""

    cost = 9.0

    def reset(self, **kwargs):
        self.earned = -self.cost
        return super().reset(**kwargs)

    def score(self, action):
        return self.earned


@pytest.mark.slow
def test_a_run_follows_its_lessons_in_training_and_evaluation_and_keeps_them_on_resuming(train):
    evaluations = []

    class Watch(tpd.Callback):
        def on_evaluation(self, run, returns):
            evaluations.append(returns.mean())

    evaluation = {"interval": 16, "episodes": 1, "stop_at_return": -0.5}
    settings = config(max_steps=48, jit_compile=False, summary_freq=16, evaluation=evaluation)
    criteria = {"behavior": "AnyName", "measure": "progress", "threshold": 0.5}
    settings["environment_parameters"] = {"cost": lessons(criteria)}
    # The episodes that start with step 32 are reset before the lesson ends.
    assert train(Costly, settings, callbacks=[Watch()]).returns == [0] * 40 + [-1] * 8
    assert evaluations == [0, -1, -1]
    assert saved("results/Costly", "best")[0]["mean_return"] == -1
    assert logged("results/Costly/Costly")["Environment/Lesson Number/cost"] == {
        16: 0,
        32: 1,
        48: 1,
    }

    # By its progress alone, this longer run would be back in the first lesson.
    class Stop(tpd.Callback):
        def on_episode_end(self, run, episode):
            run.stop()

    resumed = train(Costly, resume=True, max_steps=1000, callbacks=[Stop()])
    assert resumed.returns[48:] == [-1] * 8


class Long(Costly):
    def step(self, action):
        return *super().step(action)[:2], False, False, {}


@pytest.mark.slow
def test_require_reset_cuts_the_episodes_short_without_counting_them(train):
    settings = config("sac", hyper={"save_replay_buffer": True}, max_steps=7, jit_compile=False)
    criteria = {"measure": "progress", "threshold": 0.2, "require_reset": True}
    settings["environment_parameters"] = {"cost": lessons(criteria)}
    settings["default_settings"]["hyperparameters"]["steps_per_update"] = 1
    assert train(gymnasium.wrappers.TimeLimit(Long(), 5), settings).returns == [-5]
    state = saved("results/Long")[1]
    assert state["replay/rewards"].tolist() == [0, 0, -1, -1, -1, -1, -1]
    assert not state["replay/terminated"].any()


@pytest.mark.parametrize(
    ("env", "eval_env"), [(Guess, None), pytest.param(Costly, Guess, marks=pytest.mark.slow)]
)
def test_a_missing_attribute_is_an_error_before_anything_is_written(train, env, eval_env):
    with pytest.raises(ValueError, match="has 'cost', but Guess has no"):
        train(env, {**config(), "environment_parameters": {"cost": 1}}, eval_env=eval_env)
    assert not Path("results").exists()


@pytest.mark.slow
def test_a_lesson_that_waits_for_an_absent_behaviour_is_refused(train):
    class Tunable(Guess):
        x = 0

    settings = config()
    settings["behaviors"] = {"Tunable": {}, "Other": {}}
    settings["environment_parameters"] = {"x": lessons({"behavior": "Other"})}
    with pytest.raises(ValueError, match="waits for the behaviour 'Other', so it would never end"):
        train(Tunable, settings)
