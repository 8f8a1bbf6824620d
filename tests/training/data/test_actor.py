import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.training.toy_tasks import Guess, config
from tf_policy_dists.training.data.actor import Actor, FrozenWeights
from tf_policy_dists.training.networks.builder import NetworkBuilder
from tf_policy_dists.training.networks.policy_network import PolicyNetwork
from tf_policy_dists.training.settings.networks import NetworkSettings

BOX = spaces.Box(-9.0, 9.0, (3,))


@pytest.fixture
def conversions(monkeypatch):
    """A list with an entry for each conversion to LiteRT."""
    found, make = [], tf.lite.TFLiteConverter.from_concrete_functions
    monkeypatch.setattr(
        tf.lite.TFLiteConverter, "from_concrete_functions", lambda x: found.append(x) or make(x)
    )
    return found


def decide(actor, *inputs, weights=None):
    noise = np.zeros((len(inputs[0]), actor.noise_width), "f")
    return actor.layout.unflatten(actor(inputs, noise, weights))


@pytest.mark.slow
@pytest.mark.parametrize("in_litert", [True, False])
def test_it_acts_as_a_model_with_the_frozen_weights_would(in_litert, conversions, notices):
    random = np.random.default_rng(0)
    settings = NetworkSettings(normalize=True, hidden_units=3, memory={"memory_size": 4})
    model = NetworkBuilder(settings).policy(BOX, None, tpd.GaussianHead(2))
    policy = PolicyNetwork(model, BOX, None)
    actor = Actor(policy, jit_compile=in_litert, deterministic=True)
    inputs = {"observation": random.random((4, 3), "f"), "state": random.random((4, 4), "f")}

    frozen, expected = {None: None}, {}
    for key in (0, 1, None):  # The last stays in the model.
        values = [random.uniform(0.1, 1, x.shape).astype(x.dtype) for x in model.weights]
        model.set_weights(values)
        frozen.setdefault(key, FrozenWeights(values))
        outputs = tpd.PolicyModel(model)(inputs, deterministic=True)
        expected[key] = np.hstack([outputs["sample"], outputs["next_state"]])

    for key, rows in ((0, 4), (None, 4), (1, 1), (0, 3), (0, 4), (None, 2)):
        arrays = [inputs[name][:rows] for name in policy.input_specs]
        decision = decide(actor, *arrays, weights=frozen[key])
        found = np.hstack([decision.actions, decision.next_states["state"]])
        np.testing.assert_allclose(found, expected[key][:rows], atol=1e-5)
    assert (len(conversions), notices.messages) == (in_litert, [])


class Doubler(keras.Layer):
    """Counts its traces."""

    calls = 0

    def call(self, x):
        self.calls += 1
        return 2 * x


@pytest.mark.parametrize("in_litert", [True, False])
def test_one_trace_serves_any_number_of_rows(in_litert, conversions, notices):
    layer, head = Doubler(), tpd.MultiCategoricalHead([3], project=False)
    policy = PolicyNetwork(keras.Sequential([keras.Input((3,)), layer, head]), BOX, None)
    layer.calls, random = 0, np.random.default_rng(0)
    actor = Actor(policy, in_litert, with_log_probs=True, deterministic=True)
    for rows in (100, 97, 100, 101, 1, 2, 1, 300):
        logits = random.normal(size=(rows, 3)).astype("f")
        decision = decide(actor, logits)
        np.testing.assert_array_equal(decision.actions[:, 0], logits.argmax(1))
        best = np.exp(2 * logits.max(1)) / np.exp(2 * logits).sum(1)
        np.testing.assert_allclose(np.exp(decision.log_probs[:, 0]), best, rtol=1e-5)
    assert (layer.calls, len(conversions), notices.messages) == (1, in_litert, [])


def test_small_and_large_batches_use_the_weights_of_the_last_refresh():
    model = keras.Sequential([keras.Input((3,)), tpd.GaussianHead(2, condition_sigma=False)])
    actor = Actor(PolicyNetwork(model, BOX, None), True, deterministic=True)
    for value in (1.0, 2.0):
        model.layers[0].kernel.assign(value * np.array([[1, 0], [1, 0], [1, 1]]))
        actor.refresh()
        for rows in (2, 2000):
            decision = decide(actor, np.ones((rows, 3), "f"))
            np.testing.assert_array_equal(decision.actions, [[3 * value, value]] * rows)
    assert decision.has_no_action is None


def test_logits_that_are_all_minus_infinity_leave_no_action():
    model = keras.Sequential([keras.Input((3,)), tpd.MultiCategoricalHead([3], project=False)])
    logits = np.array([[-np.inf, 0, -np.inf], [-np.inf] * 3], "f")
    decision = decide(Actor(PolicyNetwork(model, BOX, None), True), logits)
    assert (decision.actions[0, 0], decision.has_no_action.tolist()) == (1, [False, True])


@pytest.mark.slow
def test_a_failed_conversion_is_reported_once_and_training_goes_on(train, monkeypatch, notices):
    def fail(_):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr(tf.lite.TFLiteConverter, "convert", fail)
    assert train(Guess, config(max_steps=128)).steps >= 128
    (warning,) = [record.message for record in notices.records if record.levelname == "WARNING"]
    assert "no such kernel" in warning
    assert "jit_compile: false" in warning


@pytest.mark.slow
def test_a_large_batch_that_is_padded_for_xla_keeps_its_rows():
    x, head = keras.Input((3,)), tpd.MultiCategoricalHead([3], project=False)
    actor = Actor(
        PolicyNetwork(keras.Model(x, head(x)), BOX, None), False, False, True, in_xla=True
    )
    logits = np.random.default_rng(0).normal(size=(700, 3)).astype("f")
    for rows in (600, 570, 700, 5):
        actions = decide(actor, logits[:rows]).actions
        np.testing.assert_array_equal(actions[:, 0], logits[:rows].argmax(axis=1))
