"""However a run ends, its work is saved, and whatever is saved is used."""

import io
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.training.toy_tasks import (
    SIGN,
    Aim,
    Crowd,
    Guess,
    config,
    failing_at,
    file_contents,
    saved,
)
from tf_policy_dists import training
from tf_policy_dists.training.envs.environment import Agents, Behavior, Steps

pytestmark = pytest.mark.slow
PLAIN = config(max_steps=256, jit_compile=False)


def evaluated(trainer_type="ppo", interval=128, **keys):
    evaluation = {"interval": interval, "episodes": 4}
    return config(trainer_type, jit_compile=False, evaluation=evaluation, **keys)


class CopyAtEvaluation(tpd.Callback):
    """Copies the results at the first evaluation: what a SIGKILL at that moment leaves."""

    def on_evaluation(self, run, returns):
        if not Path("killed").exists():
            shutil.copytree("results", "killed")

    def restore(self):
        shutil.rmtree("results")
        Path("killed").rename("results")


def test_a_run_that_was_killed_before_its_first_checkpoint_goes_on_from_its_best(train):
    kill = CopyAtEvaluation()
    train(Guess, evaluated(interval=136, max_steps=256, summary_freq=64), callbacks=[kill])
    kill.restore()
    assert not list(Path("results/Guess/Guess/checkpoints").iterdir())
    best, before = saved("results/Guess", "best")[1], file_contents()

    played = train(Guess, resume=True, inference=True, max_steps=8).model
    np.testing.assert_array_equal(played.weights[0], best["policy/dense/kernel"])
    with pytest.raises(ValueError, match="activation"):
        train(Guess, evaluated(network={"activation": "relu"}), resume=True)
    assert file_contents() == before

    assert train(Guess, resume=True, max_steps=144).steps == 144
    np.testing.assert_equal(saved("results/Guess")[1], best)
    assert best["optimizer/iteration"] == 4 * 2
    rows = Path("results/Guess/Guess/progress.csv").read_text().splitlines()
    assert [row.partition(",")[0] for row in rows[1:3]] == ["64", "128"]


def test_a_best_policy_ahead_of_the_newest_checkpoint_resumes_with_its_replay_buffer(train):
    kill = CopyAtEvaluation()
    settings = evaluated("sac", interval=96, max_steps=96, checkpoint_interval=64)
    train(Aim, settings, callbacks=[kill])
    kill.restore()
    train(Aim, resume=True, max_steps=104)
    header, state = saved("results/Aim")
    assert (header["steps"], len(state["replay/rewards"])) == (104, 64 + 8)


def test_a_stopped_sac_run_loses_none_of_the_steps_that_awaited_an_update(train):
    class StopAt21(tpd.Callback):
        def on_step(self, run):
            if run.steps == 21:
                run.stop()

    settings = config("sac", max_steps=50, jit_compile=False)
    train(Aim, settings, num_envs=1, callbacks=[StopAt21()])
    train(Aim, resume=True)
    assert len(saved("results/Aim")[1]["replay/rewards"]) == 50


def test_inference_without_trained_weights_is_refused(train):
    with pytest.raises(ValueError, match=r"no trained weights for Guess\. Add --resume"):
        train(Guess, PLAIN, inference=True)
    train(Guess, PLAIN, max_steps=8)
    shutil.rmtree("results/Guess/Guess/checkpoints/1")
    with pytest.raises(ValueError, match="has no checkpoint yet"):
        train(Guess, resume=True, inference=True)


@pytest.mark.parametrize(
    ("setting", "kept"),
    [
        ({}, ["3"]),
        ({"save_replay_buffer": True}, ["1", "2", "3"]),
        ({"save_replay_buffer": False}, []),
    ],
)
def test_sac_resumes_with_its_experience(train, setting, kept):
    hyper = {"batch_size": 32, **setting}
    settings = config("sac", hyper=hyper, max_steps=64, checkpoint_interval=32, jit_compile=False)
    train(Aim, settings)
    updates = saved("results/Aim")[1]["optimizer/iteration"]
    train(Aim, resume=True, max_steps=88)
    # One update for each 8 steps, once the buffer holds a batch.
    assert saved("results/Aim")[1]["optimizer/iteration"] - updates == (3 if kept else 0)
    assert sorted(path.parent.name for path in Path("results").rglob("replay.npz")) == kept


class Team(Crowd):
    """Each step is a whole episode of one group of `size` agents, who earn `size` each."""

    def __init__(self, size):
        self.size, self.behaviors = size, {"Team": Behavior(SIGN, Guess.action_space)}

    def reset(self, seed):
        return {"Team": Steps(self._agents())}

    def step(self, actions):
        ended = self._agents()._replace(truncated=np.zeros(self.size, bool))
        return {"Team": Steps(self._agents(), ended)}

    def _agents(self):
        ones = np.ones(self.size)
        return Agents(range(self.size), ones[:, None], ones * self.size, groups=ones)


@pytest.mark.parametrize("trainer_type", ["ppo", "poca"])
def test_stretches_that_are_shorter_than_a_rollout_add_up(train, trainer_type):
    class Watch(tpd.Callback):
        def on_start(self, run):
            update = run.algorithm.update
            run.algorithm.update = lambda steps, *rest: seen.append(steps) or update(steps, *rest)

    class Interrupt(Watch):
        def on_step(self, run):
            if run.steps == 96:
                signal.raise_signal(signal.SIGINT)

    seen = []
    train(Team(2), config(trainer_type, max_steps=48, checkpoint_interval=48, jit_compile=False))
    assert train(Team(4), resume=True, max_steps=1000, callbacks=[Interrupt()]).steps == 96
    train(Team(1), resume=True, max_steps=136, callbacks=[Watch()])

    (steps,) = seen
    sizes = [2] * 48 + [4] * 48 + [1] * 32
    assert steps.rewards.tolist() == sizes
    assert len(set(steps.agent_ids)) == 128
    if trainer_type == "poca":
        assert steps.group.members.is_present.sum(axis=1).tolist() == sizes
    assert saved("results/Crowd")[1]["optimizer/iteration"] == 4 * 2
    assert [path.parent.name for path in Path("results").rglob("replay.npz")] == ["4"]


