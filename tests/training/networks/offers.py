"""A task that a network can only learn by telling its entities apart."""

import gymnasium
import numpy as np
from gymnasium import spaces

PLACES = 6


class Offers(gymnasium.Env):
    """Two to six prices, among rows of padding. Picking the best one earns 1, and ends the episode.

    The best is the lowest, or with `sells` the highest whenever "side" is 1. Chance earns the mean
    of 1/2 to 1/6, which is 0.29. Picking padding raises. The last observation has no offer.
    """

    def __init__(self, sells=False, scale=1.0, start=0):
        self.sells, self.scale = sells, scale
        self.observation_space = spaces.Dict(
            offers=spaces.Box(0, scale, (PLACES, 1)), side=spaces.Box(-1, 1, (1,))
        )
        self.action_space = spaces.Discrete(PLACES, start=start)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        random = self.np_random
        prices = random.uniform(0.1, 1, PLACES) * (np.arange(PLACES) < random.integers(2, 7))
        self.prices = random.permutation(prices * self.scale).astype(np.float32)
        self.side = random.choice([-1, 1]) if self.sells else -1
        return self.observe(self.prices), self.info()

    def step(self, action):
        price = self.prices[action - self.action_space.start]
        assert price > 0
        is_best = self.side * price == max(self.side * self.prices[self.prices > 0])
        return self.observe(0 * self.prices), float(is_best), True, False, self.info()

    def observe(self, prices):
        return {"offers": prices[:, None], "side": np.float32([self.side])}

    def info(self):
        return {}
