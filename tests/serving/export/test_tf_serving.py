"""What TF Serving requires of an export, tested through the loader and Session that it uses."""

import json
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

import tf_policy_dists as tpd
from tests.serving import models
from tests.serving.c_api import Session

SIGNATURES = ("serving_default", "deterministic", "seeded", "evaluate")
THREADS = 8


@pytest.fixture(scope="module")
def session(agent_export):
    return Session(agent_export(""))


def request(signature, rows, seed=0):
    rng = np.random.default_rng(seed)
    added = {
        "seeded": {"seed": rng.integers(2**63, size=rows), "deterministic": rng.random(rows) < 0.3},
        "evaluate": {
            "given_action/move": np.tile(np.int64([1, 0]), (rows, 1)),
            "given_action/aim": rng.uniform(1, 9, (rows, 2)).astype(np.float32),
        },
    }
    return models.agent_inputs(rows, seed) | added.get(signature, {})


def nodes_of(session):
    graph = session.meta_graph.graph_def
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]


def test_each_signature_has_exactly_its_inputs_and_every_output(session, agent):
    assert set(session.signatures) == set(SIGNATURES)
    live = models.live_outputs(agent, models.nested(models.agent_inputs(1)))
    for name, signature in session.signatures.items():
        assert set(signature.inputs) == set(request(name, 1))
        assert not signature.defaults
        assert set(signature.outputs) == {*live, "log_propensity"}
        assert signature.method_name == "tensorflow/serving/predict"


def test_every_tensor_has_a_batch_axis_and_a_dtype_that_rest_carries(session):
    for signature in session.signatures.values():
        for info in (*signature.inputs.values(), *signature.outputs.values()):
            assert info.tensor_shape.dim[0].size == -1
            assert tf.as_dtype(info.dtype) in (tf.float32, tf.int32, tf.int64, tf.bool)


@pytest.mark.slow
@pytest.mark.parametrize("signature", SIGNATURES)
def test_replies_are_strict_json(session, signature):
    reply = session.run(signature, request(signature, 50))
    text = json.dumps({name: array.tolist() for name, array in reply.items()}, allow_nan=False)
    assert all(json.loads(text)["move/valid"])


def test_greedy_and_seeded_replies_equal_the_live_model(session, agent):
    inputs = request("seeded", 20)
    greedy = models.live_outputs(agent, models.nested(inputs), deterministic=True)
    models.assert_outputs_match(session.run("deterministic", request("deterministic", 20)), greedy)
    seeded = session.run("seeded", inputs)
    rows = inputs["deterministic"]
    np.testing.assert_allclose(seeded["aim/sample"][rows], greedy["aim/sample"][rows], atol=1e-4)
    assert (seeded["aim/sample"][~rows] != greedy["aim/sample"][~rows]).all()


