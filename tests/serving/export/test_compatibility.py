"""Today's exports keep the first release's signatures, and stored exports still act."""

import json

import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.command_line import invoke
from tests.serving import models
from tests.serving.c_api import Session
from tests.serving.signatures import signatures_of

pytestmark = pytest.mark.slow

STORED = {"": "saved_model/1", ".tflite": "policy.tflite", ".onnx": "policy.onnx"}
# `signatures_of` the first release's exports of `agent_model`, by suffix. Never rewrite it.
AGENT_SIGNATURES = models.FORMAT_1.with_name("released_agent_signatures.json")
# Format 1 once it had checksums, bounds and int8. The model takes a Discrete(3, start=2), and its
# logits are the one-hot of that times 4, from a dense layer. Never rewrite these either.
WITH_CHECKSUMS = models.FORMAT_1.with_name("format_1_checksums")
# Format 1 once it had `head_dtype`, `model_dtype` and `example_shape`. The model takes uint8 codes
# of an open length of at most 20, and a float32 mask for two bits whose logits are 0.
WITH_DTYPES = models.FORMAT_1.with_name("format_1_dtypes")
# Format 2: a slate of 2 and a branch of 2 for each of any number of items, with scores of 0.
FORMAT_2 = models.FORMAT_1.with_name("format_2")
# Format 3 in every kind of file. The SavedModel has `serve_examples`, and its weights as constants.
# The model looks up a `city`, and a dense layer gives these logits. The last city is unknown to it.
WITH_EXAMPLES = models.FORMAT_1.with_name("format_3_examples")
CITY_LOGITS = {"oslo": [1.5, 0], "zürich": [0, 2], "rome": [0.5, 0]}


def with_propensity(released):
    """The released signatures, with the one output that each has gained."""
    gained = {"log_propensity": "float32 [None]"}
    return {name: x | {"outputs": x["outputs"] | gained} for name, x in released.items()}


@pytest.mark.parametrize("suffix", STORED)
def test_one_head_keeps_its_signatures(suffix, exports):
    path = exports(models.two_branches).path(suffix)
    assert signatures_of(path) == with_propensity(signatures_of(models.FORMAT_1 / STORED[suffix]))


@pytest.mark.parametrize("suffix", STORED)
def test_several_heads_with_nested_inputs_and_state_keep_their_signatures(suffix, agent_export):
    released = json.loads(AGENT_SIGNATURES.read_text())[suffix]
    assert signatures_of(agent_export(suffix)) == with_propensity(released)


@pytest.mark.parametrize("name", STORED.values())
def test_the_first_releases_exports_sample_and_score_within_their_mask(name):
    policy = tpd.load_policy(models.FORMAT_1 / name)
    outputs = policy.run(np.zeros((200, 5)), action_mask=[1, 0, 1, 0, 1])
    assert {*map(tuple, outputs["sample"].tolist())} == {(0, 1), (2, 1)}
    np.testing.assert_allclose(outputs["total_log_probs"], np.log(0.5), rtol=1e-5)


@pytest.mark.parametrize("name", [*STORED.values(), "int8.tflite"])
def test_stored_exports_with_checksums_and_bounds_act(name):
    policy = tpd.load_policy(WITH_CHECKSUMS / name)
    assert policy.act([4, 2, 3], deterministic=True).tolist() == [[2], [0], [1]]
    with pytest.raises(ValueError, match="from 2 to 4"):
        policy.act(5)


def test_a_stored_export_keeps_its_dtypes_and_its_example_shape():
    policy = tpd.load_policy(WITH_DTYPES)
    assert_close(policy.log_prob([7, 255], [1, 0], [True, False]), np.log(0.5))
    with pytest.raises(ValueError, match="fit uint8"):
        policy.act([7, 256], [True, False])
    with pytest.raises(ValueError, match="forbids a bit to be 0"):
        policy.act([7, 255], np.int8([1, 2]))
    printed = invoke("inspect", WITH_DTYPES).output
    assert f'"codes":[{",".join("0" * 16)}]' in "".join(printed.split())


@pytest.mark.parametrize("name", ["policy.tflite", "policy.onnx"])
def test_stored_exports_with_candidates_and_units_act(name):
    policy, items = tpd.load_policy(FORMAT_2 / name), np.zeros((5, 3))
    action = policy.act({"query": np.zeros(2), "items": items[:1]}, deterministic=True)
    assert (action["slate"].tolist(), action["units"].tolist()) == ([0, -1], [[0]])
    outputs = policy.run({"query": np.zeros(2), "items": items})
    assert_close(outputs["slate/total_log_probs"], [-np.log(5 * 4)])
    assert_close(outputs["units/unit_log_probs"], np.full(5, -np.log(2)))


@pytest.mark.parametrize("name", STORED.values())
def test_stored_exports_with_strings_keep_their_vocabulary_and_weights(name):
    reply = tpd.load_policy(WITH_EXAMPLES / name).run(list(CITY_LOGITS), deterministic=True)
    assert reply["sample"].tolist() == [[0], [1], [0]]
    assert_close(reply["log_probs"], special.log_softmax(list(CITY_LOGITS.values()), 1))
    assert reply["log_propensity"].tolist() == [0, 0, 0]


def test_a_stored_saved_model_serves_examples():
    version, examples = WITH_EXAMPLES / STORED[""], []
    for city in CITY_LOGITS:
        example = tf.train.Example()
        example.features.feature["city"].bytes_list.value.append(city.encode())
        examples.append(example.SerializeToString())
    reply = Session(version).run("serve_examples", {"examples": np.array(examples, object)})
    log_probs = special.log_softmax(list(CITY_LOGITS.values()), 1)
    assert_close(reply["log_propensity"], log_probs[range(3), reply["sample"][:, 0]])
    assert "serve_examples" in invoke("inspect", version).output
