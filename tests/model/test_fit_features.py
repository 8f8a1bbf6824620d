"""`fit`, `evaluate` and `predict` on strings, large ids, tables and actions as `act` gives them."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import special

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.model.test_cloning import evaluate, strategy_with
from tests.model.test_cloning_bounds import policy_of

slow = pytest.mark.slow

IDS = [2**60, 2**60 + 1]
COLUMNS = {"city": ["Köln", "", "Oslo", "unknown"], "user": [IDS[1], IDS[0], 7, IDS[1]]}
# The logits are the sum of two one-hots, in which an unknown value has the index 0.
LOGITS = np.eye(3)[[1, 0, 2, 0]] + np.eye(3)[[2, 1, 0, 2]]
ACTIONS = np.array([1, 2, 2, 0])
LOG_PROBS = special.log_softmax(LOGITS, -1)[np.arange(4), ACTIONS]


def lookup_policy(arrange=dict, **options):
    city = keras.Input((1,), dtype="string", name="city")
    user = keras.Input((1,), dtype="int64", name="user")
    logits = keras.layers.StringLookup(vocabulary=["Köln", "Oslo"], output_mode="multi_hot")(city)
    logits += keras.layers.IntegerLookup(vocabulary=IDS, output_mode="multi_hot")(user)
    head = tpd.MultiCategoricalHead([3], kernel_initializer="identity")
    inputs = {"city": city, "user": user} if arrange is dict else [user, city]
    policy = tpd.PolicyModel(keras.Model(inputs, head(logits)))
    policy.compile(keras.optimizers.SGD(0.0), **options)
    return policy


def layouts():
    table = pd.DataFrame(COLUMNS | {"time": pd.Timestamp("2020-01-01"), "note": None})
    users, encoded = np.array(COLUMNS["user"]), [x.encode() for x in COLUMNS["city"]]
    return {
        "lists": COLUMNS,
        "table": table,
        "categories": table.astype({"city": "category", "user": "Int64"}),
        "series": dict(table),
        "unicode": {"city": np.array(COLUMNS["city"]), "user": users},
        "bytes": {"city": np.array(encoded)[:, None], "user": users[:, None]},
        "objects": {"city": np.array(encoded, object), "user": users.astype(object)},
    }


@pytest.mark.parametrize("arrange", [dict, pytest.param(list, marks=slow)])
def test_every_layout_of_columns_gives_the_same_numbers(arrange):
    policy = lookup_policy(arrange, run_eagerly=True)
    for name, x in layouts().items():
        print(name)  # Shows which one failed.
        assert_close(evaluate(policy, x, ACTIONS)["log_prob"], LOG_PROBS.mean())
        assert_close(policy.train_on_batch(x, ACTIONS, return_dict=True)["loss"], -LOG_PROBS.mean())
        assert_close(policy.predict(x, verbose=0)["params"], LOGITS)
        assert_close(policy.predict_on_batch(x)["params"], LOGITS)


@slow
def test_fit_takes_a_table_a_data_set_and_a_generator():
    policy, table = lookup_policy(), layouts()["table"]
    history = policy.fit(table, pd.Series(ACTIONS), validation_split=0.25, verbose=0).history
    assert_close(
        history["log_prob"] + history["val_log_prob"], [LOG_PROBS[:3].mean(), LOG_PROBS[3]]
    )
    rows = tf.data.Dataset.from_tensor_slices((COLUMNS | {"unused": [1.0] * 4}, ACTIONS)).batch(3)
    for data in (rows, (x for x in [(table, ACTIONS)])):
        options = {"validation_data": (table, ACTIONS), "shuffle": False, "verbose": 0}
        history = policy.fit(data, **options).history
        assert_close(history["log_prob"] + history["val_log_prob"], [LOG_PROBS.mean()] * 2)


def test_replicas_refuse_strings_by_name():
    with strategy_with(2).scope():
        policy = lookup_policy()
    with pytest.raises(TypeError, match=r"'x/city' is string.* fit on one device"):
        policy.fit(layouts()["table"], ACTIONS, verbose=0)


def test_a_missing_column_or_value_is_named():
    policy, table = lookup_policy(run_eagerly=True), layouts()["table"]
    with pytest.raises(ValueError, match=r"lacks \['user'\]"):
        evaluate(policy, table.drop(columns="user"), ACTIONS)
    with pytest.raises(TypeError, match=r"city.* must hold strings.* row 1"):
        evaluate(policy, table.assign(city=["Oslo", None, "", ""]), ACTIONS)
    with pytest.raises(TypeError, match=r"'city' .* must hold strings. Received: 3"):
        evaluate(policy, table.assign(city=3), ACTIONS)


def test_a_table_of_numbers_is_one_matrix_for_a_lone_input():
    head = tpd.MultiCategoricalHead([3], project=False)
    policy = tpd.PolicyModel(keras.Sequential([keras.Input((3,)), head]))
    policy.compile(run_eagerly=True)
    assert_close(evaluate(policy, pd.DataFrame(LOGITS), ACTIONS)["log_prob"], LOG_PROBS.mean())


def hashed(inputs):
    return keras.layers.Hashing(64, output_mode="multi_hot")(inputs["city"])


def vectorized(inputs):
    words = ["köln", "oslo", "unknown"]
    return keras.layers.TextVectorization(vocabulary=words, output_mode="multi_hot")(inputs["city"])


def from_feature_space(inputs):
    space = keras.utils.FeatureSpace({"city": "string_categorical"})
    space.adapt(tf.data.Dataset.from_tensor_slices({"city": COLUMNS["city"]}))
    inputs |= space.get_inputs()
    return space.get_encoded_features()


@slow
@pytest.mark.parametrize("encode", [hashed, vectorized, from_feature_space])
def test_a_policy_learns_through_each_of_keras_s_text_layers(encode):
    inputs = {"city": keras.Input((1,), dtype="string", name="city")}
    outputs = tpd.MultiCategoricalHead([3])(encode(inputs))
    policy = tpd.PolicyModel(keras.Model(inputs, outputs))
    policy.compile(keras.optimizers.Adam(0.3))
    policy.fit(layouts()["table"], ACTIONS, epochs=15, verbose=0)
    assert policy.act(layouts()["table"], deterministic=True)[:, 0].tolist() == ACTIONS.tolist()


def test_xla_gives_way_to_strings_in_a_subclassed_model():
    class ByLength(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = tpd.GaussianHead(1, condition_sigma=False, project=False)

        def call(self, inputs):
            return self.head(tf.cast(tf.strings.length(inputs["city"]), tf.float32))

    policy = tpd.PolicyModel(ByLength())
    policy.compile(jit_compile=True)
    with pytest.warns(UserWarning, match="XLA can't take strings"):
        outputs = policy.predict(dict(pd.DataFrame(COLUMNS)), verbose=0)
    assert outputs["params"][:, 0].tolist() == [5, 0, 4, 7]


def test_a_later_call_may_add_an_axis_to_its_labels():
    policy = policy_of(tpd.MultiCategoricalHead([3]), keras.optimizers.SGD(0.0))
    x = np.zeros((4, 1), np.float32)
    rows = tf.data.Dataset.from_tensor_slices((x, ACTIONS)).batch(3)
    for data in ([x, ACTIONS], [x, ACTIONS[:, None]], [rows]):
        assert_close(policy.fit(*data, shuffle=False, verbose=0).history["loss"], [np.log(3)])


@pytest.mark.parametrize("rows", [2, 5])
def test_the_actions_that_act_returns_for_a_one_of_can_be_fitted(rows):
    space = spaces.OneOf([spaces.Discrete(3, start=1), spaces.Box(-1, 1, (2,))])
    policy = policy_of(tpd.head_for_space(spaces.Dict(move=space)), run_eagerly=True)
    x, seeds = np.ones((rows, 1), np.float32), np.arange(rows)
    drawn = np.mean(policy(x, seed=seeds)["total_log_probs"])
    assert_close(policy.fit(x, policy.act(x, seed=seeds), verbose=0).history["log_prob"], [drawn])


@pytest.mark.slow
def test_fit_works_once_refused_labels_are_corrected():
    head = tpd.MultiCategoricalHead([3], kernel_initializer="zeros")
    policy, inputs = tpd.PolicyModel(keras.Sequential([keras.Input((2,)), head])), np.ones((4, 2))
    policy.compile("adam", metrics=["mae"])
    for method in (policy.evaluate, policy.fit):
        with pytest.raises(TypeError, match="Received strings"):
            method(inputs, np.array(list("abab")), verbose=0)
    labels = np.array([0, 1, 0, 1])
    assert policy.evaluate(inputs, labels, verbose=0)[0] == pytest.approx(np.log(3))
    assert policy.fit(inputs, labels, verbose=0).history["loss"] == pytest.approx([np.log(3)])
