"""Models with strings and Keras's preprocessing layers act as in Keras, from every stored form."""

import json
import shlex
import shutil
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers
from tensorflow_serving.apis import prediction_log_pb2

import tf_policy_dists as tpd
from tests.checks import run_python
from tests.command_line import invoke
from tests.serving.c_api import Session

FORMAT_3 = Path(__file__).parents[1] / "format_3"
BIG = 2**60 + 1
# Keras's own text asset can't hold the empty token, which `adapt` puts last, or a line break.
WORDS = np.array([["oslo"], ["zürich"], [""], ["a\nb"], ["東京 oslo"], ["unknown"]], object)
OFFERS = np.array([["tea", "", "café"], ["café", "tea", "tea"]] * 3, object)
SHOP_INPUTS = {"city": WORDS, "user": np.array([[BIG], [7]] * 3), "offers": OFFERS}


def adapted(layer, data=WORDS[:5]):
    layer.adapt(tf.constant(data))
    return layer


def vocabulary_file(folder, tokens):
    folder.mkdir(exist_ok=True)
    (folder / "vocabulary.txt").write_text("\n".join(tokens) + "\n", "utf-8")
    return str(folder / "vocabulary.txt")


def embedded(ids):
    return layers.Flatten()(layers.Embedding(16, 2, embeddings_initializer="he_normal")(ids))


@keras.saving.register_keras_serializable("tests")
class Chosen(layers.Layer):
    def call(self, offers, index):
        return tf.gather(offers, index, batch_dims=1)


def shop_model(folder):
    """Points at offers by name. Its two vocabulary files have one base name."""
    city = keras.Input((1,), dtype="string", name="city")
    user = keras.Input((1,), dtype="int64", name="user")
    offers = keras.Input((None,), dtype="string", name="offers")
    cities = vocabulary_file(folder / "cities", ["zürich", "oslo"])
    goods = vocabulary_file(folder / "goods", ["café", "tea"])
    features = [
        embedded(layers.StringLookup(vocabulary=cities, num_oov_indices=2)(city)),
        embedded(layers.StringLookup(vocabulary=cities, num_oov_indices=2)(city)),  # Same table.
        embedded(adapted(layers.StringLookup())(city)),
        embedded(adapted(layers.TextVectorization(output_sequence_length=2))(city)),
        embedded(layers.IntegerLookup(vocabulary=[BIG, 7], num_oov_indices=0)(user)),
        embedded(layers.Hashing(16, salt=1)(city)),
        embedded(layers.HashedCrossing(16)((city, user))),
        adapted(layers.StringLookup(output_mode="tf_idf"))(city),
        keras.ops.cast(adapted(layers.StringLookup(output_mode="one_hot"))(city), "float32"),
    ]
    ids = layers.StringLookup(vocabulary=goods, mask_token="", num_oov_indices=0)(offers)
    outputs = tpd.PointerHead()(
        [layers.Concatenate()(features), layers.Embedding(3, 4, "he_normal")(ids)],
        action_mask=keras.ops.not_equal(ids, 0),
    )
    inputs = {"city": city, "user": user, "offers": offers}
    return keras.Model(inputs, {**outputs, "offer": Chosen()(offers, outputs["sample"])})


def tensors(inputs):
    return keras.tree.map_structure(tf.constant, inputs)


def assert_acts_as(policy, model, inputs):
    expected = model(tensors(inputs))["params"]
    np.testing.assert_allclose(policy.run(inputs)["params"], expected, rtol=1e-5, atol=1e-6)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """The model, and a folder with its .keras file and its moved export, but no vocabulary file."""
    sources, folder = tmp_path_factory.mktemp("sources"), tmp_path_factory.mktemp("shop")
    policy = tpd.PolicyModel(shop_model(sources))
    tpd.export_saved_model(policy, sources / "export")
    policy.save(folder / "shop.keras")
    shutil.move(sources / "export", folder)
    shutil.rmtree(sources)
    return policy.model, folder


