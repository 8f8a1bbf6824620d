"""`log_prob`, `evaluate` and a call of the model read the same data alike, or all refuse it."""

import functools

import keras
import numpy as np
import pandas as pd
import pytest

import tf_policy_dists as tpd
from tests.checks import assert_close

# Each model scores its two actions with the logits [0, z], for the z that it reads from a row.
Z = np.array([1.0, 2.0, 1.0])
ACTIONS, OTHERS = np.ones(3, int), {"reward": [5, 6, 7]}


def policy_of(inputs, z):
    logits = keras.ops.stack([0 * z, z], -1)
    policy = tpd.PolicyModel(
        keras.Model(inputs, tpd.MultiCategoricalHead([2], project=False)(logits))
    )
    policy.compile("sgd", jit_compile=False)
    return policy


@functools.cache
def vector():
    x = keras.Input((2,), name="x")
    return policy_of(x, x[:, 1])


@functools.cache
def prices():
    x = keras.Input((None,), name="prices")
    return policy_of(x, x[:, 0])


@functools.cache
def ids():
    uid = keras.Input((1,), dtype="int32", name="uid")
    return policy_of(uid, keras.ops.cast(uid[:, 0], "float32"))


def readings(policy, data):
    yield lambda: policy.log_prob(data, ACTIONS).mean()
    yield lambda: policy.evaluate(data, ACTIONS, verbose=0, return_dict=True)["log_prob"]
    yield lambda: np.mean(policy(data, given_action=ACTIONS)["total_log_probs"])


@pytest.mark.parametrize(
    ("build", "columns"),
    [
        (vector, {"x": -Z, "y": Z}),
        (vector, {"x": [[9, z] for z in Z], **OTHERS}),
        (prices, {"prices": [[z, 9] for z in Z], **OTHERS}),
        (ids, {"uid": Z, **OTHERS}),
    ],
)
def test_a_table_gives_the_same_log_probs(build, columns):
    for read in readings(build(), pd.DataFrame(columns)):
        assert_close(read(), np.mean(Z - np.logaddexp(0, Z)))


@pytest.mark.parametrize(
    ("build", "data", "words"),
    [
        (prices, pd.DataFrame({"price": Z, **OTHERS}), r"columns \['price', 'reward'\]"),
        (ids, pd.DataFrame({"item": [1, 2, 1]}), r"columns \['item'\]"),
        (vector, pd.DataFrame({"a": Z, "b": [1.0, 2.0, "n/a"]}), "must hold numbers.* row 2"),
        (ids, np.array([[1], [2], [2**32 + 1]]), "fit int32.* row 2"),
        (ids, np.array([[1], [1.5], [1]]), "whole numbers.* row 1"),
    ],
)
def test_data_that_would_be_misread_is_refused(build, data, words):
    for read in readings(build(), data):
        with pytest.raises((ValueError, TypeError), match=words):
            read()


def test_a_table_can_be_one_observation_and_a_column_of_one_row_is_a_batch():
    window = keras.Input((3, 2))
    policy = policy_of(window, window[:, 1, 0])
    assert_close(policy.log_prob(pd.DataFrame({"a": Z, "b": 0}), 1), 2 - np.logaddexp(0, 2))
    assert vector().act(pd.Series({"x": 1.0, "y": 2.0})).shape == (1,)
    assert ids().act({"uid": pd.Series([1])}).shape == (1, 1)


def test_fit_does_not_guess_which_columns_a_subclassed_model_takes():
    class Subclassed(keras.Model):
        def call(self, inputs):
            raise AssertionError

    policy = tpd.PolicyModel(Subclassed())
    policy.compile("sgd")
    with pytest.raises(ValueError, match="dict of just those columns"):
        policy.fit(pd.DataFrame({"city": ["a", "b", "c"], **OTHERS}), ACTIONS)
