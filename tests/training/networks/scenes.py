"""The environments of the stored runs in `designs_v2` and `designs_v3`."""

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces

import tf_policy_dists as tpd

CAMERA = (2, 4, 4)


class Board(gymnasium.Env):
    """A grid of codes that is declared as bytes, and choices of unequal sizes."""

    observation_space = spaces.Dict(
        choices=spaces.MultiDiscrete([5, 2, 3], start=[1, 0, 0]),
        grid=spaces.Box(0, 255, (5, 5, 1), np.uint8),
    )
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(action), True, False, {}

    def observe(self):
        return {
            "choices": self.np_random.integers([1, 0, 0], [6, 2, 3]),
            "grid": self.np_random.integers(11, size=(5, 5, 1), dtype=np.uint8),
        }


def camera_scene(shape=CAMERA):
    """A Unity scene with one camera, whose `shape` is channels first."""
    # Once pytest has collected `toy_env`, importing it no longer skips, so this must.
    pytest.importorskip("mlagents_envs.base_env")
    from tests.mlagents.toy_env import ScriptedEnv, behavior_spec, decisions, endings

    def script():
        random = np.random.default_rng(0)
        while True:
            first, last = random.random((2, 1, 1, *shape))
            yield {"A": (decisions([0], first), endings([0], last, 1.0))}

    return ScriptedEnv({"A": behavior_spec([shape], branches=(2,))}, script)


class Stock(gymnasium.Env):
    """Sell one of three goods, of which one has run out. The observation is what is in stock."""

    observation_space = spaces.Dict(day=spaces.Box(0, 9, (1,)), stock=spaces.Box(0, 9, (3,)))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = {
            "day": self.np_random.uniform(0, 9, 1).astype(np.float32),
            "stock": self.np_random.permutation(np.float32([0, 1, 9])),
        }
        return self.observation, {}

    def step(self, action):
        return self.observation, float(action), True, False, {}


def stock_model():
    """Computes its own mask: a good may be sold while any is in stock."""
    inputs = tpd.inputs_for_space(Stock.observation_space)
    features = keras.layers.Concatenate()(list(inputs.values()))
    in_stock = keras.ops.greater(inputs["stock"], 0)
    return keras.Model(inputs, tpd.head_for_space(Stock.action_space)(features, in_stock))