@pytest.mark.parametrize("name", ["export", "shop.keras"])
def test_a_stored_policy_keeps_its_vocabularies(shop, name):
    model, folder = shop
    policy = tpd.load_policy(folder / name)
    assert_acts_as(policy, model, SHOP_INPUTS)
    reply = policy.run(SHOP_INPUTS)
    chosen = np.take_along_axis(OFFERS, reply["sample"], 1)
    assert reply["offer"].tolist() == [[name.encode()] for (name,) in chosen]
    assert (policy.log_prob(SHOP_INPUTS, [1] * 6)[::2] == np.float32(-1e30)).all()
    with pytest.raises(ValueError, match="found OOV values"):
        policy.act(SHOP_INPUTS | {"user": np.full((6, 1), BIG - 1)})


def test_a_server_loads_the_tables_warms_up_and_answers_the_sample_request(shop):
    model, version = shop[0], shop[1] / "export/1"
    session, expected = Session(version), model(tensors(SHOP_INPUTS))["params"]
    np.testing.assert_allclose(session.run("deterministic", SHOP_INPUTS)["params"], expected, 1e-4)
    loaded = tf.saved_model.load(str(version))
    reply = loaded.signatures["deterministic"](**tensors(SHOP_INPUTS))
    np.testing.assert_allclose(reply["params"], expected, 1e-4)

    records = tf.data.TFRecordDataset(str(version / "assets.extra/tf_serving_warmup_requests"))
    logs = [prediction_log_pb2.PredictionLog.FromString(x.numpy()) for x in records]
    assert len(logs) == 4
    for request in (log.predict_log.request for log in logs):
        inputs = {name: tf.make_ndarray(x) for name, x in request.inputs.items()}
        assert session.run(request.model_spec.signature_name, inputs)["valid"].all()

    command = invoke("inspect", version).output.splitlines()[-1]
    (row,) = json.loads(shlex.split(command)[-1])["instances"]
    reply = session.run("serving_default", {name: np.array([x]) for name, x in row.items()})
    assert reply["offer"].tolist() == [["café".encode()]]


def test_the_checksums_cover_a_vocabulary_file(shop, tmp_path):
    file = shutil.copytree(shop[1] / "export", tmp_path / "copy") / "1/assets/vocabulary.txt"
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(ValueError, match=r"vocabulary.txt .*checksum"):
        tpd.load_policy(tmp_path / "copy")


@pytest.mark.slow
def test_a_new_process_loads_saves_and_exports_the_keras_file(shop, tmp_path):
    program = """
import sys, keras, tf_policy_dists as tpd, tests.serving.export.test_lookups
keras.saving.load_model(sys.argv[1]).save(sys.argv[2] + "/again.keras")
tpd.export_saved_model(keras.saving.load_model(sys.argv[2] + "/again.keras"), sys.argv[2])
"""
    run_python("-c", program, shop[1] / "shop.keras", tmp_path)
    assert_acts_as(tpd.load_policy(tmp_path), shop[0], SHOP_INPUTS)


@pytest.mark.slow
def test_an_export_has_the_models_vocabulary_though_its_file_has_changed_or_gone(tmp_path):
    lookup = layers.StringLookup(vocabulary=vocabulary_file(tmp_path, ["oslo", "zürich"]))
    city = keras.Input((1,), dtype="string")
    model = keras.Model(city, tpd.MultiCategoricalHead([3])(embedded(lookup(city))))
    file = Path(vocabulary_file(tmp_path, ["zürich", "oslo"]))
    with pytest.warns(UserWarning, match="differs from its file"):
        version = tpd.export_saved_model(model, tmp_path / "a")
    assert_acts_as(tpd.load_policy(version), model, WORDS)
    file.unlink()
    assert_acts_as(tpd.load_policy(tpd.export_saved_model(model, tmp_path / "a")), model, WORDS)


def model_of(lookup, dtype="string"):
    token = keras.Input((1,), dtype=dtype)
    found = lookup(token)
    features = embedded(found) if lookup.get_config()["output_mode"] == "int" else found
    return keras.Model(token, tpd.MultiCategoricalHead([3])(features))


