"""Every head of the shared suite converts to LiteRT and ONNX, over sequences of any length."""

import keras
import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.layers.shared import suite
from tests.serving import models

pytestmark = pytest.mark.slow

SUFFIXES = (".tflite", ".onnx")


def on_sequences(case):
    head, _ = suite.built(case)
    x = keras.Input((None, suite.FEATURES), name="x")
    mask = keras.tree.map_structure(
        lambda mask: None if mask is None else keras.Input((None, *mask.shape[1:])),
        suite.mask_for(head, 1),
    )
    inputs = {"x": x} | {f"mask_{i}": m for i, m in enumerate(present(mask))}
    return head, keras.Model(inputs, suite.call(case, head, x, action_mask=mask))


def present(masks):
    return [mask for mask in keras.tree.flatten(masks) if mask is not None]


@suite.each_case
def test_a_head_acts_and_scores_as_in_tensorflow(case, tmp_path):
    head, model = on_sequences(case)
    policy, rows = tpd.PolicyModel(model), (3, 7)
    mask = suite.mask_for(head, *rows)
    inputs = {"x": suite.features(*rows)} | {f"mask_{i}": m for i, m in enumerate(present(mask))}
    live = models.live_outputs(model, inputs, deterministic=True)
    distribution = head.distribution(live["params"], mask)
    nesting = distribution.deterministic_draw().raw_sample
    paths = [("raw_sample", *map(str, x)) for x, _ in keras.tree.flatten_with_path(nesting)]
    for suffix in SUFFIXES:
        path = models.EXPORTERS[suffix](policy, tmp_path / f"policy{suffix}")
        models.assert_outputs_match(models.greedy_in_stock_runtime(path, inputs), live)
        drawn = models.run_in_stock_runtime(path, inputs | {"deterministic": np.zeros(3, bool)})
        raw = keras.tree.pack_sequence_as(nesting, [drawn["/".join(x)] for x in paths])
        assert drawn["valid"].all()
        assert_close(drawn["total_log_probs"][..., 0], distribution.raw_log_prob(raw))
        assert_close(drawn["log_propensity"], np.sum(distribution.raw_log_prob(raw), axis=1))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_nan_makes_a_row_invalid_unless_it_is_masked(suffix, tmp_path):
    options = {"project": False}
    heads = {
        "categorical": tpd.MultiCategoricalHead([2, 2], **options),
        "dependent": tpd.DependentCategoricalHead([2, 2], [[], []], embedding_size=None, **options),
        "epsilon": tpd.EpsilonGreedyHead([4], **options),
        "gumbel": tpd.GumbelSoftmaxHead([4], **options),
        "pointer": tpd.PointerHead(**options),
        "slate": tpd.RankingHead(4, top_k=2, **options),
    }
    beside = [tpd.MultiCategoricalHead([4], **options), tpd.GaussianHead(1, **options)]
    beside.append(tpd.BetaHead(1, **options))
    observation, mask = keras.Input((8,), name="observation"), keras.Input((4,), name="action_mask")
    params = keras.ops.log(observation)  # NaN from a finite input, which no check of inputs sees.
    outputs = {key: head(params[:, :4], action_mask=mask) for key, head in heads.items()}
    outputs["parts"] = tpd.CompositeHead(beside)(params, action_mask=(mask, None, None))
    path = models.EXPORTERS[suffix](
        keras.Model([observation, mask], outputs), tmp_path / f"p{suffix}"
    )

    inputs = {"observation": 1 - 2 * np.eye(8, dtype=np.float32)}
    inputs["action_mask"] = np.tile(np.float32([0, 1, 1, 1]), (8, 1))
    served = models.greedy_in_stock_runtime(path, inputs)
    for key in heads:
        assert served[f"{key}/valid"].tolist() == [True] + [False] * 3 + [True] * 4, key
        assert np.isfinite(served[f"{key}/total_log_probs"][0]), key
    assert served["parts/valid"].tolist() == [True] + [False] * 7
