"""Small policy models of each kind that `PolicyModel` takes."""

import keras
import numpy as np
import tensorflow as tf

import tf_policy_dists as tpd

LIVELY = {"kernel_initializer": "glorot_uniform"}


def masked_functional():
    observation, mask = keras.Input((4,), name="observation"), keras.Input((3,), name="legal")
    features = keras.layers.Dense(5, "tanh")(observation)
    head = tpd.MultiCategoricalHead([3], **LIVELY)
    return keras.Model({"observation": observation, "legal": mask}, head(features, mask))


@keras.saving.register_keras_serializable("tests")
class MaskedSubclass(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden = keras.layers.Dense(5, "tanh")
        self.head = tpd.MultiCategoricalHead([3], **LIVELY)

    def call(self, inputs):
        return self.head(self.hidden(inputs["observation"]), action_mask=inputs["legal"])


@keras.saving.register_keras_serializable("tests")
class CompiledSubclass(MaskedSubclass):
    @tf.function(jit_compile=True)
    def features(self, observation):
        return self.hidden(observation)

    def call(self, inputs):
        return self.head(self.features(inputs["observation"]), action_mask=inputs["legal"])


def masked_batch(rows):
    """Inputs for the three models above. Action 1 is forbidden in every other row."""
    legal = np.ones((rows, 3), np.float32)
    legal[::2, 1] = 0
    observation = np.random.default_rng(0).normal(size=(rows, 4)).astype(np.float32)
    return {"observation": observation, "legal": legal}


def masked_log_probs(model, batch):
    """The log-prob of each action under one of those models, in NumPy."""
    hidden_kernel, hidden_bias, kernel, bias = (w.numpy() for w in model.trainable_weights)
    logits = np.tanh(batch["observation"] @ hidden_kernel + hidden_bias) @ kernel + bias
    logits = np.where(batch["legal"], logits.astype(np.float64), -np.inf)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def two_heads(arrange=dict, dependent=False):
    """A unit Gaussian "aim" around the observation, and a "move" whose logits are 0 and 1."""
    observation = keras.Input((2,), name="observation")
    aim = tpd.GaussianHead(2, condition_sigma=False, project=False, name="aim")(observation)
    constant = keras.initializers.Constant([0.0, 1.0])
    move = tpd.MultiCategoricalHead(
        [2], kernel_initializer="identity" if dependent else "zeros", bias_initializer=constant
    )(aim["sample"] if dependent else observation)
    outputs = {"move": move, "aim": aim}
    return keras.Model(observation, outputs if arrange is dict else list(outputs.values()))


def counter():
    """Counts its steps in `h`, and acts with that count."""
    observation, count = keras.Input((1,), name="observation"), keras.Input((1,), name="h")
    action = tpd.DeterministicHead(1, project=False)(count + 0 * observation)
    return keras.Model([observation, count], {**action, "new_h": count + 1})