@pytest.mark.slow
def test_each_version_from_a_rewritten_file_acts_as_its_model(tmp_path):
    def new_model(tokens):
        return model_of(layers.StringLookup(vocabulary=vocabulary_file(tmp_path, tokens)))

    first = new_model(["oslo", "zürich"])
    served = tpd.load_policy(tpd.export_saved_model(first, tmp_path / "a"))
    stale = tpd.PolicyModel(new_model(["zürich", "oslo"]))
    for store in (stale.save, lambda path: tpd.export_onnx(stale, path.with_suffix(".onnx"))):
        with pytest.warns(UserWarning, match="differs from its file.*its own file name"):
            store(tmp_path / "stale.keras")
    for name in ("stale.keras", "stale.onnx"):
        assert_acts_as(tpd.load_policy(tmp_path / name), stale.model, WORDS)
    assert_acts_as(served, first, WORDS)

    # Another process reads the new file. Its export names the table as version 1 does.
    program = """
import sys, keras, tf_policy_dists as tpd
city = keras.Input((1,), dtype="string")
lookup = keras.layers.StringLookup(vocabulary=sys.argv[1], output_mode="one_hot")
head = tpd.MultiCategoricalHead([3], project=False)
model = keras.Model(city, head(keras.ops.cast(lookup(city), "float32")))
tpd.export_saved_model(model, sys.argv[2])
"""
    run_python("-c", program, tmp_path / "vocabulary.txt", tmp_path / "a")
    actions = tpd.load_policy(tmp_path / "a").act(["zürich", "oslo"], deterministic=True)
    assert actions.tolist() == [[1], [2]]


ODD = np.array([b"a", b"a\0", b"caf\xe9", "café".encode(), b"[UNK]", b"x\r", b""], object)
LOOKUPS = {
    "bytes": lambda: layers.StringLookup(vocabulary=[b"[UNK]", b"a", b"caf\xe9"]),
    "bytes array": lambda: layers.StringLookup(vocabulary=np.unique([b"a", b""]), mask_token=""),
    "tensor": lambda: layers.StringLookup(vocabulary=tf.constant(["café", "a"])),
    "pandas": lambda: layers.StringLookup(
        vocabulary=pd.Series(["a", "é"], dtype="string").unique()
    ),
    "text": lambda: layers.TextVectorization(vocabulary=[b"a", b"x"], output_sequence_length=1),
    "weighted": lambda: layers.StringLookup(
        vocabulary=[b"a", b"x\r"], idf_weights=[2.0, 3.0], output_mode="tf_idf"
    ),
    "padded": lambda: adapted(
        layers.StringLookup(output_mode="tf_idf", max_tokens=12, pad_to_max_tokens=True),
        ODD[:, None],
    ),
    "latin-1": lambda: adapted(layers.StringLookup(encoding="latin-1"), ODD[2:4]),
    "one-hot": lambda: layers.StringLookup(vocabulary=[b"[UNK]", b"a"], output_mode="one_hot"),
    "NUL": lambda: adapted(layers.StringLookup(), ODD[:2]),
    "binary": lambda: adapted(layers.StringLookup(), ODD),
}


@pytest.mark.parametrize("kind", LOOKUPS)
def test_a_keras_file_stores_any_vocabulary_exactly(tmp_path, kind):
    lookup = LOOKUPS[kind]()
    model = model_of(lookup)
    policy, tokens = tpd.PolicyModel(model), tf.constant(ODD[:, None])
    config = repr(lookup.get_config())
    for _ in range(2):
        policy.save(tmp_path / "policy.keras")
        policy = keras.saving.load_model(tmp_path / "policy.keras")
        np.testing.assert_array_equal(policy.model.get_layer(lookup.name)(tokens), lookup(tokens))
    assert repr(lookup.get_config()) == config


@pytest.mark.parametrize("options", [{"oov_token": None}, {"mask_token": 0, "num_oov_indices": 2}])
def test_a_keras_file_stores_integers_beside_any_special_tokens(tmp_path, options):
    model = model_of(layers.IntegerLookup(vocabulary=np.array([BIG, 7]), **options), "int64")
    tpd.PolicyModel(model).save(tmp_path / "policy.keras")
    keras.saving.load_model(tmp_path / "policy.keras").save(tmp_path / "policy.keras")
    ids = np.array([[0], [7], [BIG], [BIG - 1]])
    assert_acts_as(tpd.load_policy(tmp_path / "policy.keras"), model, ids)


