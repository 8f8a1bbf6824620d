"""New runs get the latest networks, and stored runs keep theirs."""

import json
import shutil

import keras
import numpy as np
import pytest
from gymnasium import spaces
from scipy import special

import tf_policy_dists as tpd
from tests.training.networks.scenes import CAMERA, Board, Stock, camera_scene, stock_model
from tests.training.toy_tasks import STORED_RUNS, saved
from tf_policy_dists.training.checkpoints.architecture import layer_differences

pytestmark = pytest.mark.slow


def board_rows():
    rows = [Board().reset(seed=seed)[0] for seed in range(6)]
    return {"observation": {key: np.stack([row[key] for row in rows]) for key in rows[0]}}


def camera_rows(shape=CAMERA):
    images = np.random.default_rng(0).random((6, *shape[1:], shape[0]), np.float32)
    return {"observation": images, "action_mask": np.ones((6, 2), np.float32)}


STORED = [
    ("designs_v2", "board", Board, board_rows),
    ("designs_v2", "unity", camera_scene, camera_rows),
    ("designs_v3", "board", Board, board_rows),
    ("designs_v3", "unity", camera_scene, camera_rows),
]


@pytest.mark.parametrize(("stored", "run_id", "make_env", "make_rows"), STORED)
def test_a_stored_run_keeps_its_networks(train, stored, run_id, make_env, make_rows):
    shutil.copytree(STORED_RUNS / stored, "results")
    header, state = saved(f"results/{run_id}")
    (file,) = (STORED_RUNS / stored / run_id).glob("*/checkpoints/*/policy.keras")
    rows = make_rows()
    expected = keras.saving.load_model(file)(rows)["params"]
    assert np.ptp(expected, axis=0).min() > 1e-4

    settings = STORED_RUNS / stored / run_id / "configuration.yaml"
    # Neither run is long enough for an update.
    started = train(make_env(), settings, run_id="new", initialize_from=run_id, max_steps=1)
    resumed = train(make_env(), run_id=run_id, resume=True, max_steps=header["steps"] + 1)
    for result in (started, resumed):
        np.testing.assert_allclose(result.model(rows)["params"], expected, atol=1e-6)
    after, fresh = saved(f"results/{run_id}")[1], saved("results/new")[1]
    for name, array in state.items():
        if name.startswith("replay/"):  # The full buffer has dropped its oldest step for a new one.
            np.testing.assert_array_equal(after[name][:-1], array[1:])
        else:
            np.testing.assert_array_equal(after[name], array)
            assert fresh[name].shape == array.shape


STOCK = {"day": np.float32([[1]]), "stock": np.float32([[0, 1, 9]])}


def test_a_mask_that_a_model_computes_sees_raw_observations(train, notices):
    hyper = {"batch_size": 16, "buffer_size": 16, "num_epoch": 1}
    behavior = {"max_steps": 16, "jit_compile": False, "hyperparameters": hyper}
    model = train(Stock, {"default_settings": behavior}, model=stock_model()).model
    assert (np.exp(model(STOCK)["log_probs"]) > 0).tolist() == [[False, True, True]]
    assert "behind a normaliser of ['day']." in notices.text


def test_a_stored_run_keeps_the_normaliser_before_its_mask_and_is_told(train, notices):
    shutil.copytree(STORED_RUNS / "designs_v3", "results")
    (file,) = (STORED_RUNS / "designs_v3/stock").glob("*/checkpoints/*/policy.keras")
    expected = keras.saving.load_model(file)(STOCK)
    model = train(Stock, model=stock_model(), run_id="stock", resume=True, max_steps=17).model
    for key in ("params", "log_probs"):
        np.testing.assert_array_equal(model(STOCK)[key], expected[key])
    assert "computes a mask from ['stock']" in notices.text


def test_a_stored_network_with_keras_swish_fits_the_one_with_ours():
    x, silu = keras.Input((2,)), keras.saving.get_registered_object("tf_policy_dists>silu")
    old = keras.Model(x, keras.layers.Activation("swish")(keras.ops.swish(x)))
    new = keras.Model(x, keras.layers.Activation(silu)(keras.layers.Activation(silu)(x)))
    config = keras.saving.serialize_keras_object(old)
    assert not list(layer_differences(json.loads(json.dumps(config)), new))


