"""Strings, DataFrames and their rows reach a model's inputs unchanged, or are refused by name."""

import functools

import keras
import numpy as np
import pandas as pd
import pytest

import tf_policy_dists as tpd
from tests.acting.echo import echoes

BIG = 2**60 + 1
TEXTS = ["oslo", "", "zürich 東京"]
BYTES = [[text.encode()] for text in TEXTS]
INPUTS = {
    "city": ((1,), "string"),
    "id": ((), "int64"),
    "price": ((1,), "float32"),
    "member": ((), "bool"),
    "tags": ((None,), "string"),
    "vector": ((2,), "float32"),
    "action_mask": ((3,), "bool"),
}


@functools.cache
def policy(*names):
    """A uniform policy over 3 actions, whose output `echo/NAME` is the input NAME."""
    inputs = {x: keras.Input(INPUTS[x][0], dtype=INPUTS[x][1], name=x) for x in names or INPUTS}
    first = next(iter(inputs.values()))
    if first.dtype == "string":
        first = keras.layers.Hashing(2)(first)
    zeros = keras.layers.Rescaling(0.0)(keras.ops.cast(keras.layers.Flatten()(first), "float32"))
    outputs = tpd.MultiCategoricalHead([3])(zeros, action_mask=inputs.get("action_mask"))
    echo = {name: keras.layers.Identity()(x) for name, x in inputs.items()}
    return tpd.PolicyModel(keras.Model(inputs, {**outputs, "echo": echo}))


def logs(**changes):
    columns = {
        "reward": [0.5, None, 1.0],
        "city": TEXTS,
        "id": [BIG, 2, 3],
        "price": [1.5, 2, 3],
        "member": [True, False, True],
        "tags": [["a", ""], ["b\0", "é"], ("c", "d")],
        "vector": list(np.arange(6.0).reshape(3, 2)),
        "action_mask": [[1, 0, 0], [0, 1, 0], [0, 1, 1]],
    }
    return pd.DataFrame(columns | changes).set_axis([7, 7, -1])


EXPECTED = {
    "city": BYTES,
    "id": [BIG, 2, 3],
    "price": [[1.5], [2], [3]],
    "member": [True, False, True],
    "tags": [[b"a", b""], [b"b\0", "é".encode()], [b"c", b"d"]],
    "vector": [[0, 1], [2, 3], [4, 5]],
    "action_mask": [[True, False, False], [False, True, False], [False, True, True]],
}


@pytest.mark.parametrize(
    "column",
    [
        TEXTS,
        [text.encode() for text in TEXTS],
        [[text] for text in TEXTS],
        np.array(TEXTS),
        np.char.encode(TEXTS),
        np.array(TEXTS, object),
        np.array(TEXTS, np.dtypes.StringDType()),
        *(pd.Series(TEXTS, [2, 1, 0], dtype) for dtype in ("string", "category", object)),
    ],
)
def test_every_kind_of_string_gives_the_same_bytes(column):
    assert echoes(policy("city").run(column)) == {"city": BYTES}
    if isinstance(column, np.ndarray):
        assert policy("city")({"city": column[:, None]})["echo"]["city"].numpy().tolist() == BYTES


@pytest.mark.parametrize("text", ["a\0", b"\xff\0"])
def test_one_string_is_one_observation_and_keeps_every_byte(text):
    expected = text.encode() if isinstance(text, str) else text
    assert echoes(policy("city").run(text)) == {"city": [expected]}


@pytest.mark.parametrize(
    "dtypes", [{}, {"city": "category", "id": "Int64", "price": "Float64", "member": "boolean"}]
)
def test_a_dataframe_feeds_each_input_from_its_column(dtypes):
    frame = logs().astype(dtypes)
    assert echoes(policy().run(frame)) == EXPECTED
    assert echoes(policy().run({name: frame[name] for name in INPUTS})) == EXPECTED
    assert {name: x.numpy().tolist() for name, x in policy()(frame)["echo"].items()} == EXPECTED
    np.testing.assert_allclose(np.exp(policy().log_prob(frame, pd.Series([0, 0, 2]))), [1, 0, 0.5])
    np.testing.assert_allclose(policy().distribution(frame).entropy(), [0, 0, np.log(2)], atol=1e-6)


