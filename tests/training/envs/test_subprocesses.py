import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from tests.training.envs.toy_envs import Fixed
from tf_policy_dists.training.envs import copies, subprocesses
from tf_policy_dists.training.envs.environment import EnvironmentDiedError
from tf_policy_dists.training.envs.opening import open_environment

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def _no_process_is_left():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


class Worker(gymnasium.Env):
    """Goes from 0 to 1 in one reused array, and is truncated. Action 1 calls `fault` first."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2)

    def __init__(self, fault=None, folder=None):
        self.fault, self.folder, self.array = fault, folder, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.array[:] = 0
        return self.array, {}

    def step(self, action):
        if action == 1:
            self.fault()
        self.array[:] = 1
        return self.array, 0.0, False, True, {"pid": os.getpid(), "draw": np.random.random()}

    def close(self):
        if self.folder:
            (self.folder / str(os.getpid())).touch()


def step(environment, *actions):
    return environment.step({"Worker": np.array(actions)})["Worker"]


def test_copies_are_apart_and_survive_ctrl_c_and_are_closed(tmp_path):
    with open_environment(Worker, 2, {"folder": tmp_path}, subprocesses=True) as environment:
        environment.reset(0)
        pids = {info["pid"] for info in step(environment, 0, 0).ended.infos}
        assert len(pids - {os.getpid()}) == 2
        for pid in pids:
            os.kill(pid, signal.SIGINT)
        deciding, ended = step(environment, 0, 0)
    assert (deciding.observations.sum(), ended.observations.sum()) == (0, 2)
    assert ended.infos[0]["draw"] != ended.infos[1]["draw"]
    assert {int(path.name) for path in tmp_path.iterdir()} == pids


def test_subprocesses_play_the_same_episodes_as_local_copies():
    def observations(**options):
        with open_environment("CartPole-v1", 3, **options) as environment:
            environment.reset(5)
            steps = [environment.step({"CartPole-v1": np.array([0, 1, 1])}) for _ in range(30)]
        return [each["CartPole-v1"].deciding.observations for each in steps]

    np.testing.assert_array_equal(observations(subprocesses=True), observations())


class Jam(Exception):
    """Can be pickled, but not unpickled."""

    def __init__(self, first, second):
        super().__init__(first)


@pytest.mark.parametrize("make_value", [threading.Lock, multiprocessing.Lock, lambda: Jam(1, 2)])
def test_an_info_arrives_without_what_cannot_be_sent(make_value):
    def make():
        class Local(gymnasium.spaces.Discrete):
            pass

        return Fixed(Local(3), truncated=True, info={"a": {"bad": [make_value()], "score": 3}})

    with open_environment(make, subprocesses=True) as environment:
        environment.reset(0)
        (info,) = environment.step({"Fixed": np.zeros(1, int)})["Fixed"].ended.infos
    assert info == {"a": {"bad": [f"<{type(make_value()).__name__}>"], "score": 3}}


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_process_that_is_not_forked_gets_what_it_needs_or_an_error_says_what(method, monkeypatch):
    for module in (copies, subprocesses):
        monkeypatch.setattr(module, "multiprocessing", multiprocessing.get_context(method))
    spec = gymnasium.envs.registration.EnvSpec("RegisteredLate-v0", Fixed)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with open_environment("RegisteredLate", subprocesses=True) as environment:
        assert environment.name == spec.id
    with pytest.raises(ValueError, match=r"env_kwargs\['reward'\] can't be sent.*inside"):
        open_environment(Fixed, 1, {"reward": threading.Lock()}, subprocesses=True).__enter__()


def raise_unpicklable():
    raise ValueError("jammed", threading.Lock())


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        (raise_unpicklable, RuntimeError, "ValueError.*jammed"),
        (lambda: os._exit(3), EnvironmentDiedError, "copy 1 .* exit code 3"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), EnvironmentDiedError, "exit code -9"),
    ],
)
def test_a_failing_copy_raises_with_the_reason(fault, error, message):
    with open_environment(Worker, 3, {"fault": fault}, subprocesses=True) as environment:
        environment.reset(0)
        with pytest.raises(error, match=message):
            step(environment, 0, 1, 0)


def test_a_copy_that_cannot_be_made_raises_with_the_reason():
    with pytest.raises(ValueError, match="argument 'gravty'"):
        open_environment("CartPole-v1", 2, {"gravty": 1}, subprocesses=True).__enter__()


def test_a_copy_that_hangs_is_ended(monkeypatch):
    def hang():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.kill(trainer, signal.SIGINT)
        time.sleep(600)

    trainer = os.getpid()
    monkeypatch.setattr(subprocesses, "SECONDS_TO_CLOSE", 0.1)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with open_environment(Worker, 2, {"fault": hang}, subprocesses=True) as environment:
            environment.reset(0)
            with pytest.raises(KeyboardInterrupt):
                step(environment, 0, 1)
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_busy_and_idle_copies_close_when_the_trainer_is_killed(method, tmp_path):
    program = f"""
import multiprocessing, os, pathlib, time
from tests.training.envs.test_subprocesses import Worker, open_environment, step
multiprocessing.set_start_method({method!r})
trainer = os.getpid()
options = dict(
    fault=lambda: (os.kill(trainer, 9), time.sleep(600)), folder=pathlib.Path({str(tmp_path)!r})
)
with open_environment(Worker, 2, options, subprocesses=True) as environment:
    environment.reset(0)
    step(environment, 0, 1)
"""
    # The copies inherit the output pipes, so this returns only once all of them have ended.
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, timeout=120
    )
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert len(list(tmp_path.iterdir())) == 2