def untrained(train, env, **network):
    behavior = {"max_steps": 1, "jit_compile": False, "network_settings": network}
    return train(env, {"default_settings": behavior}, seed=0).model


def test_a_multi_discrete_observation_is_as_wide_as_the_sum_of_its_sizes(train):
    sizes, start = np.array([[2000, 2, 3], [2, 3, 2]]), np.array([[-5, 0, 1], [0, 0, 7]])

    class Wide(Board):
        observation_space = spaces.MultiDiscrete(sizes, start=start)

        def observe(self):
            return start

    model = untrained(train, Wide, num_layers=0)
    assert model.trainable_weights[0].shape == (sizes.sum(), 2)
    # Every value of every entry has a feature of its own.
    rows = np.stack([start + np.minimum(value, sizes - 1) for value in range(2000)])
    features = keras.Model(model.inputs[0], model.layers[-1].input)(rows).numpy()
    assert (features.sum(1) == sizes.size).all()
    assert np.isin(features, [0, 1]).all()
    assert features.any(0).all()


def test_codes_and_choices_reach_every_format_as_the_model_reads_them(train):
    behavior = {"jit_compile": False, "hyperparameters": {"batch_size": 8, "buffer_size": 8}}
    result = train(Board, {"default_settings": behavior}, max_steps=16, export_dir="exports")
    rows = board_rows()
    expected = special.log_softmax(result.model(rows)["params"], 1).max(1)
    assert np.ptp(expected) > 1e-3
    converted = [
        tpd.export_litert(result.model, "a.tflite"),
        tpd.export_onnx(result.model, "a.onnx"),
    ]
    for path in (result.export_path, *converted):
        found = tpd.load_policy(path).run(rows["observation"], deterministic=True)[
            "total_log_probs"
        ]
        np.testing.assert_allclose(found[:, 0], expected, atol=1e-5)


def convolved(image, kernel, bias, stride):
    windows = np.lib.stride_tricks.sliding_window_view(image, kernel.shape[:2], (1, 2))
    return np.einsum("bhwcij,ijco->bhwo", windows[:, ::stride, ::stride], kernel) + bias


def test_a_unity_run_computes_what_ml_agents_simple_encoder_does(train):
    """Two leaky convolutions, a leaky dense layer, and one hidden layer even for num_layers 0."""
    model = untrained(train, camera_scene((3, 24, 24)), hidden_units=5, num_layers=0)
    rows = camera_rows((3, 24, 24))
    first, second, closing, hidden, head = zip(*[iter(model.get_weights())] * 2, strict=True)

    def leaky(x):
        return np.maximum(x, 0.01 * x)

    x = leaky(convolved(leaky(convolved(rows["observation"], *first, 4)), *second, 2))
    x = leaky(x.reshape(len(x), -1) @ closing[0] + closing[1]) @ hidden[0] + hidden[1]
    expected = (x * special.expit(x)) @ head[0] + head[1]
    np.testing.assert_allclose(model(rows)["params"], expected, rtol=1e-3, atol=1e-7)


# The features before the closing layer, by ML-Agents' formulas for the sizes.
@pytest.mark.parametrize(
    ("encoder", "side", "features"),
    [
        ("resnet", 32, 3 * 3 * 32),
        ("nature_cnn", 36, 64),
        ("match3", 6, 2 * 2 * 144),
        ("fully_connected", 4, 16),
    ],
)
def test_each_encoder_of_a_unity_run_ends_in_a_dense_layer(train, encoder, side, features):
    scene = camera_scene((1, side, side))
    model = untrained(train, scene, hidden_units=5, num_layers=1, vis_encode_type=encoder)
    kernels = [weight.shape for weight in model.get_weights() if weight.ndim == 2]
    assert kernels == [(features, 5), (5, 5), (5, 2)]
