"""Draws without a seed, under rematerialisation and in SavedModels that others write."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_policy_dists as tpd
from tests.checks import assert_close, value_and_gradient

PARAMS = np.float32([[0.5, -1.0]] * 3)


def head_draw(**arguments):
    head = tpd.GaussianHead(1, reparameterize=True, project=False)
    head.build(PARAMS.shape)
    return lambda x: head(x, **arguments)["sample"]


def bare_draw(**arguments):
    return lambda x: tpd.Gaussian.from_params(x, reparameterize=True).sample(**arguments)


@pytest.mark.parametrize("make", [head_draw, bare_draw])
@pytest.mark.parametrize("traced", [None, "inside", "outside"])
def test_a_draw_that_would_be_made_twice_is_refused(make, traced):
    draw = keras.remat(tf.function(make()) if traced == "inside" else make())

    def gradient():
        return value_and_gradient(draw, PARAMS)

    with pytest.raises(ValueError, match="layers before the head"):
        (tf.function(gradient) if traced == "outside" else gradient)()


@pytest.mark.parametrize("make", [head_draw, bare_draw])
def test_a_seeded_draw_can_be_rematerialised(make):
    sample, gradient = value_and_gradient(keras.remat(make(seed=3)), PARAMS)
    assert_close(gradient, np.hstack([np.ones([3, 1]), sample - 0.5]))


def test_rematerialising_is_harmless_without_noise():
    head = tpd.DeterministicHead(2, project=False)
    assert_close(value_and_gradient(keras.remat(lambda x: head(x)["sample"]), PARAMS)[1], 1)


def test_a_head_made_in_a_remat_scope_has_the_gradient_of_the_draw_that_it_returned():
    with keras.RematScope():
        draw = head_draw()
    sample, gradient = value_and_gradient(draw, PARAMS)
    assert_close(gradient, np.hstack([np.ones([3, 1]), sample - 0.5]))


def test_a_traced_function_may_build_its_model_in_an_init_scope():
    model = keras.Sequential([tpd.GaussianHead(1)])

    @tf.function(autograph=False)
    def draw():
        with tf.init_scope():
            model(tf.zeros([1, 2]))
        return model(tf.zeros([1, 2]))["sample"]

    assert draw() != draw()


def save_with_keras(model, path):
    model.export(path, verbose=False)


def save_with_tensorflow(model, path):
    module = tf.Module()
    module.model, module.serve = model, tf.function(model, [tf.TensorSpec([None, 2])])
    module.head_state = model.variables
    module.serve(PARAMS)
    tf.saved_model.save(module, path, module.serve)


@pytest.mark.slow
@pytest.mark.parametrize("save", [save_with_keras, save_with_tensorflow])
def test_each_load_of_a_saved_model_draws_its_own_noise(save, tmp_path):
    def make_model():
        keras.utils.set_random_seed(0)
        return keras.Sequential([keras.Input((2,)), tpd.GaussianHead(1)])

    model = make_model()
    save(model, str(tmp_path))
    live, draws = model(PARAMS)["sample"], []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        loaded = tf.saved_model.load(tmp_path)
        for serve in (loaded.serve, loaded.signatures["serving_default"]):
            draws += [serve(tf.constant(PARAMS))["sample"].numpy().tobytes() for _ in range(2)]
    assert len(set(draws)) == 8
    if save is save_with_keras:
        assert np.array_equal(make_model()(PARAMS)["sample"], live)


@pytest.mark.parametrize("save", [save_with_keras, save_with_tensorflow])
def test_a_bare_draw_that_every_load_would_replay_is_refused(save, tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(bare_draw(), (1,))])
    with pytest.raises(AssertionError, match="a draw has no seed: give it one, or use"):
        save(model, str(tmp_path))


@pytest.mark.slow
def test_a_saved_head_loads_under_a_strategy(tmp_path):
    save_with_keras(keras.Sequential([keras.Input((2,)), tpd.GaussianHead(1)]), str(tmp_path))
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        loaded = tf.saved_model.load(tmp_path)
    assert loaded.serve(PARAMS)["sample"].shape == (3, 1)


def test_saving_a_heads_variables_without_the_head_is_refused(tmp_path):
    model, module = keras.Sequential([keras.Input((2,)), tpd.GaussianHead(1)]), tf.Module()
    module.state = [variable.value for variable in model.variables]
    module.serve = tf.function(lambda x: model(x)["sample"], [tf.TensorSpec([None, 2])])
    with pytest.raises(AssertionError, match="a draw has no seed"):
        tf.saved_model.save(module, str(tmp_path))
