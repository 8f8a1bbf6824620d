"""Vectorised simulators: their results are read by column, at a cost that ignores their size."""

import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

import tf_policy_dists as tpd
from tests.training.toy_tasks import config, logged


class Timers(VectorEnv):
    """Copy i pays i % 3 + 1 steps of 1. Then it terminates if i is even, and else is truncated."""

    single_observation_space = spaces.Box(0, 9, (1,))
    single_action_space = spaces.Discrete(3)

    def __init__(self, count, mode=AutoresetMode.NEXT_STEP):
        self.num_envs, self.metadata, self.mode = count, {"autoreset_mode": mode}, mode
        self.ids = np.arange(count)
        self.times, self.lengths = np.zeros(count, int), self.ids % 3 + 1

    def reset(self, *, seed=None, options=None):
        self.times[options["reset_mask"] if options else self.ids] = 0
        return self.observe()

    def observe(self):
        info = {"action_mask": np.arange(3) != self.times[:, None], "time": self.times, "all": 7}
        info |= {"stats": {"odd": self.ids, "_odd": self.ids % 2 == 1}}
        return self.times[:, None].astype(np.float32), info

    def step(self, actions):
        is_resetting = self.times == self.lengths
        assert (is_resetting | (actions != self.times)).all(), "A masked action was played."
        self.times[:] = np.where(is_resetting, 0, self.times + 1)
        is_over, (observations, info) = self.times == self.lengths, self.observe()
        if self.mode is AutoresetMode.SAME_STEP:
            finals = {"final_obs": observations, "final_info": info | {"time": self.times.copy()}}
            observations, info = self.reset(options={"reset_mask": is_over})
            info |= finals | {"_final_obs": is_over, "_final_info": is_over}
        is_even = self.ids % 2 == 0
        return observations, 1.0 - is_resetting, is_over & is_even, is_over & ~is_even, info


class Endings(tpd.Callback):
    def __init__(self):
        self.batches = []

    def on_episodes_end(self, run, episodes):
        self.batches.append(episodes)


@pytest.mark.slow
@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_episode_has_its_own_return_and_last_info(train, mode):
    endings = Endings()
    train(Timers(6, mode), config(max_steps=100, jit_compile=False), callbacks=[endings])
    # They are read only now, after the simulator has overwritten its arrays many times.
    episodes = [episode for batch in endings.batches for episode in batch]
    assert all(x.reward == x.length == x.info["time"] and x.info["all"] == 7 for x in episodes)
    odd = [x.info["stats"]["odd"] for x in episodes if "odd" in x.info["stats"]]
    assert set(odd) == {1, 3, 5}
    means = {tag: steps[max(steps)] for tag, steps in logged("results/Timers/Timers").items()}
    assert means["Info/stats/odd"] == pytest.approx(np.mean(odd))
    assert means["Info/time"] == pytest.approx(np.mean([x.length for x in episodes]))
    assert means["Info/all"] == 7


@pytest.mark.slow
@pytest.mark.parametrize("copies", [3, 5])
def test_a_tuple_of_masks_has_one_for_each_copy(train, copies):
    class ByMethod(Timers):
        def observe(self):
            return super().observe()[0], {}

        def action_masks(self):
            return tuple(super().observe()[1]["action_mask"])

    # `step` raises at a masked action. With three copies, the masks would fit transposed too.
    assert train(ByMethod(copies), config(max_steps=100, jit_compile=False)).steps >= 100


class LineCounter(tpd.Callback):
    """Counts the lines of the package that run in the third round of collecting and updating."""

    def __init__(self):
        self.updates = self.lines = 0
        self.package = str(Path(tpd.__file__).parent)

    def trace(self, frame, event, _):
        self.lines += event == "line"
        return self.trace if frame.f_code.co_filename.startswith(self.package) else None

    def on_update(self, run, metrics):
        self.updates += 1
        if self.updates == 2:
            self.earlier_tracer = sys.gettrace()
            sys.settrace(self.trace)
        elif self.updates == 3:
            sys.settrace(self.earlier_tracer)
            run.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "trainer", "network"),
    [
        (AutoresetMode.NEXT_STEP, "ppo", {"memory": {"sequence_length": 2, "memory_size": 2}}),
        (AutoresetMode.SAME_STEP, "ppo", {"seed_hold_steps": 2, "normalize": True}),
        (AutoresetMode.DISABLED, "poca", {}),
    ],
)
def test_thirty_times_the_copies_run_no_more_python(train, mode, trainer, network):
    def lines(copies):
        hyper = {"batch_size": 6 * copies, "buffer_size": 6 * copies, "normalize_rewards": True}
        settings = config(trainer, network, hyper=hyper, max_steps=10**6, jit_compile=False)
        train(Timers(copies, mode), settings, force=True, callbacks=[counter := LineCounter()])
        return counter.lines

    few = lines(6)
    assert few > 1000
    # One line for each copy at each of the six steps would add 1,080.
    assert lines(180) - few < 200


class TimersGymnasiumEnvPool(Timers, gymnasium.Env):
    """Like an EnvPool, it is both kinds of environment, and its `spec` isn't Gymnasium's."""

    spec, __repr__ = object(), object.__repr__

    def __init__(self, count, **config):
        super().__init__(count)
        self.config = {"num_envs": count, "batch_size": count, "max_num_players": 1, **config}


@pytest.mark.slow
def test_an_envpool_resumes_with_other_threads_but_not_on_another_problem(train):
    settings = config(max_steps=12, jit_compile=False)
    train(TimersGymnasiumEnvPool(3, num_threads=1, frame_skip=4), settings)
    pool = TimersGymnasiumEnvPool(6, num_threads=2, frame_skip=4)
    assert train(pool, run_id="Timers", resume=True, max_steps=30).steps >= 30
    with pytest.raises(ValueError, match="frame_skip"):
        train(TimersGymnasiumEnvPool(3, frame_skip=1), resume=True)


def test_an_asynchronous_envpool_or_a_function_that_makes_a_pool_is_refused(train):
    with pytest.raises(ValueError, match="without `batch_size`"):
        train(TimersGymnasiumEnvPool(4, batch_size=2))
    with pytest.raises(TypeError, match="not as the class or function that makes it"):
        train(lambda: TimersGymnasiumEnvPool(4))
