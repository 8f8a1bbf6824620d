"""Settings, parameters and statistics on their way to and from a game, and several copies of it."""

import json
import struct
import sys
import uuid

import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.mlagents.game import BRAIN, PYTHON
from tests.mlagents.toy_env import ScriptedEnv, as_trainer_sees, behavior_spec, decisions, endings
from tests.training.toy_tasks import logged, saved
from tf_policy_dists.mlagents import UnityProcess
from tf_policy_dists.mlagents.unity_process.parallel import ParallelCopies
from tf_policy_dists.training.envs.environment import SensorType
from tf_policy_dists.training.settings.environment import EngineSettings, EnvSettings

ENGINE = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
PARAMETERS = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400")
TINY = {"jit_compile": False, "network_settings": {"hidden_units": 4, "num_layers": 1}}


def messages(record, channel):
    data, found = bytes.fromhex(record["side_channel"]), []
    while data:
        end = 20 + struct.unpack_from("<i", data, 16)[0]
        if data[:16] == channel.bytes_le:
            found.append(data[20:end])
        data = data[end:]
    return found


def parameter(name, layout, *values):
    """A message as Unity's EnvironmentParametersChannel reads it."""
    return struct.pack(f"<i{len(name)}s{layout}", len(name), name.encode(), *values)


def sampler(kind, **parameters):
    return {"sampler_type": kind, "sampler_parameters": parameters}


@pytest.mark.slow
def test_two_copies_get_their_settings_and_parameters_and_report_statistics(game):
    criteria = {"behavior": BRAIN, "measure": "progress", "threshold": 0.5, "require_reset": True}
    settings = {
        "default_settings": {**TINY, "max_steps": 40},
        "env_settings": {"num_envs": 2, "num_areas": 3, "base_port": game.port},
        "engine_settings": {"width": 200, "time_scale": 300, "no_graphics_monitor": True},
        "environment_parameters": {
            "wall": {"curriculum": [{"value": 1, "completion_criteria": criteria}, {"value": 2}]},
            "mass": sampler("uniform", min_value=2, max_value=3, seed=5),
            "size": sampler("multirangeuniform", intervals=[[0, 1], [4, 5]], seed=6),
            "wind": sampler("gaussian", mean=7, st_dev=8),
        },
    }
    settings["env_settings"]["env_args"] = ["--statistics", "--level", 2]
    with UnityProcess(game.build, PYTHON) as env:
        tpd.train(env, settings, run_id="run", export_dir=None, progress=False)
    game.assert_nothing_is_left()

    first, second = game.records
    assert second["seed"] == first["seed"] + 1
    assert ["-nographics" in each["arguments"] for each in (first, second)] == [False, True]
    assert first["actions"] != second["actions"]
    winds = []
    for record in first, second:
        assert (record["num_areas"], record["resets"], len(record["actions"])) == (3, 2, 10)
        assert record["arguments"][-2:] == ["--level", "2"]
        engine = {struct.pack("<iii", 0, 200, 84), struct.pack("<if", 2, 300)}
        assert engine <= set(messages(record, ENGINE))
        wall, mass, size, wind, next_wall, *_ = messages(record, PARAMETERS)
        assert [wall, next_wall] == [parameter("wall", "if", 0, value) for value in (1, 2)]
        assert mass == parameter("mass", "iiiff", 1, 5, 0, 2, 3)
        assert size == parameter("size", "iiii4f", 1, 6, 2, 4, 0, 1, 4, 5)
        assert wind.endswith(struct.pack("<iff", 1, 7, 8))
        winds.append(wind)
    assert winds[0] != winds[1]  # Each copy has its own seed.

    events = {tag: steps[40] for tag, steps in logged(f"results/run/{BRAIN}").items()}
    assert events["Port/Mean"] == events["Port/All"] == game.port + 0.5
    assert events["Port/Last"] == game.port
    assert events["Port/Sum"] == 12 * (2 * game.port + 1)  # Two resets and ten steps.
    assert events["Port/All_hist"][:, 2].sum() == 24
    assert events["Environment/Lesson Number/wall"] == 1


@pytest.mark.slow
def test_each_problem_of_a_game_is_reported_once(game, notices):
    with game.process("--statistics", "--sensors", "--grid", "2", "--package", "2.0.1") as env:
        env.reset(0)
        for _ in range(100):
            env.step({BRAIN: np.zeros((2, 2))})
        assert len(env._games._env._last_output()) < 500
        types = env.behaviors[BRAIN].sensor_types
    assert types == {(2,): SensorType.VARIABLE_LENGTH, (3,): SensorType.GOAL}
    version, unknown = notices.messages
    assert "version 2.0.1" in version
    assert "3.0 or later" in version
    assert str(uuid.UUID(int=7)) in unknown


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--grid", "2", "1", "2"], "'Grid'.*scrambled.*PNG"),
        (["--package", "2.0.1"], "3.0 or later"),
    ],
)
def test_images_that_would_arrive_scrambled_are_refused(game, options, message):
    with game.process("--sensors", *options) as env, pytest.raises(RuntimeError, match=message):
        env.reset(0)
    game.assert_nothing_is_left()