def test_evaluate_scores_a_served_sample_as_it_was_scored_when_drawn(session):
    inputs = models.agent_inputs(20)
    drawn = session.run("serving_default", inputs)
    given = {f"given_action/{head}": drawn[f"{head}/sample"] for head in ("move", "aim")}
    scored = session.run("evaluate", inputs | given)
    for name in ("move/total_log_probs", "move/entropy", "aim/entropy"):
        np.testing.assert_allclose(scored[name], drawn[name], atol=1e-4)
    # Near a bound, a float32 action no longer holds its pre-tanh value to this precision.
    inside = (abs(drawn["aim/raw_sample"]) < 2).all(axis=1)
    name = "aim/total_log_probs"
    np.testing.assert_allclose(scored[name][inside], drawn[name][inside], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("signature", SIGNATURES)
def test_joined_requests_equal_separate_ones_on_eight_threads(session, signature):
    requests = [request(signature, rows=1 + index % 4, seed=index) for index in range(4 * THREADS)]
    with ThreadPoolExecutor(THREADS) as pool:
        replies = list(pool.map(lambda inputs: session.run(signature, inputs), requests))

    def join(parts, names):
        return {name: np.concatenate([part[name] for part in parts]) for name in names}

    joined = session.run(signature, join(requests, requests[0]))
    free_of_noise = ("move/params", "move/log_probs", "aim/entropy", "value", "next_state")
    compared = free_of_noise if signature == "serving_default" else joined
    models.assert_outputs_match(join(replies, compared), joined)


def test_concurrent_requests_never_share_noise(session):
    inputs = models.agent_inputs(1)
    with ThreadPoolExecutor(THREADS) as pool:
        replies = list(pool.map(lambda _: session.run("serving_default", inputs), range(2000)))
    assert len({reply["aim/raw_sample"].tobytes() for reply in replies}) == len(replies)


def test_two_loads_draw_differently_although_a_global_seed_was_set(agent_export):
    first, second = (
        Session(agent_export("")).run("serving_default", models.agent_inputs(4)) for _ in range(2)
    )
    assert (first["aim/raw_sample"] != second["aim/raw_sample"]).all()


def warmup_requests(version):
    file = version / "assets.extra" / "tf_serving_warmup_requests"
    for record in tf.data.TFRecordDataset(str(file)).as_numpy_iterator():
        warmup = prediction_log_pb2.PredictionLog.FromString(record).predict_log.request
        inputs = {name: tf.make_ndarray(proto) for name, proto in warmup.inputs.items()}
        yield warmup.model_spec.signature_name, inputs


def test_the_warmup_file_replays_every_signature(session, agent_export):
    requests = list(warmup_requests(agent_export("")))
    assert [signature for signature, _ in requests] == list(SIGNATURES)
    for signature, inputs in requests:
        assert session.run(signature, inputs)["move/valid"].all()


def test_the_warmup_fits_a_model_that_squeezes_and_casts_its_sample(tmp_path):
    observation = keras.Input((3,))
    sample = tpd.MultiCategoricalHead([2])(observation)["sample"]
    model = keras.Model(observation, {"sample": keras.ops.cast(sample[:, 0], "int32")})
    version = tpd.export_saved_model(model, tmp_path)
    inputs = dict(warmup_requests(version))["evaluate"]
    assert (inputs["given_action"].shape, inputs["given_action"].dtype) == ((1, 1), np.int64)
    reply = Session(version).run("evaluate", inputs)
    np.testing.assert_allclose(reply["total_log_probs"], [[-np.log(2)]], atol=1e-4)


def test_a_model_that_uses_xla_is_exported_without_it(tmp_path):
    class Compiled(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = tpd.GaussianHead(2)
            self.features = tf.function(tf.sin, jit_compile=True)

        def call(self, observation):
            return self.head(self.features(observation))

    model = Compiled()
    model.head.build((None, 3))
    model.compile(jit_compile=True)
    model.predict(np.zeros((1, 3), np.float32), verbose=0)
    spec = tf.TensorSpec([None, 3], name="observation")
    session = Session(tpd.export_saved_model(model, tmp_path, input_signature=spec))
    functions = session.meta_graph.graph_def.library.function
    for item in (*functions, *nodes_of(session)):
        assert not ("_XlaMustCompile" in item.attr and item.attr["_XlaMustCompile"].b)
    reply = session.run("deterministic", {"observation": np.zeros((1, 3), np.float32)})
    assert reply["sample"].tolist() == [[0, 0]]


@pytest.mark.parametrize(
    ("policy", "served"), [("mixed_bfloat16", "float32"), ("float64", "float64")]
)
def test_half_precision_is_served_as_float32_and_float64_as_it_is(tmp_path, policy, served):
    observation = keras.Input((3,), dtype="float16", name="observation")
    features = keras.layers.Dense(4, dtype=policy)(observation)
    outputs = tpd.GaussianHead(2, dtype=policy)(features) | {"features": features}
    session = Session(tpd.export_saved_model(keras.Model(observation, outputs), tmp_path))
    ones = {"observation": np.ones((1, 3), np.float32), "given_action": np.ones((1, 2), served)}
    dtypes = {array.dtype.name for array in session.run("evaluate", ones).values()}
    assert dtypes == {served, "bool"}


@pytest.mark.slow
def test_an_lstm_over_any_number_of_steps_loads_and_acts_like_the_live_model(tmp_path):
    model = keras.Sequential(
        [
            keras.Input((None, 3), name="history"),
            keras.layers.Dense(4),
            keras.layers.LSTM(4, return_sequences=True),
            tpd.MultiCategoricalHead([3, 2], **models.LIVELY),
        ]
    )
    session = Session(tpd.export_saved_model(model, tmp_path))
    history = np.random.default_rng(0).normal(size=(2, 7, 3)).astype(np.float32)
    greedy = session.run("deterministic", {"history": history})
    models.assert_outputs_match(greedy, models.live_outputs(model, history, deterministic=True))
    controls = {"seed": np.int64([5, 6]), "deterministic": np.array([True, False])}
    seeded = session.run("seeded", {"history": history} | controls)
    models.assert_outputs_match(seeded, models.live_outputs(model, history, **controls))
