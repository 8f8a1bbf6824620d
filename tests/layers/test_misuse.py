"""Ways of using Keras that can't work with a head raise an error."""

import keras
import numpy as np
import pytest

import tf_policy_dists as tpd


def small_model():
    return keras.Sequential([keras.Input((4,)), tpd.GaussianHead(2)])


def test_another_backend_is_refused(monkeypatch):
    monkeypatch.setattr(keras.config, "backend", lambda: "jax")
    with pytest.raises(RuntimeError, match="KERAS_BACKEND=tensorflow"):
        tpd.GaussianHead(2)


def test_time_distributed_refuses_a_heads_dict():
    head, steps = tpd.GaussianHead(2), np.ones((2, 3, 4), np.float32)
    for layer, inputs in [(head, keras.Input((3, 4))), (head, steps), (small_model(), steps)]:
        with pytest.raises((KeyError, ValueError), match="TimeDistributed"):
            keras.layers.TimeDistributed(layer)(inputs)


def test_time_distributed_takes_a_model_that_returns_one_output_of_a_head():
    observation = keras.Input((4,))
    model = keras.Model(observation, tpd.GaussianHead(2)(observation)["sample"])
    assert keras.layers.TimeDistributed(model)(np.ones((5, 3, 4), np.float32)).shape == (5, 3, 2)


def test_spectral_normalization_belongs_on_a_dense_layer():
    with pytest.raises(ValueError, match="SpectralNormalization"):
        keras.layers.SpectralNormalization(tpd.GaussianHead(2))(np.ones((1, 4), np.float32))


def test_a_head_is_not_a_recurrent_layer():
    with pytest.raises(TypeError, match="Put the head after the recurrent layer"):
        keras.layers.Bidirectional(tpd.GaussianHead(2))


@pytest.mark.parametrize("loss", [None, "mse"])
def test_a_plain_fit_cannot_compare_a_heads_dict_with_actions(loss):
    model = small_model()
    model.compile("adam", loss)
    with pytest.raises((KeyError, ValueError), match="loss"):
        model.fit(np.ones((2, 4)), np.ones((2, 2)), verbose=0)


def test_a_plain_fit_with_a_loss_for_one_output_works():
    model = small_model()
    model.compile("sgd", {"params": "mse"})
    history = model.fit(np.ones((2, 4)), {"params": np.ones((2, 4))}, epochs=2, verbose=0).history
    assert history["loss"][1] < history["loss"][0]
