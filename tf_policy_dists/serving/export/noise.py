"""The noise sources of exported graphs."""

import tensorflow as tf

from tf_policy_dists.distributions.random.noise import Noise
from tf_policy_dists.distributions.random.runtime_noise import StatefulNoise


def request_noise() -> Noise:
    """Returns noise that differs for each load of a SavedModel, and for each request."""
    return StatefulNoise()


def runtime_uniforms(batch_size: tf.Tensor, width: int) -> tf.Tensor:
    """Returns [batch_size, width] uniforms from the one random op that both converters take."""
    return tf.raw_ops.RandomUniform(shape=[batch_size, width], dtype=tf.float32, seed=0, seed2=0)
