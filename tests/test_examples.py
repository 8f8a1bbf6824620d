"""Each example learns its task, judged by its export."""

import re
import runpy

import gymnasium as gym
import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.checks import ROOT, run_python


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Runs an example as a script in `tmp_path`, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(name):
        script = ROOT / "examples" / f"{name}.py"
        if name == "quickstart":  # One example shows that a new interpreter needs nothing else.
            return run_python(script)
        runpy.run_path(str(script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "task", "enough"),
    [
        ("quickstart", "CartPole-v1", 450),
        ("taxi", "Taxi-v4", 0),
        ("a2c", "CartPole-v1", 450),
        ("dqn", "Taxi-v4", 0),
        ("td3", "Pendulum-v1", -250),
    ],
)
def test_example_learns(script, task, enough, run_example, tmp_path):
    printed = run_example(script)
    *earlier, last = map(float, re.findall(r"earns a mean return of (\S+)", printed))
    assert last >= enough
    assert all(before < last for before in earlier)  # PPO improves on Taxi's clone.

    (export,) = (tmp_path / "saved_models").iterdir()
    policy, envs = tpd.load_policy(export), gym.make_vec(task, 20)
    (observation, info), returns, playing = envs.reset(seed=7), 0, np.ones(20, bool)
    while playing.any():
        action = policy.act(observation, info.get("action_mask"), deterministic=True)
        observation, reward, *ended, info = envs.step(action.reshape(envs.action_space.shape))
        returns, playing = returns + reward * playing, playing & ~np.any(ended, 0)
    assert returns.mean() >= enough


@pytest.mark.slow
def test_the_pixels_example_catches_nine_balls_in_ten(run_example):
    printed = run_example("pixels")
    (earned,) = re.findall(r"earns a mean return of (\S+)", printed)
    assert float(earned) >= 0.9
