"""An export adjusts a copy of the model's layers, and never the layers themselves."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_policy_dists as tpd
from tf_policy_dists.model.inference import for_inference
from tf_policy_dists.model.policy_model import contract_of
from tf_policy_dists.serving.export.saved_model import check_exportable


class Memory(keras.layers.Layer):
    """Has no config, and holds its recurrent layer in a dict and through a bound method."""

    def __init__(self, recurrent, watch=lambda: None, force_training=False):
        super().__init__()
        self.parts, self.watch, self.force_training = {"rnn": recurrent}, watch, force_training
        self.step = self._step

    def _step(self, x):
        return self.parts["rnn"](x, training=self.force_training)

    def call(self, x):
        self.watch()
        return self.step(x)


def behind(layer):
    return keras.Sequential([keras.Input((2, 3)), layer, tpd.GaussianHead(1)])


@pytest.mark.slow
def test_the_model_is_unchanged_even_while_it_is_being_converted(tmp_path):
    gru, seen = keras.layers.GRU(2, dropout=0.2, dtype="mixed_bfloat16"), []
    model = behind(
        Memory(gru, lambda: seen.append((gru.unroll, gru.cell.dropout, gru.cell.compute_dtype)))
    )
    seen.clear()
    tpd.export_litert(model, tmp_path / "policy.tflite")
    assert set(seen) == {(False, 0.2, "bfloat16")}


@pytest.mark.slow
def test_the_copy_follows_the_models_weights():
    model = behind(keras.layers.SimpleRNN(2))
    copy = for_inference(contract_of(model), convertible=True).model
    assert copy.layers[0].unroll
    model.layers[0].cell.bias.assign([1.0, -2.0])
    x = np.ones((1, 2, 3), np.float32)
    np.testing.assert_allclose(copy(x)["params"], model(x)["params"], rtol=1e-5)


@pytest.mark.slow
def test_recurrent_dropout_that_is_forced_on_is_refused_and_not_dropped():
    model = behind(Memory(keras.layers.SimpleRNN(2, dropout=0.2), force_training=True))
    with pytest.raises(ValueError, match="changes a variable"):
        check_exportable(model)


def test_a_users_channels_first_convolution_keeps_its_axes():
    class Centered(keras.layers.Conv2D):
        def call(self, x):
            y = super().call(x)
            return y - keras.ops.mean(y, axis=1, keepdims=True)

    # Each of the two filters doubles its own channel, so the result is the channels' difference.
    layer = Centered(2, 1, data_format="channels_first")
    head = tpd.DeterministicHead(4, project=False)
    model = keras.Sequential([keras.Input((2, 1, 2)), layer, keras.layers.Flatten(), head])
    layer.kernel.assign(2 * np.eye(2)[None, None])
    try:
        action = tpd.PolicyModel(model).act([[[1, 2]], [[4, 7]]], deterministic=True)
    except tf.errors.OpError as error:  # Only some CPUs convolve channels first.
        pytest.skip(error.message)
    np.testing.assert_allclose(action, [-3, -5, 3, 5])
