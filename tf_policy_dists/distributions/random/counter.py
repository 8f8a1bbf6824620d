"""Counters that give every unseeded call a seed of its own, however the call is made."""

from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from tf_policy_dists.distributions.random.callers import is_being_saved

# An odd number, so that no two replicas share a seed.
_REPLICA_STRIDE = 0x5851F42D4C957F2D


def counter_state(start: int | tf.Tensor) -> tf.Tensor:
    """The initial value of a variable for `next_seed`: the int64 state of a Philox generator."""
    return tf.stack([tf.convert_to_tensor(start, tf.int64), 0, 0])


def next_seed(counter: tf.Variable) -> tf.Tensor:
    """Advances `counter`, and returns an int64 that no other call or replica gets from it.

    One op reads and advances the counter under the variable's lock, so threads never see the same
    value. `tf.vectorized_map` also repeats that op for each element, unlike a plain read.
    """
    if is_being_saved():
        return _seed_for_each_load()
    if tf.distribute.in_cross_replica_context():
        counter = tf.distribute.get_strategy().experimental_local_results(counter)[0]
    state = tf.raw_ops.RngReadAndSkip(
        resource=counter.handle, alg=tf.random.Algorithm.PHILOX.value, delta=1
    )
    return _for_this_replica(state[0])


def fresh_seed() -> tf.Tensor:
    """An int64 that differs on every call, for a caller that has no counter.

    The sequence of these seeds follows TensorFlow's global seed.
    """

    def random_int64() -> tf.Tensor:
        return tf.random.uniform((), 0, tf.int64.max, tf.int64)

    if is_being_saved():
        return _seed_for_each_load()
    if tf.executing_eagerly() or not tf.compat.v1.executing_eagerly_outside_functions():
        return _for_this_replica(random_int64())
    # XLA's random ops ignore the global seed. So each draw in a traced function gets a counter,
    # and the counter's start follows the global seed.
    with tf.init_scope():
        start = counter_state(random_int64())
    # `tf.function` forbids new variables, but only on the thread that is tracing.
    with ThreadPoolExecutor(1) as pool:
        counter = pool.submit(tf.Variable, start, trainable=False, name="unseeded_draws").result()
    tf.compat.v1.add_to_collection("tf_policy_dists", counter)  # The graph keeps it alive.
    return next_seed(counter)


def _seed_for_each_load() -> tf.Tensor:
    """A seed for a SavedModel, where a stored counter would replay its draws after every load."""
    # With both of its seeds 0, the op is seeded by the operating system.
    low, high = tf.constant(0, tf.int64), tf.constant(tf.int64.max, tf.int64)
    shape = tf.constant([], tf.int32)
    return tf.raw_ops.RandomUniformInt(shape=shape, minval=low, maxval=high, seed=0, seed2=0)


def _for_this_replica(seed: tf.Tensor) -> tf.Tensor:
    """Offsets `seed`, because `tf.distribute` replicas hold equal copies of a counter."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return seed
    return seed + tf.cast(context.replica_id_in_sync_group, tf.int64) * _REPLICA_STRIDE
