"""How the inputs, outputs and heads of differently shaped models are found and named."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_policy_dists as tpd
from tests.acting.echo import loaded

GAUSSIAN_KEYS = {
    "sample",
    "raw_sample",
    "log_probs",
    "total_log_probs",
    "entropy",
    "params",
    "valid",
}


def describe(model, **options):
    return loaded(tpd.PolicyModel(model, **options)).description


def roles(description):
    types = ("shape", "dtype", "head_dtype", "model_dtype")
    return {
        name: {key: value for key, value in entry.items() if key not in types}
        for name, entry in description["inputs"].items()
    }


def model_returning(arrange):
    observation = keras.Input((3,), name="observation")
    action = tpd.GaussianHead(2, name="arm")(observation)
    return keras.Model(
        observation, arrange(action, keras.layers.Dense(1, name="critic")(observation))
    )


@pytest.mark.parametrize(
    ("arrange", "prefix", "others"),
    [
        (lambda action, value: action | {"value": value}, "", {"value"}),
        (lambda action, value: [action, value], "", {"critic"}),
        (lambda action, value: {"policy": action, "v": [value]}, "policy/", {"v/0"}),
        (lambda action, value: {"action": action["sample"]}, "", {"action"}),
        (lambda action, value: action["sample"], "", set()),
    ],
    ids=["merged", "list", "nested", "renamed", "sample only"],
)
def test_outputs_are_the_heads_and_the_models_others(arrange, prefix, others):
    description = describe(model_returning(arrange))
    of_head = {prefix + key for key in GAUSSIAN_KEYS}
    assert set(description["outputs"]) == of_head | others | {"log_propensity"}
    assert description["action"] == f"{prefix}sample"
    assert list(description["signatures"]["evaluate"]) == ["given_action"]


def test_listed_heads_are_named_after_their_layers_and_act_as_a_tuple():
    observation, mask = keras.Input((3,)), keras.Input((2,), name="allowed")
    arm = tpd.GaussianHead(2, name="arm")(observation)
    grip = tpd.MultiCategoricalHead([2], name="grip")(arm["sample"], action_mask=mask)
    description = describe(keras.Model([observation, mask], [arm, grip]))
    assert description["action_space"]["type"] == "Tuple"
    assert description["action"] == ("arm/sample", "grip/sample")
    assert list(description["signatures"]["evaluate"]) == ["given_action/arm", "given_action/grip"]
    assert roles(description)["allowed"] == {"role": "mask", "part": "1"}


@pytest.mark.parametrize(
    "pick", [lambda out: out, lambda out: out["sample"]], ids=["all", "sample"]
)
def test_listed_heads_act_in_the_order_of_the_list_whichever_is_called_first(pick):
    observation, mask = keras.Input((3,)), keras.Input((2,), name="allowed")
    arm = tpd.GaussianHead(2, name="arm")(observation)
    grip = tpd.MultiCategoricalHead([2], name="grip")(arm["sample"], action_mask=mask)
    value = keras.layers.Dense(1)(observation)
    description = describe(keras.Model([observation, mask], [value, pick(grip), pick(arm)]))
    assert description["action"] == ("grip/sample", "arm/sample")
    kinds = [space["type"] for space in description["action_space"]["spaces"]]
    assert kinds == ["MultiDiscrete", "Box"]
    assert roles(description)["allowed"]["part"] == "0"


def test_heads_take_the_keys_of_their_returned_samples():
    observation, mask = keras.Input((3,)), keras.Input((2,), name="allowed")
    outputs = {
        "aim": tpd.GaussianHead(2)(observation)["sample"],
        "move": tpd.MultiCategoricalHead([2])(observation, action_mask=mask)["sample"],
    }
    description = describe(keras.Model([observation, mask], outputs))
    assert description["action"] == {"aim": "aim/sample", "move": "move/sample"}
    assert roles(description)["allowed"]["part"] == "move"


@pytest.mark.parametrize(
    "change",
    [lambda out: keras.ops.cast(out["sample"], "float32") / 2, lambda out: out["sample"][:, :1]],
    ids=["fractions", "fewer branches"],
)
def test_a_sample_that_acting_would_distort_is_refused(change):
    observation = keras.Input((3,))
    out = tpd.MultiCategoricalHead([3, 2])(observation)
    with pytest.raises(ValueError, match=r"Output 'sample' must keep.*another key"):
        describe(keras.Model(observation, out | {"sample": change(out)}))


def test_an_unnamed_input_has_one_name_in_every_export(tmp_path):
    model = keras.Sequential([keras.Input((3,)), tpd.GaussianHead(2)])
    model.save(tmp_path / "model.keras")
    built_by_a_call = keras.Sequential([tpd.GaussianHead(2)])
    built_by_a_call(np.zeros((7, 3)))
    for each in (model, keras.saving.load_model(tmp_path / "model.keras"), built_by_a_call):
        assert describe(each)["inputs"]["observation"]["shape"] == [None, 3]


def test_masks_and_state_are_found_under_other_names():
    names = ("state", "legal_moves", "legal_jumps", "memory_in", "h")
    state, moves, jumps, memory, h = (keras.Input((2,), name=name) for name in names)
    features = state + memory + h
    action = tpd.MultiCategoricalHead([2, 2])(features, action_mask=[moves, jumps])
    outputs = action | {"memory_out": features, "new_h": 2 * features}
    model = keras.Model([moves, state, jumps, memory, h], outputs)
    assert roles(describe(model)) == {
        "legal_moves": {"role": "mask", "part": "0"},
        "state": {"role": "observation", "position": 0},
        "legal_jumps": {"role": "mask", "part": "1"},
        "memory_in": {"role": "state", "next": "memory_out"},
        "h": {"role": "observation", "position": 1},
    }
    assert roles(describe(model, state={"h": "new_h"}))["h"] == {"role": "state", "next": "new_h"}
    with pytest.raises(ValueError, match="Received: 'h': 'next_h'"):
        describe(model, state={"h": "next_h"})
    with pytest.raises(ValueError, match="one dtype and one fixed shape"):
        describe(model, state={"h": "params"})


def test_a_behaviour_cloning_model_is_served_without_its_action_input():
    observation, expert = keras.Input((3,), name="observation"), keras.Input((2,), name="expert")
    model = keras.Model(
        [observation, expert], tpd.GaussianHead(2)(observation, given_action=expert)
    )
    assert list(describe(model)["inputs"]) == ["observation"]


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.head = tpd.MultiCategoricalHead([3])

    def call(self, inputs):
        return self.head(inputs["observation"], action_mask=inputs["legal"])


def test_a_subclassed_model_needs_weights_and_a_signature(tmp_path):
    model = Subclassed()
    signature = {"observation": keras.Input((2,)), "legal": tf.TensorSpec([None, 3], tf.int8)}
    with pytest.raises(ValueError, match="Call it once first"):
        tpd.export_saved_model(model, tmp_path, input_signature=signature)
    model({"observation": tf.zeros((1, 2)), "legal": tf.ones((1, 3))})
    with pytest.raises(ValueError, match="input_signature="):
        tpd.export_saved_model(model, tmp_path)
    with pytest.raises(TypeError, match=r"keras\.Input or tf\.TensorSpec"):
        describe(model, input_signature=(None, 2))
    entry = describe(model, input_signature=signature)["inputs"]["legal"]
    role = {"role": "mask", "part": "", "head_dtype": "int8", "model_dtype": "int8"}
    assert entry == {"dtype": "int32", "shape": [None, 3], **role}
