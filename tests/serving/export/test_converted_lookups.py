"""Lookup layers in LiteRT and ONNX files, against Keras."""

import contextlib
import io

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_policy_dists as tpd
from tests.checks import run_python
from tests.serving.models import EXPORTERS
from tf_policy_dists.serving.export import tables

WORDS = ["a", "b", "é", "日本", "x y"]
IDS = [5, -7, 2**62 + 1, 2**62, -(2**63), 2**63 - 1, 2**31]
ALL_WORDS = np.array([*WORDS, "", "zz", "A", "[UNK]", "a\0", "b'a'", "e\u0301", "日", "a "], object)
ALL_IDS = np.array([*IDS, 0, -1, -8, 2**62 + 2, 2**63 - 2, 1 - 2**63, 2**31 + 2**32])
ROWS = {
    "word": np.stack([ALL_WORDS, ALL_WORDS[::-1], ALL_WORDS], 1),
    "id": np.stack([ALL_IDS, ALL_IDS[::-1], ALL_IDS], 1),
    "index": np.arange(-2, 12),
}
FORMATS = [".tflite", ".onnx"]


def inputs_of(**specs):
    return {name: keras.Input(shape, name=name, dtype=x) for name, (shape, x) in specs.items()}


def adapted(layer, data):
    layer.adapt(data)
    return layer


def every_lookup():
    x = inputs_of(word=((3,), "string"), id=((3,), "int64"), index=((), "int64"))
    words, ids = {"vocabulary": WORDS}, {"vocabulary": IDS}
    found = {
        "words": layers.StringLookup(**words)(x["word"]),
        "masked": layers.StringLookup(**words, mask_token="")(x["word"]),
        "one_hot": layers.StringLookup(**words, mask_token="", output_mode="one_hot")(x["word"]),
        "multi_hot": layers.StringLookup(**words, mask_token="", output_mode="multi_hot")(
            x["word"]
        ),
        "counts": adapted(layers.StringLookup(output_mode="count"), np.array(WORDS))(x["word"]),
        "is_word": layers.Lambda(lambda s: tf.not_equal(s, ""), output_shape=(3,))(x["word"]),
        "ids": layers.IntegerLookup(**ids)(x["id"]),
        "buckets": layers.IntegerLookup(**ids, mask_token=0, num_oov_indices=3)(x["id"]),
        "id_hot": layers.IntegerLookup(**ids, output_mode="multi_hot")(x["id"]),
        "to_word": layers.StringLookup(**words, invert=True, mask_token="")(x["index"]),
        "to_id": layers.IntegerLookup(**ids, invert=True)(x["index"]),
    }
    features = layers.Flatten()(layers.Embedding(6, 2)(found["words"]))
    return keras.Model(x, {**tpd.MultiCategoricalHead([3])(features), **found})


def shop():
    """It has a dense layer for int8, and string candidates whose mask it computes."""
    x = inputs_of(user=((), "int64"), offers=((None,), "string"))
    user = layers.Embedding(8, 4, "he_normal")(layers.IntegerLookup(vocabulary=IDS)(x["user"]))
    indices = layers.StringLookup(vocabulary=WORDS, mask_token="")(x["offers"])
    features = [layers.Dense(4)(user), layers.Embedding(7, 4, "he_normal")(indices)]
    return keras.Model(x, tpd.PointerHead()(features, action_mask=keras.ops.not_equal(indices, 0)))


def in_keras(model, rows):
    return model({name: tf.constant(value) for name, value in rows.items()})


def acting_on(x, features, **outputs):
    flat = layers.Flatten()(layers.Dense(2)(features))
    return keras.Model(x, {**tpd.MultiCategoricalHead([3])(flat), **outputs})


@pytest.mark.parametrize("suffix", FORMATS)
def test_lookups_equal_those_of_keras(exports, suffix):
    policy, expected = (
        exports(every_lookup).load(suffix),
        in_keras(exports(every_lookup).model, ROWS),
    )
    batch, single = policy.run(ROWS), policy.run({name: x[2] for name, x in ROWS.items()})
    for name in expected.keys() - tpd.HeadOutput.__annotations__.keys():
        np.testing.assert_array_equal(batch[name], expected[name], name)
        np.testing.assert_array_equal(single[name], expected[name][2], name)


