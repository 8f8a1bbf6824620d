"""The environments of the stored runs in `designs_v2` and `designs_v3`."""

import gymnasium
import numpy as np
from gymnasium import spaces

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
    from tests.mlagents.toy_env import ScriptedEnv, behavior_spec, decisions, endings

    def script():
        random = np.random.default_rng(0)
        while True:
            first, last = random.random((2, 1, 1, *shape))
            yield {"A": (decisions([0], first), endings([0], last, 1.0))}

    return ScriptedEnv({"A": behavior_spec([shape], branches=(2,))}, script)
