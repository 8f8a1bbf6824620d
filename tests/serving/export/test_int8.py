"""LiteRT files with an int8 network and float heads."""

import contextlib
import io

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils
from keras import layers
from scipy import special, stats

import tf_policy_dists as tpd
from tests.serving import models

ROWS = 300
# Each feature of the vector has its own unit, as in most control tasks.
MEAN, SPREAD = np.float32([500, 0, -3]), np.float32([100, 0.01, 1])
slow = pytest.mark.slow


def build():
    """Each dense layer or convolution has its own width, by which the tests find it in the file."""
    inputs = {
        "image": keras.Input((6, 6, 1), name="image"),
        "vector": keras.Input((3,), name="vector"),
        "action_mask": keras.Input((5,), name="action_mask"),
    }
    seen = layers.DepthwiseConv2D(2, depth_multiplier=2)(inputs["image"])
    seen = layers.MaxPooling2D()(layers.Conv2D(3, 2, activation="relu")(seen))
    felt = layers.Normalization(mean=MEAN, variance=SPREAD**2)(inputs["vector"])
    parts = [layers.Dense(8)(layers.Flatten()(seen)), layers.Dense(24, "tanh")(felt)]
    features = layers.Dense(32, "relu", use_bias=False)(layers.Concatenate()(parts))
    move = tpd.MultiCategoricalHead([3, 2], **models.LIVELY)
    move = move(features, action_mask=inputs["action_mask"])
    after_move = layers.Dense(16, "sigmoid")(
        layers.Concatenate()([features, move["sample_onehot"]])
    )
    aim = tpd.GaussianHead(2, **models.LIVELY)(after_move)
    return keras.Model(inputs, {"move": move, "aim": aim, "value": layers.Dense(1)(features)})


def batch(seed, rows=ROWS):
    rng = np.random.default_rng(seed)
    mask = rng.random((rows, 5)) < 0.7
    mask[:, 1] |= ~mask[:, :3].any(axis=1)
    mask[:, 3] |= ~mask[:, 4]
    return {
        "image": rng.random((rows, 6, 6, 1), np.float32),
        "vector": np.float32(rng.normal(MEAN, SPREAD, (rows, 3))),
        "action_mask": np.float32(mask),
    }


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    model = build()
    for weight in model.trainable_weights:
        if weight.name == "bias":
            weight.assign(np.linspace(-0.2, 0.2, weight.shape[0]))
    return model


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    """The file's path, and what the export printed."""
    path = tmp_path_factory.mktemp("int8") / "policy.tflite"
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert (
            tpd.export_litert(model, path, representative_data=batch(0), noise_input=True) == path
        )
    return path, printed.getvalue()


def products(path):
    """The dtypes of the input, weights and result of each weighted op, by its output width."""
    details = Interpreter(str(path)).get_tensor_details()
    dtypes = {entry["index"]: entry["dtype"].__name__ for entry in details}
    file = flatbuffer_utils.read_model(path)
    graph, found = file.subgraphs[0], {}
    for op in graph.operators:
        op_type = flatbuffer_utils.opcode_to_name(file, op.opcodeIndex)
        if op_type in ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D"):
            width = graph.tensors[op.outputs[0]].shape[-1]
            found.setdefault(width, set()).update(dtypes[x] for x in (*op.inputs[:2], *op.outputs))
    return found


@slow
def test_the_network_is_int8_and_the_heads_are_float(exported, model):
    path, _ = exported
    found = products(path)
    assert [found[width] for width in (2, 3, 8, 24, 32, 16, 1)] == [{"int8"}] * 7
    assert found[5] == found[4] == {"float32"}
    # A head's weights are stored to the last bit, and no float copy of the network's is left.
    for layer in model.layers:
        if isinstance(layer, layers.Dense | tpd.PolicyHead):
            is_stored = layer.kernel.numpy().T.tobytes() in path.read_bytes()
            assert is_stored == isinstance(layer, tpd.PolicyHead), layer.name


@slow
def test_every_constant_is_aligned_so_that_the_interpreter_need_not_copy_it(exported, agent_export):
    for path in (exported[0], agent_export(".tflite")):
        content = np.frombuffer(path.read_bytes(), np.uint8)
        buffers = flatbuffer_utils.convert_bytearray_to_object(content).buffers
        starts = [x.data.ctypes.data - content.ctypes.data for x in buffers if x.data is not None]
        assert {start % 16 for start in starts} == {0}


@slow
def test_the_reported_agreement_is_that_with_the_keras_model(exported, model):
    path, printed = exported
    policy, data = tpd.load_policy(path), batch(0)
    actual = policy.act(data, deterministic=True)
    live = models.live_outputs(model, data, deterministic=True)
    agreement = (actual["move"] == live["move/sample"]).all(axis=1).mean()
    errors = np.abs(actual["aim"] - live["aim/sample"])
    expected = {"agreement": agreement, "mean_error": errors.mean(), "max_error": errors.max()}
    assert policy.description["int8"] == pytest.approx({"rows": ROWS, **expected}, rel=1e-3)
    assert f"in {agreement:.1%} of decisions" in printed


@slow
def test_new_inputs_give_nearly_the_float_models_outputs_at_any_batch_size(exported, model):
    policy, data = tpd.load_policy(exported[0]), batch(1)
    outputs = policy.run(data, deterministic=True)
    live = models.live_outputs(model, data, deterministic=True)
    assert not outputs.pop("log_propensity").any()
    assert set(outputs) == set(live) - {"move/entropy", "aim/entropy"}
    # Each of four layers rounds to 1/255 of a range of about six standard deviations.
    for name in ("move/params", "value"):
        assert np.std(outputs[name] - live[name]) < 0.05 * np.std(live[name]), name
    one = policy.run({name: array[7] for name, array in data.items()}, deterministic=True)
    np.testing.assert_allclose(one["move/params"], outputs["move/params"][7], atol=1e-5)


