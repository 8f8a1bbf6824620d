"""A mask that is forgotten, or that a cast or a missing axis would make ambiguous, is refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_policy_dists as tpd
from tests.serving import models

FORGOTTEN = "none was given for its inputs.*all Trues"
CODES = np.int8([1, 2, 0])


@pytest.mark.parametrize("name", ["saved_model", "policy.tflite", "policy.onnx"])
def test_a_stored_export_needs_its_mask(name):
    policy = tpd.load_policy(models.FORMAT_1 / name)
    for method in (policy.act, policy.run):
        for observation in (np.zeros(5), {"observation": np.zeros(5), "action_mask": None}):
            with pytest.raises(ValueError, match=FORGOTTEN):
                method(observation)
        with pytest.raises(ValueError, match=FORGOTTEN):
            method(np.zeros(5), {})


class MaskIfGiven(keras.Model):
    def __init__(self):
        super().__init__()
        self.head = tpd.MultiCategoricalHead([3])

    def call(self, inputs):
        return self.head(inputs["x"], action_mask=inputs.get("legal"))


@pytest.mark.parametrize("rest", [{}, {"legal": None}])
def test_a_policy_model_needs_its_mask_on_every_path(rest):
    signature = {"x": keras.Input((2,)), "legal": keras.Input((3,))}
    policy, x = tpd.PolicyModel(MaskIfGiven(), input_signature=signature), np.zeros((4, 2))
    policy.compile()
    for call in (
        lambda: policy.act(x),
        lambda: policy.log_prob(x, [0] * 4),
        lambda: policy({"x": x} | rest),
        lambda: policy.distribution({"x": x} | rest),
        lambda: policy.predict({"x": x}, verbose=0),
        lambda: policy.fit({"x": x}, np.zeros(4, int), verbose=0),
        lambda: policy.evaluate({"x": x}, np.zeros(4, int), verbose=0),
    ):
        with pytest.raises(ValueError, match=FORGOTTEN):
            call()


def test_an_environment_without_masks_cant_evaluate_a_masked_policy():
    x, mask = keras.Input((4,)), keras.Input((2,))
    model = keras.Model([x, mask], tpd.MultiCategoricalHead([2])(x, action_mask=mask))
    with pytest.raises(ValueError, match="mask"):
        tpd.evaluate(model, "CartPole-v1", episodes=1)


def test_each_mask_input_needs_a_mask_or_an_explicit_none():
    x, masks = keras.Input((2,), name="x"), {key: keras.Input((2,), name=key) for key in "ab"}
    heads = {key: tpd.MultiCategoricalHead([2], project=False) for key in "ab"}
    outputs = {key: head(x, action_mask=masks[key]) for key, head in heads.items()}
    policy = tpd.PolicyModel(keras.Model({"x": x, **masks}, outputs))
    assert policy.act([1, 0], {"a": [0, 1], "b": None}, True) == {"a": [1], "b": [0]}
    with pytest.raises(ValueError, match=r"its inputs \['b'\]"):
        policy.act([1, 0], {"a": [0, 1]})


def bits_policy(dtype, cast=None):
    logits, mask = keras.Input((3,)), keras.Input((3,), dtype=dtype)
    received = keras.ops.cast(mask, cast) if cast else mask
    output = tpd.BernoulliHead(3, project=False)(logits, action_mask=received)
    return tpd.PolicyModel(keras.Model([logits, mask], output))


@pytest.mark.parametrize(
    ("dtype", "cast"), [("float32", None), ("int32", None), ("bool", None), ("int8", "bool")]
)
def test_gymnasiums_codes_never_force_a_bit_through_an_input_of_flags(dtype, cast):
    policy = bits_policy(dtype, cast)
    assert policy.act([1, 1, 1], np.int8([2, 2, 0]), True).tolist() == [1, 1, 0]
    with pytest.raises(ValueError, match="forbids a bit to be 0"):
        policy.act(np.zeros(3), CODES)
    for call in (policy, policy.distribution, tf.function(policy)):
        with pytest.raises(ValueError, match="changes its meaning"):
            call([np.zeros((1, 3)), np.int8([[1, 0, 0]])])


@pytest.mark.parametrize(("dtype", "cast"), [("int8", None), ("float32", "int8")])
def test_an_input_of_codes_takes_codes_and_flags(dtype, cast):
    policy = bits_policy(dtype, cast)
    assert policy.act([-1, -1, 1], CODES, True).tolist() == [1, 0, 0]
    assert policy.act([-1, 1, 1], [True, True, False], True).tolist() == [0, 1, 0]
    logits = np.float32([[-1, -1, 1]])
    assert policy([logits, CODES[None]], deterministic=True)["sample"].numpy().sum() == 1
    with pytest.raises(ValueError, match="changes its meaning"):
        policy([logits, np.ones((1, 3), bool)])


@pytest.mark.parametrize(("dtype", "wrong"), [("float32", CODES), ("int32", CODES), ("int8", 3)])
def test_in_a_graph_a_mask_without_a_meaning_makes_its_row_invalid(dtype, wrong):
    mask = np.array([[2, 2, 0], np.broadcast_to(wrong, 3), [1, 1, 0]], dtype)
    outputs = tf.function(bits_policy(dtype).model)([np.zeros((3, 3)), mask])
    assert outputs["valid"].numpy().tolist() == [True, False, True]


def test_a_mask_for_each_sequence_is_not_read_along_time():
    x, mask = keras.Input((None, 3)), keras.Input((None, 3))
    head = tpd.MultiCategoricalHead([3], project=False)
    policy = tpd.PolicyModel(keras.Model([x, mask], head(x, action_mask=mask)))
    with pytest.raises(ValueError, match="each of the 3 sequences, or one for each step"):
        policy.act(np.zeros((3, 3, 3)), np.eye(3))
    assert policy.act(np.zeros((2, 3, 3)), np.eye(3))[..., 0].tolist() == [[0, 1, 2]] * 2
