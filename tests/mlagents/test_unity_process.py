"""The real `UnityEnvironment`, in a second environment, against `player.py`."""

import glob
import json
import shlex
import signal
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.checks import ROOT
from tests.command_line import invoke
from tests.mlagents.game import BRAIN, PYTHON, is_alive, write_script
from tests.mlagents.unity_file import open_unity_file
from tf_policy_dists.mlagents import UnityProcess
from tf_policy_dists.mlagents.unity_process import remote_env
from tf_policy_dists.training.envs import subprocesses

SETTINGS = {
    "default_settings": {
        "max_steps": 40,
        "jit_compile": False,
        "network_settings": {"hidden_units": 4, "num_layers": 1},
    }
}


@pytest.mark.slow
def test_the_command_trains_a_build_and_writes_its_model(game):
    Path("settings.yaml").write_text(json.dumps(SETTINGS))
    arguments = [
        *("train", str(game.build), "--config", "settings.yaml", "--unity-python", PYTHON),
        *("--unity-port", str(game.port), "--unity-no-graphics", "--unity-time-scale", "7"),
        *("--unity-arg", "--discrete", "--unity-arg", "a b; c"),
    ]
    result = invoke(*arguments)
    assert result.exit_code == 0, result.output
    game.assert_nothing_is_left()
    assert {"-nographics", "a b; c"} <= set(game.record["arguments"])
    assert struct.pack("<f", 7).hex() in game.record["side_channel"]
    actions = np.array(game.record["actions"]).reshape(-1, 2)
    assert [set(column) for column in actions.T] == [{0, 1, 2}, {0, 1}]
    open_unity_file("saved_models/My $Game/1/unity.onnx", [(3,)], branches=[3, 2])


def test_the_editor_connects_through_a_launcher_that_prints(game):
    launcher = write_script(Path("python").absolute(), f'echo Hi; {shlex.quote(PYTHON)} "$@"')
    editor = subprocess.Popen([game.build, "--mlagents-port", str(game.port)])
    try:
        with UnityProcess(None, launcher, port=game.port) as env:
            deciding, ended = env.reset(seed=12)[BRAIN]
            env.step({BRAIN: np.array([[0.5, -1.0], [0.25, 0.0]])})
        editor.wait(30)
    finally:
        editor.kill()
    assert (deciding.ids.tolist(), ended.ids.tolist()) == ([0, 1], [2])
    assert ended.truncated.tolist() == [False]
    assert deciding.observations.tolist() == [[1, 2, 3]] * 2
    assert deciding.rewards.tolist() == [1, 1]
    assert game.record["seed"] == 12
    assert game.record["actions"] == [[[0.5, -1.0], [0.25, 0.0]]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("kill-parent", "died of signal 9"),
        ("freeze-parent", "hangs: it gave no answer for 3 s"),
        ("crash", "shut down with return code 7"),
    ],
)
def test_a_failure_saves_a_checkpoint_and_says_why(game, monkeypatch, fault, reason):
    env = game.process("--fault", fault, timeout=29)
    if fault == "freeze-parent":
        env.reset(0)  # A short limit from the start would fail a launch on a busy machine.
        monkeypatch.setattr(remote_env, "SECONDS_OF_GRACE", 3 - 29)
    with pytest.raises(RuntimeError, match=reason):
        tpd.train(env, SETTINGS, run_id="run", progress=False)
    game.assert_nothing_is_left()
    assert list(Path("results/run", BRAIN).glob("checkpoints/*/policy.keras"))


@pytest.mark.slow
def test_a_killed_trainer_leaves_nothing_even_if_the_game_hangs(game):
    build = glob.escape(str(game.build))
    launch = {"file_name": build, "base_port": game.port, "engine": {}}
    script = (
        "import json, sys\n"
        "from tf_policy_dists.mlagents.unity_process.remote_env import RemoteEnv\n"
        "env = RemoteEnv(sys.argv[1], 60, print)\n"
        "env.launch(json.loads(sys.argv[2]))\n"
        "while True:\n"
        "    print(flush=True)\n"
        "    env.step()\n"
    )
    arguments = [PYTHON, json.dumps({**launch, "additional_args": ["--fault", "hang"]})]
    command = [sys.executable, "-c", script, *arguments]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as trainer:
        # The reset and five steps are answered, and the next one never is.
        lines = [trainer.stdout.readline() for _ in range(7)]
        assert all(map(is_alive, game.record["pids"]))
        trainer.send_signal(signal.SIGKILL)
    assert all(lines)
    game.assert_nothing_is_left()


def test_a_missing_build_is_named(game):
    with pytest.raises(RuntimeError, match="Couldn't launch the nothing environment"):
        UnityProcess("nothing", PYTHON, port=game.port).reset(0)


def test_a_python_without_the_package_says_what_to_install(tmp_path):
    (tmp_path / "mlagents_envs.py").write_text("raise ImportError('not here')")
    python = f'PYTHONPATH={shlex.quote(str(tmp_path))} exec {shlex.quote(sys.executable)} "$@"'
    with pytest.raises(RuntimeError, match=r"not here.*pip install mlagents-envs"):
        UnityProcess("game", write_script(tmp_path / "python", python)).reset(0)


def test_a_program_that_is_no_python_shows_its_last_words(tmp_path, monkeypatch):
    (deep := tmp_path / ("too long for a socket" * 6)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(deep))
    python = write_script(tmp_path / "python", "echo 'bad day' >&2; exit 3")
    with pytest.raises(RuntimeError, match=r"exit code 3\. Its last output:\nbad day"):
        UnityProcess("game", python).reset(0)


def test_a_program_that_never_connects_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(remote_env, "SECONDS_TO_IMPORT", 0.2)
    monkeypatch.setattr(subprocesses, "SECONDS_TO_CLOSE", 0.1)
    python = write_script(tmp_path / "python", "echo $$; sleep 600")
    with pytest.raises(RuntimeError, match="doesn't answer") as raised:
        UnityProcess("game", python).reset(0)
    assert not is_alive(int(str(raised.value).split()[-1]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"python": "no/such/python"}, ValueError, "is not an executable"),
        ({"timeout": 0}, ValueError, "`timeout` must be above 0"),
        ({"time_scale": float("nan")}, ValueError, "`time_scale` must be above 0"),
        ({"port": 70000}, ValueError, "at most 65535"),
        ({"args": "--level 2"}, TypeError, "must be a list"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(options, error, message):
    with pytest.raises(error, match=message):
        UnityProcess("game", **{"python": sys.executable, **options})


@pytest.mark.parametrize("arguments", [["editor"], ["Ball.x86_64"], ["Ball", "--unity-port", "1"]])
def test_the_command_asks_for_the_second_python(arguments):
    result = invoke("train", *arguments)
    assert result.exit_code == 2
    assert "needs --unity-python" in result.stderr
