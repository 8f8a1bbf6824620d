"""Models that earlier releases saved must open whole. Add files here, and never change one."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import tf_policy_dists as tpd
from tests.checks import assert_close, assert_same_structure, load_stored_model

FILES = sorted(Path(__file__).with_name("released").glob("*.keras"))
# A dependent head over [2, 2] with `weights_in_params` and a `training_record`, whose normaliser
# subtracts 10. For features of 0 every choice is even, except that a 1 follows a 1 at odds of 3.
TRAINED_HEAD = Path(__file__).with_name("trained_dependent_head.keras")
# A head of each kind with candidates, units or modes, whose weights are all 0.
SETS_AND_MODES = Path(__file__).with_name("sets_and_modes.keras")


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_released_model_gives_what_it_gave_when_saved(path):
    saved = json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))
    outputs = load_stored_model(path)(np.float32(saved["features"]))
    expected = {name: np.array(values) for name, values in saved["outputs"].items()}
    assert_same_structure(dict(outputs), expected)


def test_a_stored_head_keeps_its_normaliser_and_its_weights_in_params():
    model = load_stored_model(TRAINED_HEAD)
    params = model(np.zeros((1, 5), np.float32))["params"]
    assert_close(model.layers[-1].distribution(params).log_prob([[1, 1]]), [np.log(3 / 8)])
    assert_close(tpd.PolicyModel(model).log_prob(np.full(5, 10.0), [1, 1]), np.log(3 / 8))


def test_stored_heads_for_candidates_units_and_modes():
    policy = tpd.PolicyModel(load_stored_model(SETS_AND_MODES))
    observation = {"query": np.zeros(2), "items": np.zeros((4, 3))}
    action = {"slate": [3, 0], "units": [[1, -1]] * 4, "mixture": [0.5], "binned": [0.9]}
    density = (stats.norm.pdf(0.5, -0.5) + stats.norm.pdf(0.5, 0.5)) / 2
    log_prob = policy.log_prob(observation, action, {"units": np.tile([1, 1, 0, 0], (4, 1))})
    assert_close(log_prob, np.log(1 / (4 * 3) / 2**4 * density / 5))
