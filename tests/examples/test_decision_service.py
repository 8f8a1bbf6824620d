import runpy

import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.checks import ROOT


@pytest.mark.slow
def test_the_estimates_are_near_the_truth_and_the_next_version_is_better(tmp_path):
    example = runpy.run_path(ROOT / "examples" / "decision_service.py")
    results = example["main"](tmp_path)
    # Version 2 explores enough for its logs to judge version 1.
    report, truth = results.pop("first")
    assert not report.warnings
    assert report.effective_sample_size > 500
    assert abs(report.snips.value - truth) < report.snips.high - report.snips.low < 0.4 * truth

    for report, truth in results.values():
        for estimate in (report.ips, report.snips):
            width = estimate.high - estimate.low  # About four standard errors.
            assert abs(estimate.value - truth) < width < 0.2 * truth

    features, chances = example["visits"](np.random.default_rng(1), 20_000)
    revenues = chances * features["prices"]
    uniform = np.mean(revenues.sum(1) / features["action_mask"].sum(1))
    best = revenues.max(1).mean()
    actions = tpd.load_policy(tmp_path / "2").act(features)
    assert np.take_along_axis(revenues, actions, 1).mean() > uniform + 0.8 * (best - uniform)
