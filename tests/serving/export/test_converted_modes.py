"""The mixture and the bins in LiteRT and ONNX, as the parts of one composite head."""

import keras
import numpy as np
import pytest
from scipy import special, stats

import tf_policy_dists as tpd
from tests.checks import assert_close, assert_follows, assert_frequencies
from tests.serving import models

pytestmark = pytest.mark.slow

DRAWS, STEPS = 10_000, 2
BIN_LOGITS = np.linspace(0, 2, 40), np.array([0.0, 1.0, -1.0])
WEIGHTS = np.array([0.3, 0.7])
MU, SIGMA = np.array([[-1.0, 0.5], [1.0, -0.5]]), np.array([[0.1, 0.3], [0.15, 0.2]])
PARAMS = np.concatenate([*BIN_LOGITS, np.log(WEIGHTS), MU.ravel(), np.log(SIGMA).ravel()])


def both_heads():
    parts = {
        "binned": tpd.BinnedHead(2, [40, 3], low=0.0, high=[4.0, 6.0], project=False),
        "mixture": tpd.MixtureGaussianHead(2, 2, True, low=0.0, high=10.0, project=False),
    }
    observation = keras.Input((None, len(PARAMS)), name="observation")
    return keras.Model(observation, tpd.CompositeHead(parts)(observation))


@pytest.fixture(scope="module", params=[".tflite", ".onnx"])
def policy(request, exports):
    return exports(both_heads).load(request.param)


@pytest.fixture(scope="module")
def drawn(policy):
    outputs = policy.run(np.tile(PARAMS, (DRAWS, STEPS, 1)))
    del outputs["log_propensity"]  # It is of all steps together.
    return {key: x.reshape(DRAWS * STEPS, -1) for key, x in outputs.items()}


def test_greedy_outputs_equal_the_live_models(policy, exports):
    observation = np.random.default_rng(0).normal(size=(50, 3, len(PARAMS))).astype(np.float32)
    live = models.live_outputs(exports(both_heads).model, observation, deterministic=True)
    served = policy.run(observation, deterministic=True)
    for key in ("sample/binned", "sample/mixture", "total_log_probs", "valid"):
        assert_close(served[key], live[key])


def test_binned_samples_follow_their_law_and_report_it(drawn):
    indices, law = drawn["raw_sample/binned"], np.outer(*map(special.softmax, BIN_LOGITS)).ravel()
    assert_close(drawn["sample/binned"], (indices + 0.5) * [0.1, 2], 1e-6)
    assert_frequencies(indices @ [3, 1], law)
    assert_close(drawn["part_log_probs/binned"][:, 0], np.log(law[indices @ [3, 1]]))


def test_mixture_samples_follow_their_law_and_report_it(drawn):
    raw = drawn["raw_sample/mixture"].astype(np.float64)
    assert_close(drawn["sample/mixture"], 5 + 5 * np.tanh(raw))
    component = (raw[:, 0] > -0.2).astype(int)  # That is 8 sigmas from both means.
    assert_frequencies(component, WEIGHTS)
    assert_follows((raw - MU[component]) / SIGMA[component], stats.norm.cdf)
    density = stats.norm.pdf(raw[:, None], MU, SIGMA).prod(-1) @ WEIGHTS
    slopes = (5 / np.cosh(raw) ** 2).prod(-1)
    assert_close(drawn["part_log_probs/mixture"][:, 0], np.log(density / slopes))