@pytest.mark.parametrize("suffix", FORMATS)
def test_string_candidates_may_be_any_number(exports, suffix):
    for count in (1, 3, 14):
        rows = {"user": ALL_IDS[2:4], "offers": np.stack([ALL_WORDS[:count], ALL_WORDS[-count:]])}
        actual = exports(shop).load(suffix).run(rows)["params"]
        np.testing.assert_allclose(actual, in_keras(exports(shop).model, rows)["params"], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", FORMATS)
def test_a_feature_space_and_a_vocabulary_file_travel(tmp_path, suffix):
    (file := tmp_path / "words.txt").write_text("\n".join(WORDS), "utf-8")
    kinds = keras.utils.FeatureSpace
    lookup = layers.StringLookup(vocabulary=str(file), output_mode="one_hot")
    space = kinds(
        {
            "city": kinds.string_categorical(),
            "day": kinds.integer_categorical(),
            "age": kinds.float_normalized(),
        }
    )
    numbers = np.arange(14, dtype=np.int32)
    rows = {"city": ALL_WORDS, "day": numbers - 3, "age": numbers / 2}
    space.adapt(tf.data.Dataset.from_tensor_slices({name: x[2:7] for name, x in rows.items()}))
    inputs = space.get_inputs()
    from_file = keras.ops.cast(lookup(inputs["city"]), "float32")
    features = layers.Concatenate()([space.get_encoded_features(), from_file])
    model = acting_on(inputs, features, encoded=features)
    rows = {name: x[:, None] for name, x in rows.items()}
    expected = in_keras(model, rows)["encoded"]
    path = EXPORTERS[suffix](model, tmp_path / f"policy{suffix}")
    file.unlink()
    np.testing.assert_allclose(tpd.load_policy(path).run(rows)["encoded"], expected, atol=1e-6)


@pytest.mark.slow
def test_a_head_with_a_custom_gradient_may_follow_a_lookup(tmp_path):
    x = keras.Input((), dtype="int64")
    features = layers.Embedding(8, 2)(layers.IntegerLookup(vocabulary=IDS)(x))
    model = keras.Model(x, tpd.BetaHead(2)(features))
    policy = tpd.load_policy(tpd.export_litert(model, tmp_path / "policy.tflite"))
    np.testing.assert_allclose(policy.run(ALL_IDS)["params"], model(ALL_IDS)["params"], atol=1e-5)


@pytest.mark.parametrize("suffix", FORMATS)
def test_threads_and_a_forked_worker_look_up_without_tensorflow(exports, suffix):
    script = f"""
import os, sys
from concurrent.futures import ThreadPoolExecutor
import tf_policy_dists as tpd

policy = tpd.load_policy({str(exports(shop).path(suffix))!r})

def is_right(place):
    return policy.act({{"user": 5, "offers": [""] * place + ["é", ""]}}) == [place]

with ThreadPoolExecutor(4) as pool:
    assert all(pool.map(is_right, range(40)))
if os.fork() == 0:
    os._exit(0 if is_right(2) else 1)
assert os.wait()[1] == 0 and "tensorflow" not in sys.modules
"""
    run_python("-c", script)


def test_onnx_refuses_bytes_that_are_not_text(exports):
    with pytest.raises(ValueError, match="'offers' must be UTF-8"):
        exports(shop).load(".onnx").act({"user": 5, "offers": [b"\xff"]})


def test_int8_keeps_the_tables(exports, tmp_path):
    model = exports(shop).model
    rows = {"user": ALL_IDS, "offers": ROWS["word"]}
    with contextlib.redirect_stdout(io.StringIO()):
        path = tpd.export_litert(model, tmp_path / "small.tflite", representative_data=rows)
    expected = in_keras(model, rows)["params"].numpy()
    actual = tpd.load_policy(path).run(rows)["params"]
    np.testing.assert_allclose(actual, expected, atol=0.03 * np.abs(expected).max())


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("layer", "options", "dtype", "remedy"),
    [
        (layers.Hashing, {"num_bins": 4}, "string", "hash outside the model"),
        (layers.Hashing, {"num_bins": 4}, "int64", "hash outside the model"),
        (layers.StringLookup, {"vocabulary": WORDS, "num_oov_indices": 2}, "string", "indices=1"),
        (layers.IntegerLookup, {"vocabulary": IDS, "num_oov_indices": 0}, "int64", "indices=1"),
        (
            layers.IntegerLookup,
            {"vocabulary": IDS, "output_mode": "count", "sparse": True},
            "int64",
            "sparse=False",
        ),
        (layers.TextVectorization, {"vocabulary": WORDS, "output_mode": "count"}, "string", "step"),
    ],
)
def test_what_needs_tensorflow_is_refused_by_name(tmp_path, suffix, layer, options, dtype, remedy):
    x = keras.Input((1,), dtype=dtype)
    model = acting_on(x, layer(**options, name="step_1")(x))
    with pytest.raises(ValueError, match=f"{layer.__name__} 'step_1' .*{remedy}"):
        EXPORTERS[suffix](model, tmp_path / f"policy{suffix}")
    assert not list(tmp_path.iterdir())


def test_a_cross_is_refused_by_name(tmp_path):
    x = inputs_of(a=((1,), "int64"), b=((1,), "int64"))
    model = acting_on(x, layers.HashedCrossing(4, name="cross")((x["a"], x["b"])))
    with pytest.raises(ValueError, match="HashedCrossing 'cross'"):
        tpd.export_onnx(model, tmp_path / "policy.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["last key", "default"])
def test_a_wrong_table_is_not_written(tmp_path, monkeypatch, fault):
    def wrong(tokens, keys, values, default, right=tables._mapped):
        if fault == "default":
            return right(tokens, keys, values, default + 1)
        return right(tokens, keys, np.where(values == len(WORDS), 1, values), default)

    monkeypatch.setattr(tables, "_mapped", wrong)
    x = keras.Input((1,), dtype="string")
    model = acting_on(x, layers.Embedding(6, 2)(layers.StringLookup(vocabulary=WORDS)(x)))
    with pytest.raises(ValueError, match="it gives 'params' as"):
        tpd.export_litert(model, tmp_path / "policy.tflite")
