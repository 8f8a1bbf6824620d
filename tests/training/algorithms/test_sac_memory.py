import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.training.toy_tasks import SIGN, Hybrid, config, saved

pytestmark = pytest.mark.slow


class LateHybrid(Hybrid):
    """The sign shows only at the start, and only the third action is scored.

    Without memory, the best mean return is 0.
    """

    def reset(self, **kwargs):
        self.time = 0
        return super().reset(**kwargs)

    def step(self, action):
        self.time += 1
        is_over = self.time == 3
        reward = float(is_over * self.score(action))
        return np.zeros(1, np.float32), reward, is_over, False, self.info()


class Promise(gymnasium.Env):
    """Shows a sign, then nothing, and pays the sign at the end of the third step."""

    observation_space = SIGN
    action_space = spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.sign = 0, float(self.np_random.choice([-1, 1]))
        return np.array([self.sign], np.float32), {}

    def step(self, action):
        self.time += 1
        is_over = self.time == 3
        return np.zeros(1, np.float32), is_over * self.sign, is_over, False, {}


class CriticLosses(tpd.Callback):
    def __init__(self):
        self.seen = []

    def on_update(self, run, metrics):
        self.seen.append(metrics["Losses/Value Loss"])


def test_sac_learns_a_task_that_needs_memory_across_a_resume_and_exports_it(train):
    memory = {"sequence_length": 4, "memory_size": 32}
    network = {"memory": memory, "hidden_units": 32, "normalize": True}
    hyper = {"save_replay_buffer": True, "steps_per_update": 2}
    # At the other tests' rate, some runs recall the sign but overshoot into tanh's flat end.
    hyper |= {"learning_rate": 3e-3, "learning_rate_schedule": "linear"}
    settings = config("sac", network, gamma=0.9, hyper=hyper, max_steps=5000)
    train(LateHybrid, settings, max_steps=40, run_id="run")
    _, before = saved("results/run")
    result = train(LateHybrid, settings, run_id="run", resume=True, export_dir="saved_models")
    _, after = saved("results/run")

    np.testing.assert_array_equal(
        after["replay/next_inputs/state"][:40], before["replay/next_inputs/state"]
    )
    for group in ("policy", "critic/q1", "critic/q2", "target/q1", "target/q2"):
        name = f"{group}/lstm_cell/recurrent_kernel"
        assert (after[name] != before[name]).any()
    assert tpd.evaluate(result.export_path, LateHybrid, episodes=20).mean() > 0.8


@pytest.mark.parametrize(
    ("policy_remembers", "sequence_length"), [(False, 3), (True, 2)], ids=["own", "stored"]
)
def test_critics_know_the_past_from_their_own_memory_or_the_stored_state(
    train, policy_remembers, sequence_length
):
    x, state = keras.Input((1,), name="x"), keras.Input((1,), name="state")
    next_state = state + x * float(policy_remembers)
    model = keras.Model([x, state], {**tpd.MultiCategoricalHead([1])(x), "next_state": next_state})
    network = {"memory": {"sequence_length": sequence_length, "memory_size": 8}}
    losses = CriticLosses()
    train(Promise, config("sac", network, gamma=1.0), model=model, callbacks=[losses])
    # A critic that forgot the sign would be wrong by 1 at each third step: a loss of about 1/6.
    assert np.median(losses.seen[-20:]) < 0.01