@slow
def test_no_masked_action_is_played_even_far_outside_the_calibrated_range(exported):
    data = batch(2, rows=20_000)
    data["vector"] *= np.float32(10.0 ** (np.arange(20_000)[:, None] % 8))
    for deterministic in (False, True):
        move = tpd.load_policy(exported[0]).act(data, deterministic=deterministic)["move"]
        assert np.take_along_axis(data["action_mask"], np.add(move, [0, 3]), axis=1).all()


@slow
def test_samples_follow_the_files_own_parameters_exactly(exported):
    row = {name: np.repeat(x, 20_000, axis=0) for name, x in batch(3, rows=1).items()}
    outputs = tpd.load_policy(exported[0]).run(row | {"action_mask": np.ones(5)})
    probs = special.softmax(outputs["move/params"][0, :3].astype(np.float64))
    counts = np.bincount(outputs["move/sample"][:, 0], minlength=3)
    assert stats.chisquare(counts, 20_000 * probs).pvalue > models.SMALLEST_P_VALUE
    mean, log_sigma = np.split(outputs["aim/params"], 2, axis=1)
    noise = ((outputs["aim/sample"] - mean) / np.exp(log_sigma)).ravel()
    assert stats.kstest(noise, "norm").pvalue > models.SMALLEST_P_VALUE
    assert len(np.unique(noise.round(4))) > 10_000


@slow
def test_a_nan_that_int8_would_swallow_makes_its_row_invalid(exported):
    data = batch(4, rows=3)
    data["image"][1, 2, 2] = np.nan
    assert tpd.load_policy(exported[0]).run(data)["move/valid"].tolist() == [True, False, True]


@slow
def test_state_and_a_computed_mask_stay_exact_and_memory_is_calibrated(tmp_path):
    keras.utils.set_random_seed(0)
    names = {"observation": 3, "total": 3, "memory": 6}
    inputs = {name: keras.Input((width,), name=name) for name, width in names.items()}
    features, (memory,) = layers.GRUCell(6)(inputs["observation"], [inputs["memory"]])
    rule = layers.Dense(2, use_bias=False, kernel_initializer="ones")
    mask = keras.ops.greater(rule(inputs["observation"]) * np.float32([1, -1]), 0)
    outputs = tpd.MultiCategoricalHead([2])(features, action_mask=mask)
    outputs |= {"next_memory": memory, "next_total": inputs["total"] + inputs["observation"]}
    model, rng = keras.Model(inputs, outputs), np.random.default_rng(0)
    path = tpd.export_litert(
        model, tmp_path / "p.tflite", representative_data=rng.normal(size=(100, 3))
    )
    assert products(path)[18] == {"int8"}

    policy = tpd.load_policy(path)
    state = {"total": np.zeros((50, 3), np.float32), "memory": np.zeros((50, 6), np.float32)}
    for observation in np.float32(rng.normal(size=(10, 50, 3))):
        observation[:2] = [[1e-4, 0, 0], [-1e-4, 0, 0]]  # Far less than one step of int8.
        assert policy.act(observation)[:2].tolist() == [[0], [1]]
        live = models.live_outputs(model, state | {"observation": observation})
        state = {name: live[f"next_{name}"] for name in state}
    np.testing.assert_array_equal(policy.state["total"], state["total"])
    assert np.std(policy.state["memory"] - state["memory"]) < 0.05 * np.std(state["memory"])


@pytest.fixture(scope="module")
def same_inputs():
    """A model with the inputs of `build`, which takes less time to trace."""
    inputs = {name: keras.Input(x.shape[1:], name=name) for name, x in batch(0).items()}
    features = layers.Concatenate()([layers.Flatten()(inputs["image"]), inputs["vector"]])
    head = tpd.BernoulliHead(5)
    return tpd.PolicyModel(keras.Model(inputs, head(features, action_mask=inputs["action_mask"])))


def without(name):
    return {key: array for key, array in batch(0).items() if key != name}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (without("image"), r"'image' \(None, 6, 6, 1\).*It lacks \['image'\]"),
        (batch(0) | {"reward": np.zeros(ROWS)}, r"the keys \['reward'\]"),
        (batch(0) | {"vector": np.zeros(3)}, r"'vector' has shape \(3,\)"),
        (batch(0) | {"vector": np.zeros((7, 3))}, "different numbers of rows"),
        (batch(0) | {"vector": [[1, 2, 3], [4]]}, "differ in shape"),
        (batch(0) | {"vector": "vectors.npy"}, "is a str"),
        (batch(0, rows=2) | {"vector": [[0, 0, 0], [0, np.nan, 0]]}, r"NaN.*rows \[1\]"),
        (batch(0, rows=0), "0 rows"),
        ({name: np.ones_like(x) for name, x in batch(0).items()}, "observations that differ"),
        (lambda: iter([batch(0)]), "Received a function"),
    ],
)
def test_bad_representative_data_is_refused(same_inputs, tmp_path, data, message):
    with pytest.raises(ValueError, match=f"`representative_data`.*{message}"):
        tpd.export_litert(same_inputs, tmp_path / "p.tflite", representative_data=data)
    assert not list(tmp_path.iterdir())


@slow
def test_a_model_without_a_network_is_refused(tmp_path):
    data = [np.eye(5), np.ones((5, 5))]
    with pytest.raises(ValueError, match="nothing to quantise"):
        tpd.export_litert(models.logits_model([5]), tmp_path / "p.tflite", representative_data=data)