@keras.saving.register_keras_serializable("tests")
class Sized(layers.Layer):
    """Its constructor needs the vocabulary of the lookup in its config."""

    def __init__(self, lookup, **kwargs):
        super().__init__(**kwargs)
        self.lookup = keras.saving.deserialize_keras_object(lookup)
        self.embedding = layers.Embedding(self.lookup.vocabulary_size(), 2)
        self.embedding.build()
        self.built = True

    def call(self, tokens):
        return self.embedding(self.lookup(tokens))[:, 0]

    def get_config(self):
        return {**super().get_config(), "lookup": keras.saving.serialize_keras_object(self.lookup)}


def test_a_constructor_can_ask_a_loaded_lookup_for_its_size(tmp_path):
    city = keras.Input((1,), dtype="string")
    layer = Sized(keras.saving.serialize_keras_object(layers.StringLookup(vocabulary=["oslo"])))
    model = keras.Model(city, tpd.MultiCategoricalHead([3])(layer(city)))
    tpd.PolicyModel(model).save(tmp_path / "policy.keras")
    assert_acts_as(tpd.load_policy(tmp_path / "policy.keras"), model, WORDS)


@keras.saving.register_keras_serializable("tests")
class Late(keras.Model):
    """It makes one of its lookups in its first call, and an export must rebuild it."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.early, self.found = layers.StringLookup(), []
        self.embedding, self.memory = layers.Embedding(16, 2), layers.GRU(2, dropout=0.5)
        self.head = tpd.MultiCategoricalHead([3])

    def call(self, city):
        if not self.found:
            with tf.init_scope():
                self.found.append(layers.StringLookup(vocabulary=["oslo"]))
        ids = tf.concat([self.early(city), self.found[0](city)], 1)
        return self.head(self.memory(self.embedding(ids)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`build\\(\\)` was called", "ignore:Model .* had a build config")
def test_a_model_that_makes_a_lookup_when_called_keeps_every_vocabulary(tmp_path):
    model = Late()
    adapted(model.early)
    policy = tpd.PolicyModel(model, input_signature=keras.Input((1,), dtype="string", name="city"))
    model.found[0].set_vocabulary(["", "zürich", "a\nb"])
    policy.save(tmp_path / "late.keras")
    for path in (tmp_path / "late.keras", tpd.export_saved_model(policy, tmp_path)):
        assert_acts_as(tpd.load_policy(path), model, WORDS)


def test_a_lookup_that_the_config_does_not_make_is_not_silently_lost(tmp_path):
    model = model_of(adapted(layers.StringLookup()))
    config = tpd.PolicyModel(model).get_config()
    config["adapted"] = json.dumps(json.loads(config["adapted"]) * 2)
    with pytest.raises(ValueError, match=r"saved with 2 preprocessing layers.*constructor"):
        tpd.PolicyModel.from_config(config)


@pytest.mark.parametrize("kind", ["changed", "binary"])
def test_a_strict_lookup_that_knows_no_sample_token_is_named(tmp_path, kind):
    options = {"num_oov_indices": 0, "name": "strict"}
    if kind == "binary":
        model = model_of(layers.StringLookup(vocabulary=[b"\xff"], **options))
    else:
        user = keras.Input((1,), dtype="int64")
        ids = layers.IntegerLookup(vocabulary=[10, 11], **options)(user // 100)
        model = keras.Model(user, tpd.MultiCategoricalHead([3])(embedded(ids)))
    with pytest.raises(ValueError, match=r"\['strict'\].*num_oov_indices=1"):
        tpd.export_saved_model(model, tmp_path)


def test_the_sample_token_is_one_that_text_can_hold(tmp_path):
    model = model_of(layers.StringLookup(vocabulary=[b"\xff", b"oslo"], num_oov_indices=0))
    assert '["oslo"]' in invoke("inspect", tpd.export_saved_model(model, tmp_path)).output


@keras.saving.register_keras_serializable("tests")
class Reader(keras.Model):
    """Its config holds nothing that it has adapted to, and an export must rebuild it."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        kinds = {
            "city": "string_categorical",
            "age": "float_discretized",
            "pay": "float_normalized",
        }
        self.space = keras.utils.FeatureSpace(kinds, crosses=[("city", "age")], crossing_dim=4)
        self.words = layers.TextVectorization(output_sequence_length=2)
        self.counts = layers.TextVectorization(output_mode="tf_idf")
        self.embedding, self.memory = layers.Embedding(16, 2), layers.LSTM(2, dropout=0.5)
        self.head = tpd.MultiCategoricalHead([3])

    def call(self, inputs):
        read = self.memory(self.embedding(self.words(inputs["city"])))
        return self.head(tf.concat([self.space(inputs), read, self.counts(inputs["city"])], -1))


