"""Learns to catch a ball from stacked frames. One frame doesn't show where the ball is going."""

import gymnasium as gym
import numpy as np

import tf_policy_dists as tpd

CELLS, CELL_PIXELS = 7, 4
SETTINGS = {
    "env_settings": {"num_envs": 16},
    "default_settings": {
        "max_steps": 40_000,
        "summary_freq": 10_000,
        "jit_compile": False,  # On a CPU, XLA trains these convolutions several times more slowly.
        "network_settings": {"vis_encode_type": "simple", "hidden_units": 64, "num_layers": 1},
        "reward_signals": {"extrinsic": {"gamma": 0.9}},
        "hyperparameters": {
            "batch_size": 128,
            "buffer_size": 1024,
            "num_epoch": 4,
            "learning_rate": 3e-3,
            "beta": 0.01,
        },
    },
}


class Catch(gym.Env):
    """A ball falls at a slant and bounces off the walls. Catching it with the paddle earns 1."""

    observation_space = gym.spaces.Box(0, 255, (CELLS * CELL_PIXELS,) * 2, np.uint8)
    action_space = gym.spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.paddle = 0, CELLS // 2
        self.column, self.drift = self.np_random.integers(CELLS), self.np_random.choice([-1, 1])
        return self.frame(), {}

    def step(self, action):
        self.paddle = min(max(self.paddle + action, 0), CELLS - 1)
        if not 0 <= self.column + self.drift < CELLS:
            self.drift = -self.drift
        self.row, self.column = self.row + 1, self.column + self.drift
        has_landed = self.row == CELLS - 1
        return self.frame(), float(has_landed and self.column == self.paddle), has_landed, False, {}

    def frame(self):
        cells = np.zeros((CELLS, CELLS), np.uint8)
        cells[self.row, self.column] = cells[-1, self.paddle] = 255
        return cells.repeat(CELL_PIXELS, 0).repeat(CELL_PIXELS, 1)


def make_env():
    # Observations are uint8 (2, 28, 28). The policy scales them, and makes the frames channels.
    return gym.wrappers.FrameStackObservation(Catch(), 2)


if __name__ == "__main__":
    result = tpd.train(make_env, SETTINGS, run_id="pixels", seed=0, force=True)["Catch"]
    returns = tpd.evaluate(result.export_path, make_env, episodes=200)
    print(f"The export at {result.export_path} earns a mean return of {returns.mean():.2f}")
