"""Counters that give every unseeded call a seed of its own, however the call is made."""

import uuid

import tensorflow as tf

# An odd number, so that no two replicas share a seed.
_REPLICA_STRIDE = 0x5851F42D4C957F2D


def counter_state(start: int | tf.Tensor) -> tf.Tensor:
    """The initial value of a counter: the state of a Philox generator, int64 [3]."""
    return tf.stack([tf.convert_to_tensor(start, tf.int64), 0, 0])


def next_seed(counter: tf.Variable) -> tf.Tensor:
    """Advances `counter`, and returns an int64 that no other call or replica gets from it."""
    if tf.distribute.in_cross_replica_context():
        counter = tf.distribute.get_strategy().experimental_local_results(counter)[0]
    return _read_and_advance(counter.handle)


def fresh_seed() -> tf.Tensor:
    """An int64 that differs on every call, for a caller that has no counter.

    The sequence of these seeds follows TensorFlow's global seed.
    """

    def random_int64() -> tf.Tensor:
        return tf.random.uniform((), 0, tf.int64.max, tf.int64)

    if tf.executing_eagerly() or not tf.compat.v1.executing_eagerly_outside_functions():
        return _for_this_replica(random_int64())
    # XLA's random ops ignore the global seed. So each draw in a traced function gets a counter,
    # whose start follows the global seed. It can't be a variable, which `tf.function` forbids.
    with tf.init_scope():
        counter = SeedState(random_int64())
    return _read_and_advance(counter.handle_in_graph())


class SeedState(tf.saved_model.experimental.TrackableResource):
    """The state of a counter, which gets a random value at each load of a SavedModel that holds it.

    A variable would be restored instead, and every load would replay the same draws. If a saved
    function uses a state that the saved object doesn't hold, TensorFlow refuses to save it.
    """

    def __init__(self, start: int | tf.Tensor) -> None:
        super().__init__()
        tf.raw_ops.AssignVariableOp(resource=self.resource_handle, value=counter_state(start))

    def handle_in_graph(self) -> tf.Tensor:
        """The state's handle, for the graph that is being traced, which then keeps it alive."""
        tf.compat.v1.add_to_collection("tf_policy_dists", self)
        return self.resource_handle

    def read_in_graph(self) -> tf.Tensor:
        """The count, an int64."""
        state = tf.raw_ops.ReadVariableOp(resource=self.handle_in_graph(), dtype=tf.int64)
        return tf.ensure_shape(state, [3])[0]

    def _create_resource(self) -> tf.Tensor:
        # TensorFlow's refusal quotes this name, so the name gives the cause and the remedies.
        name = f"a draw has no seed: give it one, or use tpd.export_saved_model ({uuid.uuid4()})"
        return tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[3], shared_name=name)

    def _initialize(self) -> None:
        from_the_system = tf.raw_ops.NonDeterministicInts(shape=[3], dtype=tf.int64)
        tf.raw_ops.AssignVariableOp(resource=self.resource_handle, value=from_the_system)

    def _destroy_resource(self) -> None:
        tf.raw_ops.DestroyResourceOp(resource=self.resource_handle)


def _read_and_advance(counter_handle: tf.Tensor) -> tf.Tensor:
    # One op reads and advances the counter under its lock, so threads never see the same value.
    # `tf.vectorized_map` also repeats this op for each element, unlike a plain read.
    state = tf.raw_ops.RngReadAndSkip(
        resource=counter_handle, alg=tf.random.Algorithm.PHILOX.value, delta=1
    )
    return _for_this_replica(state[0])


def _for_this_replica(seed: tf.Tensor) -> tf.Tensor:
    """Offsets `seed`, because `tf.distribute` replicas hold equal copies of a counter."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return seed
    return seed + tf.cast(context.replica_id_in_sync_group, tf.int64) * _REPLICA_STRIDE
