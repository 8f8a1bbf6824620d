"""A buffer is judged by the steps that the run will put in it."""

import numpy as np
import pytest
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.training.toy_tasks import Guess, config, sequential

pytestmark = pytest.mark.slow

WIDTH = 2**18  # 10^8 steps of this many bytes, before and after, are 48,828 GiB.


class Wide(Guess):
    observation_space = spaces.Box(0, 255, (WIDTH,), np.uint8)

    def observe(self):
        return np.zeros(WIDTH, np.uint8)


class Untouched(Wide):
    def step(self, action):
        raise AssertionError("training has begun")


def settings(trainer, max_steps, **hyper):
    hyper = {"buffer_size": 10**8, "batch_size": 8, **hyper}
    return config(trainer, {"hidden_units": 1}, hyper=hyper, max_steps=max_steps, jit_compile=False)


@pytest.mark.parametrize(
    ("trainer", "hyper", "size"),
    [
        ("sac", {"save_replay_buffer": False}, "48,8"),
        ("sac", {}, "97,6"),
        ("ppo", {}, "97,7"),
    ],
)
def test_a_buffer_that_cannot_fit_is_refused_before_the_first_step(train, trainer, hyper, size):
    with pytest.raises(ValueError, match=f"needs about {size}.* GiB.*Lower `buffer_size`"):
        train(Untouched, settings(trainer, 10**9, **hyper))


@pytest.mark.parametrize("trainer", ["ppo", "sac"])
def test_a_buffer_that_the_run_never_fills_needs_no_room(train, trainer):
    model = sequential(WIDTH, tpd.MultiCategoricalHead([2]))
    assert train(Wide, settings(trainer, 16), model=model).steps == 16