def numbers_and_words():
    numbers = np.arange(6, dtype="float32")[:, None]
    return {"city": WORDS, "age": numbers, "pay": 10 * numbers}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`build\\(\\)` was called")
def test_a_subclassed_model_keeps_what_its_layers_adapted_to(tmp_path):
    model, inputs = Reader(), numbers_and_words()
    model.space.adapt(tf.data.Dataset.from_tensor_slices(inputs).batch(6))
    adapted(model.words)
    adapted(model.counts)
    policy = tpd.PolicyModel(model)
    policy(inputs)
    policy.save(tmp_path / "reader.keras")
    for path in (tmp_path / "reader.keras", tpd.export_saved_model(policy, tmp_path)):
        assert_acts_as(tpd.load_policy(path), model, inputs)


@pytest.mark.slow
def test_a_feature_space_serves_on_its_own_inputs(tmp_path):
    inputs = numbers_and_words()
    kinds = {"city": "string_categorical", "age": "float_discretized", "pay": "float_normalized"}
    space = keras.utils.FeatureSpace(kinds)
    space.adapt(tf.data.Dataset.from_tensor_slices(inputs).batch(6))
    model = keras.Model(space.get_inputs(), tpd.GaussianHead(2)(space.get_encoded_features()))
    tpd.PolicyModel(model).save(tmp_path / "space.keras")
    loaded = keras.saving.load_model(tmp_path / "space.keras")
    assert_acts_as(tpd.load_policy(tpd.export_saved_model(loaded, tmp_path)), model, inputs)


def test_a_lookup_needs_a_vocabulary_and_act_follows_each_adapt(tmp_path):
    lookup, city = layers.StringLookup(name="cities"), keras.Input((1,), dtype="string")
    model = keras.Model(city, tpd.MultiCategoricalHead([3])(embedded(lookup(city))))
    policy = tpd.PolicyModel(model)
    for use in (
        lambda: policy.act("oslo"),
        lambda: policy.save(tmp_path / "policy.keras"),
        lambda: tpd.export_saved_model(policy, tmp_path),
    ):
        with pytest.raises(ValueError, match=r"'cities' has no vocabulary.*`adapt`"):
            use()
    for data in (WORDS[:2], WORDS[2:]):
        adapted(lookup, data)
        assert_acts_as(policy, model, WORDS)


def test_only_an_export_with_strings_has_format_3(shop):
    assert tpd.load_policy(shop[1] / "export").description["format_version"] == 3


def test_format_3_still_opens():
    # Its logits are the one-hot of a lookup in the file "oslo", "zürich"; `name` inverts that.
    reply = tpd.load_policy(FORMAT_3).run(["zürich", "oslo", "rome"], deterministic=True)
    assert reply["sample"].tolist() == [[2], [1], [0]]
    assert reply["name"].tolist() == [["zürich".encode()], [b"oslo"], [b"[UNK]"]]


def test_a_keras_file_with_adapted_lookups_still_opens():
    # Its logits are the one-hot of a lookup that was adapted to 3 x "oslo", 2 x "zürich" and "".
    policy = tpd.load_policy(Path(__file__).parents[2] / "model/policy_model_lookups.keras")
    assert policy.act(["", "zürich", "oslo", "x"], deterministic=True).tolist() == [
        [3],
        [2],
        [1],
        [0],
    ]
