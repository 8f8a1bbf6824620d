"""A head's random state, for calls that give no seed."""

import random

import keras
import tensorflow as tf

from tf_policy_dists.distributions.random.counter import counter_state, next_seed
from tf_policy_dists.distributions.random.noise import Noise, SeededNoise, UnseededNoise


class CallCounter(keras.random.SeedGenerator):
    """A `SeedGenerator` whose `next` is safe under threads, and returns one int64.

    Keras's own reads its state and then writes it, so concurrent calls can get the same seed.
    As with any `SeedGenerator`, the start follows `keras.utils.set_random_seed`, and the state is
    among a layer's `variables` but is not a saved weight.
    """

    def __init__(self) -> None:
        seed = random.randint(1, 10**9)
        super().__init__(seed)
        # Spreading the starts over 63 bits keeps the counts of different heads from overlapping.
        start = random.Random(seed).getrandbits(63)
        self.state = keras.Variable(
            lambda shape, dtype: counter_state(start),
            shape=(3,),
            dtype="int64",
            trainable=False,
            aggregation="none",
            name="seed_generator_state",
        )

    def next(self, ordered: bool = True) -> tf.Tensor:
        state = self.state.value
        if isinstance(state, tf.Variable):
            return next_seed(state)
        # In `stateless_call` the state is a tensor, and Keras returns its update to the caller.
        self.state.assign(state + counter_state(1))
        return state[0]


class RestartOnLoad(tf.saved_model.experimental.TrackableResource):
    """Gives a head's counter a random start whenever a SavedModel that holds the head is loaded.

    Keras's `model.export` and `tf.saved_model.save` store the counter, so every load would replay
    the same draws. A SavedModel runs each resource's `_initialize` after it restores variables.
    """

    def __init__(self, counter: CallCounter) -> None:
        super().__init__()
        self._counter = counter

    def _create_resource(self) -> tf.Tensor:
        # TensorFlow wants a handle, though the state lives in the counter's variable.
        return tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name="unused")

    def _initialize(self) -> None:
        # With both of its seeds 0, the op is seeded by the operating system.
        low, high = tf.constant(0, tf.int64), tf.constant(tf.int64.max, tf.int64)
        shape = tf.constant([], tf.int32)
        start = tf.raw_ops.RandomUniformInt(shape=shape, minval=low, maxval=high, seed=0, seed2=0)
        self._counter.state.assign(counter_state(start))


class CountedNoise(Noise):
    """The noise of one call without a seed. It advances `counter` only if something is drawn.

    Args:
        draws_action: False if the noise only estimates an entropy, for which any draw will do.
    """

    def __init__(self, counter: CallCounter, draws_action: bool) -> None:
        self._counter = counter
        self._make_source = UnseededNoise if draws_action else SeededNoise
        self._source: Noise | None = None

    def uniform(self, like: tf.Tensor, width: int) -> tf.Tensor:
        if self._source is None:
            self._source = self._make_source(self._counter.next())
        return self._source.uniform(like, width)
