"""Clones a path round an obstacle from demonstrations that pass it on both sides.

Three in five demonstrations go left. Each policy plans a chunk of 8 moves from its position, makes
some of them, and plans again. A Gaussian averages the two sides, and drives into the obstacle. A
mixture, or bins, keep the sides apart. Run it with `python examples/obstacle.py`.
"""

import keras
import numpy as np
from gymnasium import spaces

import tf_policy_dists as tpd

STEPS, CHUNK, TOP_SPEED = 16, 8, 0.25
RADIUS, GOAL = 0.55, np.array([1.0, 0.0])  # The obstacle is a disc round the origin.
CHUNKS = spaces.Box(-TOP_SPEED, TOP_SPEED, (CHUNK, 2))
HEADS = {
    "Gaussian": lambda: tpd.head_for_space(CHUNKS, "gaussian"),
    "mixture": lambda: tpd.head_for_space(CHUNKS, "mixture", components=4),
    "mixture per step": lambda: tpd.PerUnitHead(
        tpd.MixtureGaussianHead(2, 4, tanh_squash=True, low=-TOP_SPEED, high=TOP_SPEED)
    ),
    "bins per step": lambda: tpd.PerUnitHead(tpd.BinnedHead(2, 31, -TOP_SPEED, TOP_SPEED)),
}


def starts(random, count):
    return np.column_stack([np.full(count, -1.0), random.uniform(-0.05, 0.05, count)])


def demonstrations(random, count=1500):
    """Positions [N, 2], and the chunk of moves [N, CHUNK, 2] that followed each."""
    path = [starts(random, count)]
    height = random.choice([-1, 1], count, p=[0.4, 0.6]) * random.uniform(0.8, 0.95, count)
    for step in range(1, STEPS + CHUNK):
        x = min(2 * step / STEPS - 1, 1)
        on_arc = np.column_stack([np.full(count, x), height * np.cos(np.pi * x / 2)])
        move = on_arc - path[-1] + random.normal(scale=0.01, size=(count, 2))
        path.append(path[-1] + move.clip(-TOP_SPEED, TOP_SPEED))
    moves = np.diff(np.stack(path, 1), axis=1)
    chunks = [moves[:, step : step + CHUNK] for step in range(STEPS)]
    return np.concatenate(path[:STEPS]), np.concatenate(chunks)


def clone(head, positions, chunks):
    position = keras.Input((2,))
    features = keras.layers.Dense(64, "relu")(position)
    if isinstance(head, tpd.PerUnitHead):  # It needs features for each step, [B, CHUNK, F].
        features = keras.layers.Reshape((CHUNK, 32))(
            keras.layers.Dense(CHUNK * 32, "relu")(features)
        )
    else:
        features = keras.layers.Dense(64, "relu")(features)
    policy = tpd.PolicyModel(keras.Model(position, head(features)))
    learning_rate = keras.optimizers.schedules.CosineDecay(0.01, decay_steps=1500)
    policy.compile(keras.optimizers.Adam(learning_rate), steps_per_execution=25)
    policy.fit(positions, chunks, batch_size=192, epochs=12, verbose=0)
    return policy


def success_rate(policy, random, moves_per_plan, deterministic, count=500):
    """The share of runs that end near the goal without touching the obstacle."""
    position, has_crashed = starts(random, count), np.zeros(count, bool)
    for _ in range(STEPS // moves_per_plan):
        chunk = policy.act(position, deterministic=deterministic)
        for step in range(moves_per_plan):
            position = position + chunk[:, step]
            has_crashed |= np.linalg.norm(position, axis=1) < RADIUS
    return np.mean(~has_crashed & (np.linalg.norm(position - GOAL, axis=1) < 0.2))


def main(seed=0):
    keras.utils.set_random_seed(seed)
    random = np.random.default_rng(seed)
    data = demonstrations(random)
    print("Runs that get round the obstacle, with 4 moves or 1 for each plan:")
    print(f"{'':16}  greedy, 4  sampled, 4   greedy, 1  sampled, 1")
    for name, make_head in HEADS.items():
        policy = clone(make_head(), *data)
        rates = [
            success_rate(policy, random, n, greedy) for n in (4, 1) for greedy in (True, False)
        ]
        print(f"{name:15}" + "".join(f"{rate:12.0%}" for rate in rates))


if __name__ == "__main__":
    main()
