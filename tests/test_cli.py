import json
import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import imageio.v2 as imageio
import keras
import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.command_line import invoke
from tests.training.toy_tasks import logged
from tf_policy_dists.training.settings.file import load_settings

ROOT = Path(__file__).parents[1]
CARTPOLE, STACK = ROOT / "saved_models/cartpole", "FrameStackObservation(2)"
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}
SETTINGS = """
behaviors:
  3DBall:
    max_steps: 1e9
    checkpoint_interval: 128
    summary_freq: 128
    threaded: true
    jit_compile: false
    hyperparameters: {batch_size: 128, buffer_size: 128, num_epoch: 1, learning_rate: 0.01}
    network_settings: {normalize: true, hidden_units: 8}
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_help_and_settings_do_not_import_tensorflow():
    program = """
import sys
from tf_policy_dists.cli import main
from tf_policy_dists.training.settings.file import load_settings
for command in ([], *([name] for name in main.commands)):
    main([*command, "--help"], standalone_mode=False)
main(["default-config"], standalone_mode=False)
open("a.yaml", "w").write("default_settings: {max_steps: 5}")
main(["check-config", "a.yaml"], standalone_mode=False)
sys.exit(bool({"tensorflow", "keras"} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", program], env=ENVIRONMENT, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"--resume" in done.stdout


def test_an_environment_module_may_be_in_the_current_folder(monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    Path("my_local_task.py").write_text("raise ValueError('It was imported.')")
    assert "It was imported." in invoke("train", "my_local_task:Task-v0").output


@pytest.mark.slow
def test_a_killed_run_resumes_and_is_then_evaluated_and_exported():
    Path("ball.yaml").write_text(SETTINGS)
    start = ["train", "CartPole-v1", "--config", "ball.yaml", "--run-id", "my run"]
    checkpoints = Path("results/my run/CartPole-v1/checkpoints")
    command = [sys.executable, "-m", "tf_policy_dists.cli", *start]
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as process:
        deadline = time.monotonic() + 180
        while process.poll() is None and time.monotonic() < deadline:
            # A hidden folder is a checkpoint that is being written.
            if (checkpoints / "2").exists() and any(checkpoints.glob(".*")):
                break
            time.sleep(0.005)
        process.kill()
        assert "'threaded' has no effect" in process.stderr.read()

    newest = max(int(path.name) for path in checkpoints.glob("[0-9]*"))
    assert "exists. Continue it with --resume" in invoke(*start).stderr
    steps = 128 * (newest + 1)
    resumed = invoke(*start, "--resume", "--max-steps", steps)
    assert f"after {steps} steps to {Path('saved_models/my run/1')}" in resumed.stdout
    assert not any(checkpoints.glob(".*"))
    last = checkpoints / str(newest + 1)
    assert json.loads((last / "checkpoint.json").read_text())["steps"] == steps
    with np.load(last / "state.npz") as state:
        assert state["optimizer/iteration"] == newest + 1
    rates = logged(checkpoints.parent)["Policy/Learning Rate"]
    assert (rates[128], rates[steps]) == pytest.approx((0.01, 1e-10), rel=1e-4)

    for output in ("policy.onnx", "policy.tflite", "policy.keras"):
        assert invoke("export", "results/my run", output).exit_code == 0
    assert "sample" in keras.saving.load_model("policy.keras").output
    lines = [
        invoke("evaluate", policy, "--env", "CartPole-v1", "--episodes", 3).stdout
        for policy in ("saved_models/my run", "policy.onnx", "policy.tflite")
    ]
    assert lines[0] == lines[1] == lines[2]
    assert lines[0].startswith("Mean return: ")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "CartPol-v1"], "Did you mean: `CartPole`"),
        (["train", "CartPole-v1", "--max-steps", "many"], "max_steps: must be a number"),
        (["train", "CartPole-v1", "--num-envs", "1000000"], "num_envs: must be at most"),
        (["train", "CartPole-v1", "--env-kwargs", "gravty=1"], "argument 'gravty'"),
        (["train", "CartPole-v1", "--wrapper", "FrameStack"], "Can't find the wrapper"),
        (["train", "CartPole-v1", "--wrapper", "FrameStackObservation"], "stack_size"),
        (["export", ".", "policy.onnx"], "holds no checkpoint"),
        (["evaluate", ".", "--env", "CartPole-v1"], "holds no export"),
        (["evaluate", CARTPOLE, "--env", "Pendulum-v1"], "action space"),
        (["evaluate", CARTPOLE, "--env", "CartPole-v1", "--video", "a.avi"], ".gif"),
        (["evaluate", CARTPOLE, "--env", "CartPole-v1", "--wrapper", STACK], "same wrappers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_a_message_and_no_traceback(arguments, message):
    result = invoke(*arguments)
    assert result.exit_code == 1
    assert message in result.stderr


@pytest.mark.parametrize("video", ["clips/a.gif", "clips/a.mp4"])
def test_evaluate_records_a_frame_for_each_step(video):
    if video.endswith(".mp4"):
        pytest.importorskip("imageio_ffmpeg")

    class Film(gymnasium.Wrapper):
        shade = 0

        def render(self):
            self.shade += 40
            return np.full((8, 8, 3), self.shade, np.uint8)

    env = Film(gymnasium.make("CartPole-v1", max_episode_steps=4, render_mode="rgb_array"))
    returns = tpd.evaluate(CARTPOLE, env, 1, video=video)
    assert returns.tolist() == [4]
    shades = [np.mean(frame[..., :3]) for frame in imageio.mimread(video)]
    assert shades == pytest.approx([40, 80, 120, 160, 200], abs=5)  # An .mp4 is lossy.


@pytest.mark.parametrize(
    ("name", "env", "episodes", "lowest"),
    [
        ("cartpole", "CartPole-v1", 3, 490),
        ("pendulum", "Pendulum-v1", 10, -250),
        ("taxi", "Taxi-v4", 50, 7),
    ],
)
def test_a_shipped_policy_is_small_and_earns_its_return(name, env, episodes, lowest):
    if env not in gymnasium.registry:
        pytest.skip(f"this Gymnasium is older than {env}")
    folder = ROOT / "saved_models" / name
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) < 1e6
    assert tpd.evaluate(folder, env, episodes).mean() >= lowest


@pytest.mark.slow
def test_a_game_in_the_current_folder_trains_and_is_evaluated_from_each_seat(monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    Path("ball.yaml").write_text(SETTINGS)
    Path("my_bids.py").write_text("from tests.training.envs.toy_games import Bids as parallel_env")
    forced = ["--env-kwargs", "mask=[0, 0, 1]"]
    trained = invoke("train", "my_bids", "--config", "ball.yaml", "--max-steps", 128, *forced)
    assert trained.stdout == "Exported player after 128 steps to saved_models/bids/1\n"

    def rows(*options):
        result = invoke("evaluate", "saved_models/bids", "--env", "my_bids", *forced, *options)
        return [line.split() for line in result.stdout.splitlines()[1:]]

    assert rows("--opponent", "random")[-1] == ["all", "20", "0", "20", "0", "0", "2.00"]
    assert rows("--opponent", "saved_models/bids", "--seat", "player_1") == [
        ["player_1", "10", "0", "10", "0", "0", "2.00"]
    ]
    assert rows() == [["player_0", "10", "0", "2.00"], ["player_1", "10", "0", "2.00"]]


def test_check_config_reports_every_file_and_prints_what_reads_back():
    Path("good.yaml").write_text(SETTINGS)
    Path("bad.yaml").write_text("default_settings: {max_step: 1}")
    result = invoke("check-config", "bad.yaml", "absent.yaml", ".", "good.yaml")
    assert result.exit_code == 1
    for finding in ("'max_steps'?", "absent.yaml does not exist", "good.yaml is usable", "3 of 4"):
        assert finding in result.stderr

    result = invoke("check-config", "good.yaml")
    assert result.exit_code == 0
    Path("resolved.yaml").write_text(result.stdout)
    assert load_settings("resolved.yaml") == load_settings("good.yaml", defaults="mlagents")
    result = invoke("check-config", "good.yaml", "--defaults", "Gymnasium")
    Path("resolved.yaml").write_text(result.stdout)
    assert load_settings("resolved.yaml") == load_settings("good.yaml", defaults="gymnasium")

    # ML-Agents' batch of 1,024 steps wouldn't fit in this buffer.
    Path("small.yaml").write_text("default_settings: {hyperparameters: {buffer_size: 256}}")
    assert "for a run outside Unity" in invoke("check-config", "small.yaml").stderr
    assert invoke("check-config", "small.yaml", "--defaults", "mlagents").exit_code == 1


def test_the_default_config_is_what_a_run_without_a_file_uses():
    Path("settings.yaml").write_text(invoke("default-config").stdout)
    assert load_settings("settings.yaml") == load_settings(None)
    assert "batch_size: 1024" in invoke("default-config", "--defaults", "mlagents").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "mean"),
    [
        (["--max-episode-steps", 5], 5),
        (["--env-kwargs", "max_episode_steps=7"], 7),
        (["--wrapper", "TimeLimit(4)", "--wrapper", "my_rewards:scaled(factor=3)"], 12),
    ],
)
def test_evaluate_configures_its_environment(options, mean, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_rewards.py").write_text(
        "from gymnasium.wrappers import TransformReward\n"
        "def scaled(env, factor): return TransformReward(env, lambda reward: factor * reward)"
    )
    policy = CARTPOLE
    result = invoke("evaluate", policy, "--env", "CartPole-v1", "--episodes", 2, *options)
    assert result.stdout.startswith(f"Mean return: {mean}.00 ")


