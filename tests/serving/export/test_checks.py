"""A broken model is never published, and a sound one is, whatever inputs it needs."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.command_line import invoke
from tests.serving import models
from tests.serving.c_api import Session


def two_layers():
    head = tpd.MultiCategoricalHead([2], temperature=1.0)
    return keras.Sequential([keras.Input((2,)), layers.Dense(2, "relu"), head])


def overflow(model):
    for weight in model.trainable_weights:
        weight.assign(np.full(weight.shape, 1e30))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "spoil"),
    [
        *((x, lambda m: m.weights[0].assign([[0, 0], [np.nan, 0]])) for x in models.EXPORTERS),
        (".onnx", lambda m: m.weights[0].assign([[0, 0], [-np.inf, 0]])),
        (".tflite", lambda m: m.layers[-1].bias.assign([-np.inf, np.inf])),
        ("", overflow),
    ],
)
def test_a_broken_model_is_refused_and_nothing_is_written(tmp_path, suffix, spoil):
    model = two_layers()
    spoil(model)
    with pytest.raises(ValueError, match="is broken, so nothing was written"):
        models.EXPORTERS[suffix](model, tmp_path / f"policy{suffix}")
    assert not list(tmp_path.iterdir())


def test_a_model_that_gives_nan_from_finite_weights_is_refused(tmp_path):
    scale = layers.BatchNormalization()
    model = keras.Sequential([keras.Input((2,)), scale, tpd.GaussianHead(1)])
    scale.moving_variance.assign([-1.0, 1.0])
    with pytest.raises(ValueError, match=r"GaussianHead .* has no valid action for any input"):
        tpd.export_onnx(model, tmp_path / "policy.onnx")


@pytest.mark.slow
def test_a_sound_model_that_has_no_action_for_zeros_exports(tmp_path):
    x = keras.Input((3,))
    head = tpd.MultiCategoricalHead([3], **models.LIVELY)
    model = keras.Model(x, head(keras.ops.log(x - 5), action_mask=keras.ops.equal(x, 7)))
    head.bias.assign([-np.inf, 0, 0])
    assert tpd.load_policy(tpd.export_onnx(model, tmp_path / "a.onnx")).act([7, 6, 7]) == [2]


@pytest.mark.slow
def test_a_model_that_divides_by_a_distance_exports(tmp_path):
    here, goal = keras.Input((2,)), keras.Input((2,))
    direction = (goal - here) / keras.ops.norm(goal - here, axis=-1, keepdims=True)
    model = keras.Model([here, goal], tpd.DeterministicHead(2, project=False)(direction))
    policy = tpd.load_policy(tpd.export_onnx(model, tmp_path / "a.onnx"))
    assert_close(policy.run(([0, 0], [3, 4]))["params"], [0.6, 0.8])


class Positions(keras.Layer):
    def __init__(self):
        super().__init__()
        self.table = layers.Embedding(50, 3)

    def call(self, x):
        return x + self.table(tf.range(tf.shape(x)[1]))


@pytest.mark.slow
def test_open_sizes_export_whatever_limits_the_model_puts_on_them(tmp_path):
    steps, image = keras.Input((None, 3), name="steps"), keras.Input((None, None, 1), name="image")
    patches = layers.Reshape((-1, 49))(image)
    features = [layers.GlobalAveragePooling1D()(x) for x in (Positions()(steps), patches)]
    head = tpd.DeterministicHead(1, **models.LIVELY)
    model = keras.Model({"steps": steps, "image": image}, head(layers.Concatenate()(features)))
    version = tpd.export_saved_model(model, tmp_path)
    batch = {"steps": np.ones((1, 50, 3), "float32"), "image": np.ones((1, 7, 7, 1), "float32")}
    assert_close(Session(version).run("deterministic", batch)["params"], model(batch)["params"])
    assert not (version / "batching_params.pbtxt").exists()
    inputs = tpd.load_policy(version).description["inputs"]
    length = inputs["steps"]["example_shape"][1]
    assert length <= 50
    assert invoke("inspect", version).output.count("[0.0, 0.0, 0.0]") == length


@pytest.mark.slow
def test_an_export_made_beside_a_gpu_runs_without_one(tmp_path, monkeypatch):
    class Pinned(keras.Layer):
        def call(self, x):
            with tf.device("GPU:0"):
                return 2 * x

    x = keras.Input((None, 2), name="x")
    features = layers.Bidirectional(layers.LSTM(2, return_sequences=True))(Pinned()(x))
    model = keras.Model(x, tpd.DeterministicHead(1, **models.LIVELY)(layers.GRU(2)(features)))
    batch = np.ones((1, 3, 2), np.float32)
    expected = model(batch)["params"]
    devices = [*tf.config.list_logical_devices(), tf.config.LogicalDevice("/device:GPU:0", "GPU")]
    with monkeypatch.context() as patch:
        patch.setattr(tf.config, "list_logical_devices", lambda *_: devices)
        patch.setattr(tf.config, "get_visible_devices", lambda *_: devices[-1:])
        graph = tf.function(model).get_concrete_function(tf.TensorSpec([None, None, 2])).graph
        assert "CudnnRNNV3" in str(graph.as_graph_def())
        version = tpd.export_saved_model(model, tmp_path)
    content = (version / "saved_model.pb").read_bytes()
    assert b"CudnnRNN" not in content
    assert b"device:GPU" not in content
    assert_close(Session(version).run("deterministic", {"x": batch})["params"], expected)


@pytest.mark.slow
def test_an_onnx_optimiser_that_fails_is_skipped(tmp_path, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("This optimiser is broken.")

    monkeypatch.setattr("tf2onnx.optimizer.TransposeOptimizer.optimize", fail)
    model = keras.Sequential([keras.Input((1,)), models.plain_head()])
    policy = tpd.load_policy(tpd.export_onnx(model, tmp_path / "policy.onnx"))
    assert_close(policy.run([0.5])["params"], [0.5])