def test_a_closed_terminal_does_not_prevent_the_export(train, monkeypatch):
    class Closed(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stderr", Closed())
    assert train(Guess, PLAIN, max_steps=8, progress=True, export_dir="out").export_path.is_dir()


def twice(number):
    def hang(*outcome):
        signal.raise_signal(number)
        signal.raise_signal(number)
        pytest.fail("The second signal must interrupt.")

    return hang


@pytest.mark.parametrize("interval", [128, 10_000], ids=["during the run", "at its end"])
def test_ctrl_c_twice_in_a_hung_evaluation_saves_and_exports(train, interval):
    hung = failing_at(2, twice(signal.SIGINT))
    result = train(Guess, evaluated(interval=interval, max_steps=256), eval_env=hung)
    assert saved("results/Guess")[0]["steps"] == result.steps == min(interval, 256)


def test_an_evaluation_that_fails_after_ctrl_c_is_logged(train, caplog):
    def die(*_):
        signal.raise_signal(signal.SIGINT)
        raise BrokenPipeError("the simulator has gone")

    assert train(Guess, evaluated(interval=8), eval_env=failing_at(2, die)).steps == 8
    assert "the simulator has gone" in caplog.text


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    ("fail", "error", "status"),
    [
        (lambda: sys.exit(3), SystemExit, 3),
        (raising(KeyboardInterrupt()), KeyboardInterrupt, None),
        (twice(signal.SIGINT), KeyboardInterrupt, None),
        (twice(signal.SIGTERM), SystemExit, 143),
        (lambda: signal.raise_signal(signal.SIGHUP), SystemExit, 129),
        (lambda: signal.raise_signal(signal.SIGQUIT), SystemExit, 131),
    ],
)
def test_every_ending_saves(train, fail, error, status):
    class End(tpd.Callback):
        def on_step(self, run):
            if run.steps == 16:
                fail()

    # These tests may themselves run under nohup, or in the background.
    others = {x: signal.signal(x, signal.SIG_DFL) for x in (signal.SIGHUP, signal.SIGQUIT)}
    try:
        with pytest.raises(error) as caught:
            train(Guess, PLAIN, callbacks=[End()])
        assert signal.getsignal(signal.SIGHUP) is signal.SIG_DFL
    finally:
        for number, handler in others.items():
            signal.signal(number, handler)
    assert getattr(caught.value, "code", None) == status
    assert saved("results/Guess")[0]["steps"] == 16


def test_no_signal_interrupts_the_last_checkpoint(train, monkeypatch):
    save = np.savez

    def impatient(*args, **arrays):
        for _ in range(3):
            signal.raise_signal(signal.SIGINT)
        save(*args, **arrays)

    monkeypatch.setattr(np, "savez", impatient)
    assert train(Guess, PLAIN, max_steps=8).steps == saved("results/Guess")[0]["steps"] == 8


def test_weights_that_a_callback_broke_leave_the_last_good_ones_saved(train):
    class Break(tpd.Callback):
        def on_step(self, run):
            if run.steps == 16:
                run.model.weights[0].assign(run.model.weights[0] * np.nan)
                raise RuntimeError

    with pytest.raises(FloatingPointError, match="not finite"):
        train(Guess, PLAIN, callbacks=[Break()])
    header, state = saved("results/Guess")
    assert header["steps"] == 16
    assert all(np.isfinite(x).all() for x in state.values())


def test_inference_plays_a_run_whose_checkpoints_are_being_replaced(train):
    model = train(Guess, evaluated(max_steps=8)).model
    folder, stop = Path("results/Guess/Guess"), threading.Event()

    def replace():
        """Adds a newer checkpoint and deletes the older, as a run does, but far more often."""
        for number in range(1, 100_000):
            for base in (folder / "best", folder / "checkpoints"):
                shutil.copytree(base / str(number), base / ".new", copy_function=os.link)
                (base / ".new").rename(base / str(number + 1))
                shutil.rmtree(base / str(number))
            if stop.wait(0.002):
                return

    writer = threading.Thread(target=replace)
    writer.start()
    try:
        for _ in range(3):
            played = train(Guess, resume=True, inference=True).model
            np.testing.assert_equal(played.get_weights(), model.get_weights())
    finally:
        stop.set()
        writer.join()


def test_an_on_policy_algorithm_resumes_its_rollout_and_its_replay_buffer_apart(train):
    class Remembering(training.Algorithm):
        is_on_policy = True

        def __init__(self, setup):
            super().__init__(setup)
            self.steps_per_update, self.replay_buffer = 64, training.ReplayBuffer(1000)

        def update(self, trajectory, step, random):
            self.replay_buffer.add(trajectory)
            sizes.append((trajectory.size, len(self.replay_buffer)))

    sizes = []
    training.register_algorithm("remembering", Remembering, training.Hyperparameters)
    train(Guess, {"default_settings": {"trainer_type": "remembering"}}, max_steps=140, num_envs=1)
    train(Guess, resume=True, max_steps=192)
    assert sizes == [(64, 64), (64, 128), (64, 192)]
