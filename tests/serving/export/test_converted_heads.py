"""Each family that LiteRT and ONNX promise, as the parts of one composite head."""

import itertools

import keras
import numpy as np
import pytest
from scipy import special, stats

import tf_policy_dists as tpd
from tests.serving import models

DRAWS = 20_000
WIDE = 40  # Past the width at which the categorical changes its layout and its search.
SIZES = {"bits": 2, "epsilon": 3, "slate": 4, "squashed": 2, "wide": WIDE}
MASKS = {
    "bits": np.int8([1, 1, 0, 1]),
    "epsilon": np.int8([0, 1, 1]),
    "slate": np.int8([1, 0, 1, 1]),
    "wide": np.int8(np.arange(WIDE) % 3 > 0),
}
PARAMS = {
    "bits": [1.0, -5.0],
    "epsilon": [5.0, 2.0, 1.0],
    "slate": np.log([0.5, 9.0, 0.3, 0.2]),
    "squashed": [0.5, -0.5],
    "wide": np.linspace(0, 2, WIDE),
}


def five_parts():
    parts = {
        "bits": tpd.BernoulliHead(2, project=False),
        "epsilon": tpd.EpsilonGreedyHead([3], epsilon=0.2, project=False),
        "slate": tpd.RankingHead(4, top_k=2, project=False),
        "squashed": tpd.GaussianHead(1, tanh_squash=True, low=0.0, high=10.0, project=False),
        "wide": tpd.MultiCategoricalHead([WIDE], project=False),
    }
    observation = keras.Input((sum(SIZES.values()),))
    masks = {key: keras.Input(mask.shape) for key, mask in MASKS.items()}
    outputs = tpd.CompositeHead(parts)(observation, action_mask=masks)
    return keras.Model({"observation": observation, "action_mask": masks}, outputs)


@pytest.fixture(scope="module", params=[".tflite", ".onnx"])
def policy(request, exports):
    return exports(five_parts).load(request.param)


@pytest.fixture(scope="module")
def drawn(policy):
    return policy.run(np.tile(np.concatenate(list(PARAMS.values())), (DRAWS, 1)), MASKS)


@pytest.mark.slow
def test_greedy_outputs_equal_the_live_models(policy, exports):
    rng = np.random.default_rng(0)
    observation = rng.normal(scale=3, size=(200, sum(SIZES.values()))).astype(np.float32)
    masks = {key: np.float32(rng.random((200, len(mask))) < 0.8) for key, mask in MASKS.items()}
    inputs = {"observation": observation, "action_mask": masks}
    live = models.live_outputs(exports(five_parts).model, inputs, deterministic=True)
    assert 0 < live["valid"].mean() < 1
    models.assert_outputs_match(policy.run(inputs, deterministic=True), live)


def slate_law():
    weights = np.exp(PARAMS["slate"]) * MASKS["slate"]
    return [
        weights[first] * weights[second] / (1 - weights[first]) * (first != second)
        for first, second in itertools.product(range(4), repeat=2)
    ]


@pytest.mark.parametrize(
    ("part", "place_values", "law"),
    [
        ("bits", [2, 1], [0, special.expit(-1), 0, special.expit(1)]),
        ("epsilon", [1], [0, 0.9, 0.1]),
        ("slate", [4, 1], slate_law()),
        ("wide", [1], special.softmax(np.where(MASKS["wide"], PARAMS["wide"], -np.inf))),
    ],
)
@pytest.mark.slow
def test_discrete_samples_follow_their_law_and_report_it(drawn, part, place_values, law):
    actions, law = drawn[f"sample/{part}"] @ place_values, np.array(law)
    counts = np.bincount(actions, minlength=len(law))
    assert not counts[law == 0].any()
    assert stats.chisquare(counts[law > 0], DRAWS * law[law > 0]).pvalue > models.SMALLEST_P_VALUE
    np.testing.assert_allclose(drawn[f"part_log_probs/{part}"], np.log(law[actions]), atol=1e-4)


@pytest.mark.slow
def test_squashed_samples_follow_their_law_and_report_it(drawn):
    normal = stats.norm(0.5, np.exp(-0.5))
    pre_tanh = np.arctanh(drawn["sample/squashed"][:, 0].astype(np.float64) / 5 - 1)
    assert stats.kstest(pre_tanh, normal.cdf).pvalue > models.SMALLEST_P_VALUE
    raw = drawn["raw_sample/squashed"][:, 0].astype(np.float64)
    density = normal.logpdf(raw) - np.log(5 / np.cosh(raw) ** 2)
    np.testing.assert_allclose(drawn["part_log_probs/squashed"], density, atol=1e-4)
