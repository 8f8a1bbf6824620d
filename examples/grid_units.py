"""Three workers gather gems on a grid. Every cell has an action, and most cells are empty.

As in microRTS, a cell's action has branches: what to do, where to walk, and where to dig. A mask
that allows nothing puts a branch out of play. The game raises an error at any illegal action.
"""

import gymnasium as gym
import keras
import numpy as np

import tf_policy_dists as tpd

SIDE, WORKERS, GEMS, TURNS = 6, 3, 5, 8
WAIT, WALK, DIG = range(3)
BRANCHES = [3, 4, 4]
DIRECTIONS = np.array([[-1, 0], [0, 1], [1, 0], [0, -1]])
SETTINGS = {
    "env_settings": {"num_envs": 16},
    "default_settings": {
        "max_steps": 30_000,
        "summary_freq": 10_000,
        "jit_compile": False,  # On a CPU, XLA trains convolutions several times more slowly.
        "reward_signals": {"extrinsic": {"gamma": 0.8}},
        "hyperparameters": {
            "batch_size": 128,
            "buffer_size": 512,
            "num_epoch": 3,
            "learning_rate": 3e-3,
            "beta": 0.003,
            "shared_critic": True,
        },
    },
}


class Gems(gym.Env):
    """Each gem that a worker digs up from a neighbouring cell earns 1."""

    observation_space = gym.spaces.MultiBinary([SIDE, SIDE, 2])  # Workers, and gems.
    action_space = gym.spaces.MultiDiscrete(np.tile(BRANCHES, (SIDE, SIDE, 1)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        cells = [divmod(x, SIDE) for x in self.np_random.permutation(SIDE**2).tolist()]
        self.workers, self.gems, self.turn = cells[:WORKERS], set(cells[-GEMS:]), 0
        return self.observe()

    def step(self, action):
        before = len(self.gems)
        for index, cell in enumerate(self.workers):
            kind, *directions = action[cell]
            chosen = [kind] if kind == WAIT else [kind, 3 + 4 * (kind - 1) + directions[kind - 1]]
            if not self.mask[cell][chosen].all():
                raise ValueError(f"The action {action[cell]} is illegal in the cell {cell}.")
            target = self.neighbours(cell)[directions[kind - 1]]
            if kind == DIG:
                self.gems.discard(target)
            elif kind == WALK and target not in self.workers:
                self.workers[index] = target
        self.turn += 1
        observation, info = self.observe()
        return observation, before - len(self.gems), not self.gems, self.turn == TURNS, info

    def neighbours(self, cell):
        return list(map(tuple, (DIRECTIONS + cell).tolist()))

    def observe(self):
        board = np.zeros((SIDE, SIDE, 2), np.int8)
        self.mask = np.zeros((SIDE, SIDE, sum(BRANCHES)), bool)
        for cell in self.gems:
            board[cell][1] = 1
        for cell in self.workers:
            around, taken = self.neighbours(cell), {*self.workers, *self.gems}
            walk = [min(x) >= 0 and max(x) < SIDE and x not in taken for x in around]
            dig = [x in self.gems for x in around]
            board[cell][0], self.mask[cell] = 1, [True, any(walk), any(dig), *walk, *dig]
        return board, {"action_mask": self.mask}


def make_model():
    """Convolutions and a head for each cell: the model takes a board of any size."""
    board = keras.Input((None, None, 2), name="observation")
    mask = keras.Input((None, None, sum(BRANCHES)), dtype="bool", name="action_mask")
    cells = keras.layers.Conv2D(24, 7, padding="same", activation="relu")(board)
    cells = keras.layers.Dense(24, activation="relu")(cells)
    cell_head = tpd.MultiCategoricalHead(BRANCHES, optional_branches=True)
    out = tpd.PerUnitHead(cell_head, unit_axes=2)(cells, action_mask=mask)
    value = keras.layers.Dense(1)(keras.layers.GlobalAveragePooling2D()(cells))
    return keras.Model([board, mask], {**out, "value": value})


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    model = make_model()
    before = tpd.evaluate(model, Gems, episodes=100, deterministic=False)
    print(f"Before training, it earns a mean return of {before.mean():.2f} of {GEMS}")
    result = tpd.train(Gems, SETTINGS, model=model, run_id="grid", seed=0, force=True)["Gems"]
    after = tpd.evaluate(result.export_path, Gems, episodes=100, deterministic=False)
    print(f"The export earns a mean return of {after.mean():.2f}, with no illegal action")
