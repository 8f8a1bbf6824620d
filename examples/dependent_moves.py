"""Trains PPO on a board game whose move is a piece, then a square that this piece can reach.

python -m examples.dependent_moves
"""

import gymnasium
import numpy as np

import tf_policy_dists as tpd

SIDE, COINS, TURNS = 4, 3, 16
SQUARES = SIDE * SIDE


def reach_of_pieces():
    """Bool [piece, from, to] for a rook, a bishop and a knight. All of them may jump."""
    ranks, files = (np.abs(np.subtract.outer(x, x)) for x in np.divmod(np.arange(SQUARES), SIDE))
    return np.stack([ranks * files == 0, ranks == files, ranks * files == 2])


REACH = reach_of_pieces()
PIECES = len(REACH)


class CoinChess(gymnasium.Env):
    """Landing on a coin earns 1, and a new coin appears. An illegal move wastes the turn."""

    observation_space = gymnasium.spaces.Box(0, 1, [(PIECES + 1) * SQUARES])
    action_space = gymnasium.spaces.MultiDiscrete([PIECES, SQUARES])

    def __init__(self):
        self.moves = self.illegal_moves = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        # The square of each piece, then of each coin.
        self.places = self.np_random.choice(SQUARES, PIECES + COINS, replace=False)
        self.turn = 0
        return self.observe(), {"action_mask": self.mask()}

    def step(self, action):
        piece, square = action
        self.turn += 1
        self.moves += 1
        reward = 0.0
        if self.legal[piece, square]:
            for coin in np.flatnonzero(self.places == square):
                reward = 1.0
                free = [each for each in range(SQUARES) if each not in self.places]
                self.places[coin] = free[self.np_random.integers(len(free))]
            self.places[piece] = square
        else:
            self.illegal_moves += 1
        return self.observe(), reward, False, self.turn == TURNS, {"action_mask": self.mask()}

    def observe(self):
        """Updates `legal`, and returns a plane for each piece and one for the coins."""
        pieces, coins = self.places[:PIECES], self.places[PIECES:]
        self.legal = REACH[range(PIECES), pieces]
        self.legal[:, pieces] = False
        planes = np.zeros([PIECES + 1, SQUARES], np.float32)
        planes[range(PIECES), pieces] = planes[PIECES, coins] = 1
        return planes.ravel()

    def mask(self):
        """The pieces, then each piece's squares. The head itself masks a piece that can't move."""
        return np.concatenate([np.ones(PIECES, bool), self.legal.ravel()])


SETTINGS = {
    "default_settings": {
        "hyperparameters": {"batch_size": 256, "buffer_size": 1024, "learning_rate": 3e-3},
        "network_settings": {"hidden_units": 64},
        "reward_signals": {"extrinsic": {"gamma": 0.5}},
        "max_steps": 60_000,
    },
    "env_settings": {"num_envs": 16},
}


def make_head():
    return tpd.DependentCategoricalHead([PIECES, SQUARES], mask_parents=[[], [0]])


def main():
    trained = tpd.train(CoinChess, SETTINGS, head=make_head(), seed=0, force=True)["CoinChess"]
    game = CoinChess()
    returns = tpd.evaluate(trained.export_path, game, episodes=50, deterministic=False)
    print(f"{returns.mean():.1f} coins in {TURNS} turns, {game.illegal_moves} illegal moves")


if __name__ == "__main__":
    main()
