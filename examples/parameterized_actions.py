"""Trains PPO on parameterised actions: choose a golf club, and say how to swing it.

The action space is a `OneOf`, so the trainer gets a `ParameterizedHead`, and the exported policy
answers with `(club, swing)`. Run it with `python examples/parameterized_actions.py`.
"""

import gymnasium
import numpy as np
from gymnasium import spaces

import tf_policy_dists as tpd

SETTINGS = {
    "default_settings": {
        "hyperparameters": {"batch_size": 128, "buffer_size": 512, "learning_rate": 0.01},
        "network_settings": {"hidden_units": 32, "num_layers": 1},
    },
    "env_settings": {"num_envs": 16},
}


class Golf(gymnasium.Env):
    """Two strokes along a line, at a hole up to 4 away. Each costs the distance that is left.

    The putter rolls the ball any distance up to 1, either way. The driver sends it 2 or 3 ahead.
    """

    observation_space = spaces.Box(-6.0, 6.0, (1,))
    action_space = spaces.OneOf([spaces.Box(-1.0, 1.0, ()), spaces.Discrete(2, start=2)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.distance, self.strokes = self.np_random.uniform(0, 4), 0
        return np.float32([self.distance]), {}

    def step(self, action):
        if action not in self.action_space:
            raise ValueError(f"{action} is not in {self.action_space}.")
        _club, length = action
        self.distance -= float(length)
        self.strokes += 1
        return np.float32([self.distance]), -abs(self.distance), self.strokes == 2, False, {}


def mean_return(act, episodes=200):
    """Plays the same holes with any function from an observation to an action."""
    env, total = Golf(), 0.0
    for seed in range(episodes):
        observation, _ = env.reset(seed=seed)
        over = False
        while not over:
            observation, reward, over, _, _ = env.step(act(observation))
            total += reward
    return total / episodes


def train(max_steps=15_000, seed=0):
    """Returns the trained policy, loaded from its export."""
    results = tpd.train(Golf, SETTINGS, max_steps=max_steps, seed=seed, force=True)
    return tpd.load_policy(results["Golf"].export_path)


def main():
    policy = train()
    print(f"Random play: {mean_return(lambda _: Golf.action_space.sample()):.2f}")
    print(f"Trained:     {mean_return(lambda x: policy.act(x, deterministic=True)):.2f}")
    for distance in (0.5, 2.0, 3.5):
        club, length = policy.act([distance], deterministic=True)
        print(f"At {distance}: {['putt', 'drive'][club]} {length:.2f}")


if __name__ == "__main__":
    main()
