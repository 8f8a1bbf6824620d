"""A resume trains the problem that the run started with, or is refused."""

import dataclasses
import json
import os
import shutil
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.command_line import invoke
from tests.training.toy_tasks import (
    STORED_RUNS,
    Crowd,
    Guess,
    config,
    file_contents,
    saved,
    sequential,
)

pytestmark = pytest.mark.slow
SETTINGS = config(max_steps=8, jit_compile=False)


class Paid(Guess):
    """Pays `wage` for any action. `made` has the other arguments of the latest copy."""

    def __init__(self, wage=1, **others):
        self.wage, Paid.made = wage, others

    def score(self, action):
        return self.wage


class Strict(Paid):
    def __init__(self, wage):
        super().__init__(wage)


@dataclasses.dataclass
class Rules:
    length: int


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    for name, kwargs in [("Paid-v0", {}), ("Rich-v0", {"wage": 9})]:
        spec = gymnasium.envs.registration.EnvSpec(name, Paid, kwargs=kwargs)
        monkeypatch.setitem(gymnasium.registry, name, spec)


@pytest.mark.parametrize("env", ["Paid-v0", Strict])
def test_a_resume_reuses_the_arguments_and_settings_that_it_leaves_out(train, env):
    settings = config(max_steps=8, jit_compile=False, evaluation={"episodes": 2})
    train(env, settings, env_kwargs={"wage": np.int64(-2)})
    (run,) = Path("results").iterdir()
    for options in [{"max_steps": 16}, {"config": {"default_settings": {"max_steps": 24}}}]:
        result = train(env, resume=True, **options)
        assert result.returns == [-2] * result.steps
        best = saved(run, "best")[0]
        assert (best["steps"], best["mean_return"]) == (result.steps, -2)
    assert set(train(env, resume=True, inference=True).returns) == {-2}
    assert set(train(env, resume=True, inference=True, env_kwargs={"wage": 5}).returns) == {5}


def test_data_comes_back_with_its_types_and_a_secret_is_not_written(train):
    data = {
        "size": (2, 3),
        "walls": {1: [None, 0.5]},
        "tags": {"a", "b"},
        "name": "__import__('os')",
    }
    train(Paid, SETTINGS, env_kwargs={"login": {"password": "hunter2"}}, run_id="nested")
    train(Paid, SETTINGS, env_kwargs=data | {"api_key": "hunter2"})
    assert not any(b"hunter2" in content for content in file_contents().values())
    with pytest.raises(ValueError, match=r"started with env_kwargs\['api_key'\]"):
        train(Paid, resume=True)
    train(Paid, resume=True, env_kwargs={"api_key": "renewed"})
    assert Paid.made == data | {"api_key": "renewed"}


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"env_kwargs": {"wage": 2}}, {"env_kwargs": {"wage": 3}}, "wage was 2 .* is now 3"),
        ({}, {"env_kwargs": {"wage": 3}}, "wage was not given"),
        (
            {"env_kwargs": {"map": np.ones(2)}},
            {"env_kwargs": {"map": np.zeros(2)}},
            "map was <array",
        ),
        ({"env_kwargs": {"hooks": [threading.Lock]}}, {}, r"env_kwargs\['hooks'\]"),
        ({"eval_env": Paid}, {}, "started with `eval_env`"),
        ({"model": lambda: sequential(1, tpd.MultiCategoricalHead([2]))}, {}, "with `model`"),
        ({"env": lambda: gymnasium.make("Paid-v0", wage=2)}, {}, "wage was 2 .* not given"),
    ],
)
def test_a_resume_of_another_problem_is_refused_and_changes_nothing(train, first, second, message):
    first = {"env": "Paid-v0"} | first | ({"model": first["model"]()} if "model" in first else {})
    train(config=SETTINGS, **first)
    before = file_contents()
    with pytest.raises(ValueError, match=message):
        train("Paid-v0", resume=True, max_steps=16, **second)
    assert file_contents() == before
    assert train(resume=True, max_steps=16, **first).steps == 16