def test_a_dataframe_of_one_row_is_a_batch_and_a_row_is_not():
    frame, first = logs(), {name: rows[0] for name, rows in EXPECTED.items()}
    assert echoes(policy().run(frame.iloc[:1])) == {name: [x] for name, x in first.items()}
    assert policy().act({name: frame[name].to_numpy()[:1] for name in INPUTS}).tolist() == [[0]]
    for row in (frame.iloc[0], frame[list(INPUTS)].iloc[0].to_dict()):
        assert policy().act(row).tolist() == [0]
        assert policy().run(row)["echo/id"] == BIG


def test_a_mask_column_may_be_the_argument():
    frame = logs().rename(columns={"action_mask": "allowed"})
    assert policy().act(frame, frame["allowed"], deterministic=True).tolist() == [[0], [1], [1]]
    with pytest.raises(ValueError, match="action_mask"):
        policy().act(frame)


def test_a_model_with_one_input_takes_its_column_or_a_table_of_its_entries():
    assert echoes(policy("city").run(logs())) == {"city": BYTES}
    assert echoes(policy("city").run(logs().iloc[0])) == {"city": BYTES[0]}
    assert echoes(policy("price").run(logs()["price"])) == {"price": EXPECTED["price"]}
    entries = pd.DataFrame(EXPECTED["vector"], columns=["left", "right"])
    assert echoes(policy("vector").run(entries)) == {"vector": EXPECTED["vector"]}
    assert echoes(policy("vector").run(entries.iloc[1])) == {"vector": [2, 3]}
    with pytest.raises(ValueError, match=r"'city'.* columns \['town'\]"):
        policy("city").act(pd.DataFrame({"town": TEXTS}))


def test_large_ids_stay_exact_beside_floats_or_are_refused():
    assert echoes(policy("id").run([BIG, 2.0])) == {"id": [BIG, 2]}
    with pytest.raises(ValueError, match=r"'id'.*may have rounded"):
        policy("id", "price").act(logs()[["id", "price"]].iloc[0])  # pandas makes this row floats.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"city": ["a", None, "c"]}, r"'city'.* strings.*(nan|None) in row 1"),
        ({"city": pd.array(["a", "b", None], "string")}, r"'city'.* strings.*<NA> in row 2"),
        ({"city": pd.Categorical(["a", None, "c"])}, r"'city'.* strings.*nan in row 1"),
        ({"city": ["a", 5, "c"]}, r"'city'.* strings.*5 in row 1"),
        ({"city": [1, 2, 3]}, r"'city'.* strings.*1 in row 0"),
        ({"city": pd.Series(["a", "\ud800", "c"], dtype=object)}, r"'city'.*Unicode.* in row 1"),
        ({"tags": [["a"], ["b"], [7]]}, r"'tags'.* strings.*7 in row 2"),
        ({"tags": [["a"], ["b", "c"], ["d"]]}, r"'tags'.*row 1 is \['b', 'c'\]. Pad"),
        ({"tags": TEXTS}, r"'tags'.*each cell"),
        ({"vector": [[1, 2], None, [1, 2]]}, r"'vector'.*row 1 is None"),
        ({"price": ["1", "2", "3"]}, r"'price'.* numbers.*'1' in row 0"),
        ({"price": pd.array([1, None, 3], "Float64")}, r"'price'.*NaN in the rows \[1\]"),
        ({"price": pd.to_datetime([1, 2, 3])}, r"'price'.* numbers"),
        ({"id": pd.array([1, None, 3], "Int64")}, r"'id'.*whole numbers.*nan in row 1"),
        ({"id": pd.array([BIG, None, 3], "Int64")}, r"'id'.* in row 1"),
        ({"id": [1, 2, 2**70]}, r"'id'.*fit int64.* in row 2"),
        ({"member": pd.array([True, None, True], "boolean")}, r"'member'.*<NA> in row 1"),
    ],
)
def test_a_bad_cell_is_refused_with_its_column_and_row(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        policy().act(logs(**change))


def test_a_missing_column_is_named():
    with pytest.raises(ValueError, match=r"lacks \['id'\]"):
        policy().act(logs().drop(columns="id"))


def test_a_call_of_the_model_refuses_the_wrong_kind_of_array():
    with pytest.raises(TypeError, match=r"'city'.* strings"):
        policy("city")({"city": np.ones((2, 1))})
    with pytest.raises(TypeError, match=r"'price'.* numbers"):
        policy("price")({"price": np.array([["1"]])})
