"""A head's random state, for calls that give no seed."""

import random

import keras
import tensorflow as tf

from tf_policy_dists.distributions.random.counter import SeedState, counter_state, next_seed
from tf_policy_dists.distributions.random.noise import Noise, SeededNoise, UnseededNoise


class CallCounter(keras.random.SeedGenerator):
    """A `SeedGenerator` whose `next` is safe under threads, and returns one int64.

    Keras's own reads its state and then writes it, so concurrent calls can get the same seed.
    As with any `SeedGenerator`, the start follows `keras.utils.set_random_seed`, and the state is
    among a layer's `variables` but is not a saved weight.

    Attributes:
        load_offset: Added to each seed in a graph. It is 0, until a SavedModel of that graph is
            loaded: Keras's `model.export` stores the state, and each load must draw differently.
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
        with tf.init_scope():
            self.load_offset = SeedState(0)

    @property
    def is_stateless(self) -> bool:
        """Whether Keras has swapped the state for a tensor, as in `stateless_call` or a build."""
        return not isinstance(self.state.value, tf.Variable)

    def next(self, ordered: bool = True) -> tf.Tensor:
        state = self.state.value
        if self.is_stateless:  # Keras returns the updated state to the caller.
            self.state.assign(state + counter_state(1))
            return state[0]
        # Replicas go without the offset, which lives on one device only.
        replicas = tf.distribute.get_replica_context()
        is_replica = replicas is not None and replicas.num_replicas_in_sync > 1
        if tf.executing_eagerly() or not tf.inside_function() or is_replica:
            return next_seed(state)
        return next_seed(state) + self.load_offset.read_in_graph()


class CountedNoise(Noise):
    """The noise of one call without a seed. It advances `counter` only if something is drawn.

    Args:
        draws_action: False if the noise only estimates an entropy, for which any draw will do.
    """

    def __init__(self, counter: CallCounter, draws_action: bool) -> None:
        self._counter = counter
        self._draws_action = draws_action
        self._source: Noise | None = None

    def uniform(self, like: tf.Tensor, width: int) -> tf.Tensor:
        if self._source is None:
            # A stateless call draws the same again from the same state, as a seeded one does.
            is_unrepeatable = self._draws_action and not self._counter.is_stateless
            self._source = (UnseededNoise if is_unrepeatable else SeededNoise)(self._counter.next())
        return self._source.uniform(like, width)
