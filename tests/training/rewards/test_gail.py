"""GAIL alone teaches when to end an episode, whether the expert ends early, late or never."""

import shutil

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.training.demonstrations.writers import write_minari
from tests.training.toy_tasks import STORED_RUNS, config, saved

pytestmark = pytest.mark.slow

LEFT, STAY, RIGHT = range(3)


class Hallway(gymnasium.Env):
    """Both ends terminate: the left one after two steps, and the right one after five.

    The return tells how the episode ended: -1 on the left, 1 on the right, and 0 at the time limit.
    """

    observation_space = spaces.Discrete(8)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.place, self.time = 2, 0
        return self.place, {}

    def step(self, action):
        self.place, self.time = self.place + int(action) - STAY, self.time + 1
        end = {0: -1.0, 7: 1.0}.get(self.place, 0.0)
        return self.place, end, end != 0, end == 0 and self.time == 40, {}


class Ledge(Hallway):
    """Every step looks alike, so only the way an episode ends tells the expert from the agent."""

    def step(self, action):
        self.time += 1
        falls = bool(action == LEFT)
        return self.place, -float(falls), falls, not falls and self.time == 10, {}


class LateReturns(tpd.Callback):
    """The returns of a run's second half. An adversary makes those of any one moment swing."""

    def on_start(self, run):
        self.returns = []

    def on_episode_end(self, run, episode):
        if run.steps > run.settings.max_steps / 2:
            self.returns.append(episode.reward)


@pytest.mark.parametrize(
    ("trainer", "task", "move", "ending"),
    [
        ("ppo", Hallway, RIGHT, 1),
        ("sac", Hallway, RIGHT, 1),
        ("ppo", Ledge, STAY, 0),
        ("ppo", Ledge, LEFT, -1),
    ],
)
def test_episodes_end_as_the_experts_do(train, trainer, task, move, ending):
    gail = {
        "demo_path": write_minari(".", task(), lambda _: move, episodes=1),
        "gamma": 0.9,
        "learning_rate": 0.003,
        "network_settings": {"hidden_units": 16, "num_layers": 1},
    }
    watcher = LateReturns()
    train(task, config(trainer, reward_signals={"gail": gail}, max_steps=5000), callbacks=[watcher])
    assert np.mean(np.array(watcher.returns) == ending) > 0.9


class NoisyHallway(Hallway):
    """With 16 numbers of noise, a discriminator can tell each demonstrated step from all others."""

    observation_space = spaces.Box(-1, 1, (17,))

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        return self.seen(super().reset()[0]), {}

    def step(self, action):
        place, *rest = super().step(action)
        return self.seen(place), *rest

    def seen(self, place):
        return np.append(place / 4 - 1, self.np_random.uniform(-1, 1, 16)).astype(np.float32)


def test_a_few_noisy_demonstrations_still_teach_the_ending(train):
    gail = {"demo_path": write_minari(".", NoisyHallway(), lambda _: RIGHT, episodes=10)}
    behavior, watcher = {"reward_signals": {"gail": gail}, "max_steps": 40_000}, LateReturns()
    train(NoisyHallway, {"default_settings": behavior}, callbacks=[watcher], seed=0)
    assert np.mean(np.array(watcher.returns) == 1) > 0.9


def test_a_run_that_was_stored_without_a_judge_of_endings_resumes_whole(train):
    shutil.copytree(STORED_RUNS / "gail_v2", "results")
    write_minari(".", Hallway(), lambda _: RIGHT, episodes=1)
    header, old = saved("results/Hallway")
    train(Hallway, max_steps=header["steps"] + 8, resume=True)
    _, new = saved("results/Hallway")
    np.testing.assert_equal({name: new[name] for name in old}, old)
    assert not any(new[name].any() for name in new.keys() - old.keys())

    train(Hallway, max_steps=3 * header["steps"], resume=True)
    assert saved("results/Hallway")[1]["rewards/gail/ending/layer/offset"].any()