def test_numpy_numbers_are_taken_as_python_numbers():
    numbers = {"time_scale": np.array(3.0), "timeout": np.float32(7), "port": np.array(6000)}
    (launch,) = UnityProcess("game", sys.executable, **numbers)._launches
    given = launch["engine"]["time_scale"], launch["timeout_wait"], launch["base_port"]
    assert json.dumps(given) == "[3.0, 7, 6000]"
    with pytest.raises(ValueError, match="`timeout` must be above 0"):
        UnityProcess("game", sys.executable, timeout=np.array(-1))


@pytest.mark.parametrize(
    ("build", "argument", "setting", "used"),
    [
        ("game", {}, 500, 500),
        ("game", {"time_scale": 20.0}, 500, 20),
        ("game", {"time_scale": 0.5}, 20, 1),
        (None, {}, 500, 100),
    ],
)
def test_the_time_scale_has_the_limits_of_unity(notices, build, argument, setting, used):
    env = UnityProcess(build, sys.executable, **argument)
    env.configure(EnvSettings(), EngineSettings(time_scale=setting))
    assert env._launches[0]["engine"]["time_scale"] == used
    is_clamped = used != argument.get("time_scale", setting)
    assert (f"a time_scale of {used}," in notices.text) == is_clamped


def test_only_a_build_has_copies_and_each_has_its_own_port(notices):
    settings = EnvSettings(num_envs=3, base_port=6000), EngineSettings()
    editor, build = (UnityProcess(game, sys.executable) for game in (None, "game"))
    for env in editor, build:
        env.configure(*settings)
    ports = [[x["base_port"] for x in env._launches] for env in (editor, build, build.new_copy())]
    assert ports == [[5004], [6000, 6001, 6002], [6003]]
    assert "only one editor" in notices.text
    assert editor.new_copy() is None
    with pytest.raises(ValueError, match="ports must end by 65535"):
        build.configure(EnvSettings(num_envs=2, base_port=65535), EngineSettings())


def echoing(ids_by_step):
    """Each deciding agent sees its id. Every action comes back as an ending's reward."""

    def script():
        ended = None
        for ids in ids_by_step:
            actions = yield {"A": (decisions(ids, [np.reshape(ids, (-1, 1))]), ended)}
            ended = None
            if ids:
                ended = endings(ids, [np.zeros((len(ids), 1))], actions["A"].continuous[:, 0])

    return ScriptedEnv({"A": behavior_spec(continuous=1)}, script)


def test_copies_keep_their_agents_apart_and_close_together():
    games = [echoing([[0, 1], [], [1]]), echoing([[1], [0, 1], [0]])]
    env = ParallelCopies(list(map(as_trainer_sees, games)))
    deciding = env.reset(0)["A"].deciding
    assert (deciding.ids.tolist(), deciding.observations[:, 0].tolist()) == ([0, 2, 3], [0, 1, 1])
    deciding, ended = env.step({"A": np.array([[0.25], [0.5], [0.75]])})["A"]
    assert (deciding.ids.tolist(), ended.ids.tolist()) == ([1, 3], [0, 2, 3])
    assert ended.rewards.tolist() == [0.25, 0.5, 0.75]
    deciding, ended = env.step({"A": np.array([[-1], [1]])})["A"]
    assert (deciding.ids.tolist(), ended.ids.tolist(), ended.rewards.tolist()) == (
        [2, 1],
        [1, 3],
        [-1, 1],
    )
    with pytest.raises(ValueError, match="broadcast"):
        env.step({"A": np.zeros((2, 3))})
    assert all(game.is_closed for game in games)


def team_scene():
    """Each episode has two steps. An agent earns 1 in each, and its group earns 10 and 20."""

    def script():
        ended = None
        while True:
            yield {"A": (decisions([0], [[[0]]]), ended)}
            yield {"A": (decisions([0], [[[1]]], 1.0, group_reward=10.0), None)}
            ended = endings([0], [[[2]]], 1.0, group_reward=20.0)

    return ScriptedEnv({"A": behavior_spec(continuous=1)}, script)


@pytest.mark.slow
def test_group_rewards_are_learned_from_but_summarised_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    behavior = {**TINY, "max_steps": 4, "trainer_type": "sac"}
    behavior["hyperparameters"] = {"save_replay_buffer": True}
    result = tpd.train(team_scene(), {"default_settings": behavior}, run_id="a", export_dir=None)
    assert result["A"].returns == [2, 2]
    assert saved("results/a")[1]["replay/rewards"].tolist() == [11, 21, 11, 21]
    events = logged("results/a/A")
    assert events["Environment/Cumulative Reward"] == {4: 2}
    assert events["Environment/Group Cumulative Reward"] == {4: 30}
    assert events["Policy/Extrinsic Reward"] == {4: 32}


def test_parameters_need_a_side_channel(tmp_path):
    with pytest.raises(ValueError, match="needs a side channel"):
        tpd.train(team_scene(), {"environment_parameters": {"mass": 1}}, results_dir=tmp_path)
    assert not list(tmp_path.iterdir())