def test_a_changed_dataclass_or_an_object_in_place_of_arguments_is_refused(train):
    train(Paid, SETTINGS, env_kwargs={"rules": Rules(2)})
    with pytest.raises(ValueError, match=r"was <Rules {'length': 2}> .* <Rules {'length': 3}>"):
        train(Paid, resume=True, env_kwargs={"rules": Rules(3)})
    with pytest.raises(ValueError, match=r"started with the `env_kwargs` \['rules'\]"):
        train(Paid(), resume=True)
    assert train(Paid, resume=True, env_kwargs={"rules": Rules(2)}, max_steps=16).steps == 16


def test_arguments_are_recorded_before_the_environment_changes_them(train):
    def make(terms):
        return Paid(terms.pop("wage", 1))

    train(make, SETTINGS, env_kwargs={"terms": {"wage": 4}}, num_envs=1, run_id="a")
    assert train(make, resume=True, max_steps=16, run_id="a").returns == [4] * 16


def test_a_build_that_loses_or_gains_its_arguments_is_refused(train):
    def build(**made_with):
        return type("Build", (Crowd,), {"made_with": made_with})()

    for first, second in [({"args": "['-hard']"}, {}), ({}, {"args": "['-hard']"})]:
        train(build(**first), SETTINGS, force=True)
        with pytest.raises(ValueError, match="The environment's args was"):
            train(build(**second), resume=True)


def test_a_game_that_gains_a_wrapper_is_refused(train):
    Path("s.yaml").write_text(json.dumps(SETTINGS))
    command = ["train", "tests.training.envs.toy_games:Bids", "--no-export", "--run-id", "a"]
    assert invoke(*command, "--config", "s.yaml").exit_code == 0
    resumed = invoke(*command, "--resume", "--wrapper", "BaseParallelWrapper")
    assert "wrappers was not given in this run, and is now BaseParallelWrapper" in resumed.output


def test_an_eval_env_that_is_an_id_is_reused(train):
    train("Paid-v0", SETTINGS, eval_env="Rich-v0")
    train("Paid-v0", resume=True, max_steps=16)
    best = saved("results/Paid-v0", "best")[0]
    assert (best["steps"], best["mean_return"]) == (16, 9)


def test_the_command_line_reuses_arguments_and_asks_for_wrappers(train):
    def run(*flags):
        return invoke("train", "Paid-v0", "--no-export", *flags)

    Path("s.yaml").write_text(json.dumps(SETTINGS))
    wrapper = ["--wrapper", "ClipReward(0, 3)"]
    assert run("--config", "s.yaml", "--env-kwargs", "wage=4", *wrapper).exit_code == 0
    assert "started with --wrapper 'ClipReward(0, 3)'" in run("--resume").output
    assert run("--resume", "--max-steps", "16", *wrapper).exit_code == 0
    assert saved("results/Paid-v0")[0]["returns"] == [3] * 16


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="The pipe needs a path.")
def test_settings_may_come_from_a_pipe(train):
    reader, writer = os.pipe()
    with os.fdopen(reader):
        with os.fdopen(writer, "w") as file:
            json.dump(SETTINGS, file)
        assert train(Paid, f"/dev/fd/{reader}").steps == 8


def test_a_run_without_a_record_asks_for_the_eval_env_that_it_had(train):
    train(Paid, SETTINGS, eval_env=Paid, env_kwargs={"wage": 2})
    Path("results/Paid/run.json").unlink()
    with pytest.raises(ValueError, match="started with `eval_env`"):
        train(Paid, resume=True)
    assert train(Paid, resume=True, eval_env=Paid, env_kwargs={"wage": 3}, max_steps=16).steps == 16


def test_a_record_of_format_1_is_read_and_a_newer_one_is_refused(train):
    train(Paid, SETTINGS)
    record = Path(shutil.copy(STORED_RUNS / "run_record_v1.json", "results/Paid/run.json"))
    assert train(Paid, resume=True, max_steps=16).returns[8:] == [2] * 8
    assert Paid.made == {"size": (2, 3)}
    record.write_text('{"format_version": 2}')
    with pytest.raises(ValueError, match="newer release"):
        train(Paid, resume=True)


def test_a_misspelt_behaviour_in_a_dict_of_heads_is_refused(train):
    with pytest.raises(ValueError, match=r"no entry for 'Paid', but has \['Payd'\]"):
        train(Paid, SETTINGS, head={"Payd": tpd.MultiCategoricalHead([2])})
    assert train(Paid, SETTINGS, head={"Paid": None, "Later": None}).steps == 8
