"""The signature `serve_examples`, run through the C++ loader."""

import base64
import functools
import json
import shlex

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

import tf_policy_dists as tpd
from tests.command_line import invoke
from tests.serving.c_api import Session

FIELDS = {"f": "float_list", "i": "int64_list", "b": "int64_list", "S": "bytes_list"}


def serialized(row):
    example = tf.train.Example()
    for name, value in row.items():
        array = np.ravel(value)
        values = (array + 0 if array.dtype == bool else array).tolist()
        getattr(example.features.feature[name], FIELDS[array.dtype.kind]).value.extend(values)
    return example.SerializeToString()


def fixed_model():
    inputs = {
        "grid": keras.Input((2, 3), name="grid"),
        "age": keras.Input((), name="age", dtype="int32"),
        "id": keras.Input((), name="id", dtype="uint64"),
        "action_mask": keras.Input((3,), name="action_mask", dtype="bool"),
        "memory": keras.Input((2,), name="memory"),
    }
    numbers = [keras.ops.cast(inputs[name], "float32")[:, None] for name in ("age", "id")]
    joined = [keras.layers.Flatten()(inputs["grid"]), inputs["memory"], *numbers]
    features = keras.layers.Dense(2)(keras.layers.Concatenate()(joined))
    head = tpd.MultiCategoricalHead([3])(features, action_mask=inputs["action_mask"])
    return keras.Model(inputs, {**head, "next_memory": features})


def pooling_model():
    """It has no mask and averages over its lists, so any padding would change its result."""
    inputs = {
        "history": keras.Input((None, 2), name="history"),
        "offers": keras.Input((None, 2), name="offers"),
        "prices": keras.Input((None,), name="prices"),
    }
    offers = inputs["offers"] * inputs["prices"][..., None]
    seen = keras.layers.Attention()([offers, inputs["history"]])
    query = keras.ops.mean(seen + offers, axis=1)
    return keras.Model(inputs, tpd.PointerHead()([query, offers]))


def masked_model():
    inputs = {
        "scores": keras.Input((None,), name="scores"),
        "action_mask": keras.Input((None,), name="action_mask", dtype="bool"),
    }
    head = tpd.PointerHead(project=False)
    return keras.Model(inputs, head(inputs["scores"], action_mask=inputs["action_mask"]))


def units_model():
    inputs = {
        "units": keras.Input((None, 2), name="units"),
        "present": keras.Input((None,), name="present", dtype="bool"),
    }
    head = tpd.PerUnitHead(tpd.GaussianHead(2))
    return keras.Model(inputs, head(inputs["units"], present=inputs["present"]))


def shop_model():
    """It computes its mask, which forbids the empty string."""
    city = keras.Input((), name="city", dtype="string")
    offers = keras.Input((None,), name="offers", dtype="string")
    prices = keras.Input((None, 1), name="prices")
    lookup = keras.layers.StringLookup(vocabulary=["tea", "café", "Oslo"], mask_token="")
    embed, indices = keras.layers.Embedding(5, 2), lookup(offers)
    head = tpd.PointerHead()
    outputs = head(
        [embed(lookup(city)), keras.layers.Multiply()([embed(indices), prices])],
        action_mask=keras.ops.not_equal(indices, 0),
    )
    return keras.Model({"city": city, "offers": offers, "prices": prices}, outputs)


def squad_model():
    """Each unit has pointers before and after a part of fixed width."""
    inputs = {
        "units": keras.Input((None, 2), name="units"),
        "present": keras.Input((None,), name="present", dtype="bool"),
        "targets": keras.Input((None, 2), name="targets"),
    }
    parts = {"aim": tpd.PointerHead(), "move": tpd.GaussianHead(2), "order": tpd.PointerHead(2)}
    head = tpd.PerUnitHead(parts, name="squad")
    return keras.Model(
        inputs, head([inputs["units"], inputs["targets"]], present=inputs["present"])
    )


def deep_model():
    """Each of its other lists meets the offers only after layers that hide their length."""
    inputs = {name: keras.Input((None, 1), name=name) for name in ("offers", "a", "b", "c", "free")}
    offers, layers = inputs["offers"], keras.layers
    both_ways = layers.Bidirectional(layers.LSTM(1, return_sequences=True), merge_mode="sum")
    terms = [
        layers.Dense(1)(offers) + inputs["a"],
        layers.GRU(1, return_sequences=True)(offers) + inputs["b"],
        both_ways(offers) + inputs["c"],
        layers.MultiHeadAttention(1, 2)(offers, inputs["free"]),
    ]
    return keras.Model(inputs, tpd.PointerHead(project=False)(sum(terms)[..., 0]))


ROWS = {
    shop_model: {"city": b"Oslo", "offers": [b"", b"tea"], "prices": np.ones((2, 1))},
    fixed_model: {
        "grid": np.arange(6.0).reshape(2, 3),
        "age": -3,
        "id": 2,
        "action_mask": [False, True, False],
        "memory": [0.5, -1.0],
    },
    pooling_model: {"history": np.ones((2, 2)), "offers": np.ones((3, 2)), "prices": np.ones(3)},
    masked_model: {"scores": [0.0, 1.0], "action_mask": [True, True]},
    units_model: {"units": np.ones((3, 2)), "present": [True, False, True]},
}


