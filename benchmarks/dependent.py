"""Trains dependent and independent branches on one game with one budget, and counts illegal moves.

    python -m benchmarks.dependent > benchmarks/results/dependent.jsonl

The game and the PPO settings are those of examples/dependent_moves.py. Independent branches get the
tightest mask that they can take: the pieces that can move, and the squares that any piece can
reach. Each exported policy then plays the same 100 starting positions, sampling and greedily.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

import tf_policy_dists as tpd
from examples.dependent_moves import PIECES, SETTINGS, SQUARES, CoinChess, make_head

SEEDS, EPISODES = (0, 1, 2), 100


class CoinChessWithFlatMask(CoinChess):
    def mask(self):
        return np.concatenate([self.legal.any(1), self.legal.any(0)])


CONTENDERS = {
    "dependent": (CoinChess, make_head),
    "independent": (CoinChessWithFlatMask, lambda: tpd.MultiCategoricalHead([PIECES, SQUARES])),
}


def measure(game_type, head, seed, folder):
    games = []

    def new_game():
        games.append(game_type())
        return games[-1]

    (trained,) = tpd.train(
        new_game,
        SETTINGS,
        head=head,
        seed=seed,
        results_dir=folder / "results",
        export_dir=folder / "exports",
        progress=False,
    ).values()
    figures = {
        "training": {
            "moves": sum(game.moves for game in games),
            "illegal_moves": sum(game.illegal_moves for game in games),
        }
    }
    policy = tpd.load_policy(trained.export_path)
    for name, deterministic in (("sampling", False), ("greedy", True)):
        game = game_type()
        returns = tpd.evaluate(policy, game, EPISODES, seed=10_000, deterministic=deterministic)
        figures[name] = {
            "mean_return": round(float(returns.mean()), 2),
            "moves": game.moves,
            "illegal_moves": game.illegal_moves,
        }
    return figures


def main():
    for seed in SEEDS:
        for name, (game_type, new_head) in CONTENDERS.items():
            with tempfile.TemporaryDirectory() as folder:
                figures = measure(game_type, new_head(), seed, Path(folder))
            print(json.dumps({"head": name, "seed": seed, **figures}), flush=True)


if __name__ == "__main__":
    main()
