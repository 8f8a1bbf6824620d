"""Learns short round trips through random cities, with a pointer and a policy gradient.

    python examples/routing.py

The policy points at the next city, one step at a time. It trains on maps of 20 cities, and the
same weights then plan for 50.
"""

import keras
import numpy as np
import tensorflow as tf

import tf_policy_dists as tpd

CITIES, UPDATES, MAPS, TOURS_PER_MAP, FEATURES, WIDTH = 20, 400, 16, 8, 7, 32


def distances_between(cities):
    return tf.norm(cities[:, :, None] - cities[:, None], axis=-1)


def describe(distances, current, is_open):
    """Features [B, N, FEATURES] of each city. Their units make maps of any size look alike."""
    size = tf.cast(tf.shape(distances)[1], tf.float32)
    left = tf.cast(is_open, tf.float32)
    count = tf.reduce_sum(left, -1, keepdims=True)
    from_here, from_home = tf.gather(distances, current, batch_dims=1), distances[:, 0]
    nearest = tf.reduce_min(tf.where(is_open, from_here, 2.0), -1, keepdims=True)
    is_other = is_open[:, None] & (distances > 0)
    isolation = tf.reduce_min(tf.where(is_other, distances, 0.5), -1)
    remoteness = tf.reduce_sum(distances * left[:, None], -1) / count

    def change(values):
        return values - tf.gather(values, current, batch_dims=1)[:, None]

    local = [from_here, from_here - nearest, isolation, change(remoteness), change(from_home)]
    overall = [from_home, tf.zeros_like(left) + count / size]
    return tf.stack([*(each * tf.sqrt(size) for each in local), *overall], -1)


def make_policy():
    features = keras.Input((None, FEATURES), name="features")
    is_open = keras.Input((None,), dtype="bool", name="action_mask")
    candidates = keras.layers.Dense(WIDTH, "relu")(features)
    candidates = keras.layers.Dense(WIDTH, "relu")(candidates)
    query = keras.layers.GlobalAveragePooling1D()(candidates, mask=is_open)
    out = tpd.PointerHead()([query, candidates], action_mask=is_open)
    return tpd.PolicyModel(keras.Model({"features": features, "action_mask": is_open}, out))


def travel(choose, distances):
    """Tours from city 0. Gives their lengths [B], and the inputs and action of every step."""
    maps, size = distances.shape[:2]

    def step(last, _):
        current = last["action"][:, 0]
        is_open = last["action_mask"] & (tf.range(size, dtype=tf.int64) != current[:, None])
        inputs = {"features": describe(distances, current, is_open), "action_mask": is_open}
        return inputs | {"action": choose(inputs)}

    start = {
        "features": tf.zeros([maps, size, FEATURES]),
        "action_mask": tf.ones([maps, size], tf.bool),
        "action": tf.zeros([maps, 1], tf.int64),
    }
    steps = tf.scan(step, tf.range(size - 1), start)
    tour = tf.pad(tf.transpose(steps["action"][..., 0]), [[0, 0], [1, 1]])
    legs = tf.gather_nd(distances, tf.stack([tour[:, :-1], tour[:, 1:]], -1), batch_dims=1)
    return tf.reduce_sum(legs, -1), steps


def train(policy, updates=UPDATES):
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, updates))

    @tf.function(jit_compile=True)
    def update(cities):
        distances = tf.repeat(distances_between(cities), TOURS_PER_MAP, 0)
        lengths, steps = travel(lambda inputs: policy(inputs)["sample"], distances)
        # Each tour is judged against the other tours of its map, so no critic is needed.
        lengths = tf.reshape(lengths, [MAPS, TOURS_PER_MAP])
        advantages = tf.reshape(tf.reduce_mean(lengths, -1, keepdims=True) - lengths, [-1])
        rows = {name: tf.reshape(x, [-1, *x.shape[2:]]) for name, x in steps.items()}
        actions = rows.pop("action")
        with tf.GradientTape() as tape:
            log_probs = tf.reshape(policy.distribution(rows).log_prob(actions), [CITIES - 1, -1])
            loss = -tf.reduce_mean(advantages * tf.reduce_sum(log_probs, 0))
        optimizer.apply(tape.gradient(loss, policy.trainable_weights), policy.trainable_weights)

    for _ in range(updates):
        update(np.random.rand(MAPS, CITIES, 2).astype(np.float32))


def nearest_neighbour(inputs):
    from_here = tf.where(inputs["action_mask"], inputs["features"][..., 0], np.inf)
    return tf.argmin(from_here, -1)[:, None]


def mean_lengths(policy, size, maps=500):
    """The mean length of the policy's greedy tours on new maps, and of nearest-neighbour's."""
    distances = distances_between(np.random.default_rng(size).random((maps, size, 2), np.float32))
    planners = (lambda inputs: policy(inputs, deterministic=True)["sample"], nearest_neighbour)
    return [float(tf.reduce_mean(travel(choose, distances)[0])) for choose in planners]


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    policy = make_policy()
    train(policy)
    for size in (20, 50):
        ours, theirs = mean_lengths(policy, size)
        print(f"{size} cities: the pointer's tours {ours:.2f}, nearest-neighbour's {theirs:.2f}")