@pytest.fixture(scope="module")
def serve(exports):
    session_of = functools.cache(lambda build: Session(exports(build).path(examples=True)))

    def reply(build, rows):
        examples = [row if isinstance(row, bytes) else serialized(row) for row in rows]
        return session_of(build).run("serve_examples", {"examples": np.array(examples, object)})

    return reply


def keras_outputs(model, row):
    return model({name: tf.constant(np.asarray(value)[None]) for name, value in row.items()})


def test_examples_give_what_the_model_gives(exports, serve):
    row = ROWS[fixed_model]
    reply = serve(fixed_model, [row, row | {"action_mask": [0, 0, 1]}])
    expected = keras_outputs(exports(fixed_model).model, row)
    np.testing.assert_allclose(reply["next_memory"][:1], expected["next_memory"], atol=1e-5)
    assert reply["sample"].tolist() == [[1], [2]]


def test_lists_of_any_length_give_what_each_gives_alone(exports, serve):
    random = np.random.default_rng(0).normal
    rows = [
        {"history": random(size=(m, 2)), "offers": random(size=(n, 2)), "prices": random(size=n)}
        for n, m in [(3, 1), (1, 4), (7, 2), (3, 1), (3, 5)]
    ]
    reply = serve(pooling_model, rows)
    for index, row in enumerate(rows):
        scores = keras_outputs(exports(pooling_model).model, row)["params"][0].numpy()
        padded = np.pad(scores, (0, 7 - len(scores)), constant_values=-1e30)
        np.testing.assert_allclose(reply["params"][index], padded, atol=1e-5)
        probabilities = np.exp(padded - np.logaddexp.reduce(scores))
        np.testing.assert_allclose(np.exp(reply["log_probs"][index]), probabilities, atol=1e-5)
        log_prob = scores[reply["sample"][index]] - np.logaddexp.reduce(scores)
        np.testing.assert_allclose(reply["total_log_probs"][index], log_prob, atol=1e-5)


def test_string_candidates_are_looked_up(exports, serve):
    rows = [
        {"city": b"", "offers": [b"tea", b"?", "café".encode()], "prices": np.ones((3, 1))},
        ROWS[shop_model],
    ]
    reply = serve(shop_model, rows)
    for index, row in enumerate(rows):
        scores = keras_outputs(exports(shop_model).model, row)["params"][0]
        np.testing.assert_allclose(reply["params"][index, : len(scores)], scores, atol=1e-6)
    assert reply["sample"][1] == 1
    np.testing.assert_array_equal(reply["log_propensity"], reply["total_log_probs"][:, 0])


def test_it_draws_and_never_chooses_padding(serve):
    short = {"scores": np.log([1e-9, 3e-9, 1]), "action_mask": [1, 1, 0]}
    long = {"scores": np.zeros(6), "action_mask": [1] * 6}
    actions = serve(masked_model, [short, long] * 2000)["sample"][::2, 0]
    assert set(actions) == {0, 1}
    assert abs(actions.mean() - 0.75) < 0.05  # 5 standard errors.


def test_an_empty_list_is_an_invalid_row_and_not_a_missing_feature(serve):
    empty = {"scores": np.zeros(0), "action_mask": np.zeros(0, int)}
    assert serve(masked_model, [empty, ROWS[masked_model]])["valid"].tolist() == [False, True]
    assert serve(masked_model, [])["sample"].shape == (0, 1)


def test_concatenated_examples_are_merged_as_protobuf_merges_them(serve):
    merged = serialized({"scores": [0.0, 0.0]}) + serialized({"action_mask": [0, 1]})
    assert serve(masked_model, [merged])["sample"].tolist() == [[1]]


def test_outputs_by_unit_are_padded_with_zeros(serve):
    reply = serve(units_model, [{"units": [1.0, 2.0], "present": [1]}, ROWS[units_model]])
    assert reply["sample"].shape == (2, 3, 2)
    assert reply["sample"][0, 0].all()
    assert not reply["sample"][0, 1:].any()


def test_padding_reads_as_masked_candidates_and_absent_units(exports, serve):
    random, model = np.random.default_rng(0).normal, exports(squad_model).model
    rows = [
        {"units": random(size=(len(x), 2)), "present": x, "targets": random(size=(count, 2))}
        for x, count in [([True, False], 2), ([True] * 3, 3), ([True], 4)]
    ]
    reply = serve(squad_model, rows)
    head = model.get_layer("squad")
    for index, row in enumerate(rows):
        units, targets = (
            np.pad(row[name], [(0, size - len(row[name])), (0, 0)])[None].astype("float32")
            for name, size in [("units", 3), ("targets", 4)]
        )
        present = np.pad(row["present"], (0, 3 - len(row["present"])))[None]
        # The layer gives the zeros among the targets a Keras mask, which marks them as padding.
        expected = head([tf.constant(units), keras.layers.Masking()(targets)], present=present)
        np.testing.assert_allclose(reply["params"][index], expected["params"][0], 1e-4)
        aim = expected["log_probs"]["aim"][0]
        np.testing.assert_allclose(reply["log_probs/aim"][index], aim, 1e-4)
    assert reply["log_probs/order"].shape == (3, 3, 2)
    scored = head.distribution(reply["params"]).log_prob(
        {key: reply[f"sample/{key}"] for key in ("aim", "move", "order")}
    )
    np.testing.assert_allclose(scored, reply["log_propensity"], 1e-4)