@pytest.mark.slow
def test_train_configures_its_environment_and_may_skip_the_export():
    Path("ball.yaml").write_text(SETTINGS)
    environment = ["--wrapper", STACK, "--env-kwargs", "max_episode_steps=3"]
    start = ["train", "CartPole-v1", "--config", "ball.yaml", "--no-export", *environment]
    result = invoke(*start, "--max-steps", 128, "--num-envs", 2, "--subprocesses", "--run-id", "a")
    assert result.stdout == "Trained CartPole-v1 for 128 steps\n"
    assert logged("results/a/CartPole-v1")["Environment/Cumulative Reward"] == {128: 3}
    assert not Path("saved_models").exists()

    # Two steps fill no buffer, so the second run ends with the weights that it started from.
    invoke(*start, "--max-steps", 2, "--initialize-from", "a", "--run-id", "b")
    kernels = []
    for run in "ab":
        invoke("export", f"results/{run}", f"{run}.keras")
        kernels.append(keras.saving.load_model(f"{run}.keras").trainable_weights[0].numpy())
    assert kernels[0].shape == (8, 8)
    np.testing.assert_array_equal(*kernels)
    result = invoke("evaluate", "b.keras", "--env", "CartPole-v1", *environment)
    assert result.stdout.startswith("Mean return: 3.00 ")