@pytest.mark.slow
def test_a_list_of_one_item_is_not_broadcast_after_other_layers(serve):
    row = {name: np.ones(3) for name in ("offers", "a", "b", "c")} | {"free": [1.0]}
    assert serve(deep_model, [row])["valid"].all()
    for name in "abc":
        with pytest.raises(RuntimeError, match="must list the same number"):
            serve(deep_model, [row | {name: [1.0]}])


@pytest.mark.parametrize(
    ("build", "name"), [(build, name) for build, row in ROWS.items() for name in row]
)
def test_a_missing_feature_is_named(serve, build, name):
    lacking = {key: value for key, value in ROWS[build].items() if key != name}
    with pytest.raises(RuntimeError, match=rf"Feature:? {name} .*is required"):
        serve(build, [ROWS[build], lacking])


@pytest.mark.parametrize(
    ("build", "change", "message"),
    [
        (fixed_model, {"age": 2**31}, "age is int32, and must lie between"),
        (fixed_model, {"id": -1}, "id is uint64, and must lie between 0"),
        (fixed_model, {"action_mask": [0, 2, 1]}, "action_mask is bool"),
        (fixed_model, {"age": 1.0}, "Key: age.*types don't match"),
        (fixed_model, {"grid": np.ones(5)}, "Key: grid"),
        (masked_model, {"scores": [1, 2]}, "Key: scores.*types don't match"),
        (masked_model, {"action_mask": [1, -1]}, "action_mask is bool"),
        (masked_model, {"action_mask": [1]}, "`action_mask` has the wrong width"),
        (shop_model, {"prices": [1.0]}, "offers and prices must list the same number"),
        (units_model, {"present": [1]}, "present and units must list the same number"),
        (pooling_model, {"prices": [1.0]}, r"offers and prices must list the same .*\[1\]"),
        (pooling_model, {"offers": np.ones(7)}, "offers .* needs a multiple of 2 values"),
    ],
)
def test_a_wrong_feature_is_named(serve, build, change, message):
    with pytest.raises(RuntimeError, match=message):
        serve(build, [ROWS[build], ROWS[build] | change])


@pytest.mark.parametrize("build", [fixed_model, shop_model])
def test_it_is_warmed_up_and_described(exports, serve, build):
    path = exports(build).path(examples=True)
    records = tf.data.TFRecordDataset(str(path / "assets.extra/tf_serving_warmup_requests"))
    logs = (prediction_log_pb2.PredictionLog.FromString(x.numpy()) for x in records)
    requests = {
        x.predict_log.request.model_spec.signature_name: x.predict_log.request for x in logs
    }
    reply = serve(build, requests["serve_examples"].inputs["examples"].string_val)
    description = tpd.load_policy(path).description
    assert reply["valid"].all()
    assert reply.keys() == description["outputs"].keys()
    assert description["example_features"].keys() == ROWS[build].keys()
    assert description["signatures"]["serve_examples"] == {
        "examples": {"dtype": "string", "shape": [None]}
    }


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"shape": (2,), "dtype": "float64"}, "float64 input 'x'"),
        ({"shape": (None, None, 2)}, "'x'"),
    ],
)
def test_what_an_example_cannot_hold_is_refused(tmp_path, given, message):
    x = keras.Input(name="x", **given)
    with pytest.raises(ValueError, match=f"`examples=True` can't serve .*{message}"):
        tpd.export_saved_model(keras.Model(x, tpd.GaussianHead(1)(x)), tmp_path, examples=True)
    assert not list(tmp_path.iterdir())


def test_inspect_lists_the_features(exports):
    report = invoke("inspect", exports(masked_model).path(examples=True)).output
    rows = [" ".join(line.split()) for line in report.splitlines()]
    assert "serve_examples examples string [batch]" in rows
    assert {"scores float_list", "action_mask int64_list"} <= set(rows)


@pytest.mark.parametrize("build", [fixed_model, shop_model])
def test_inspect_prints_a_request_that_works(exports, serve, build):
    lines = invoke("inspect", exports(build).path(examples=True)).output.splitlines()
    bodies = [json.loads(shlex.split(line)[-1]) for line in lines if line.startswith("curl")]
    assert [body["signature_name"] for body in bodies] == ["serve_examples", "serving_default"]
    assert serve(build, [base64.b64decode(bodies[0]["instances"][0]["b64"])])["valid"].all()
