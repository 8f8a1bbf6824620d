"""What every head returns."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_policy_dists as tpd
from tests.checks import assert_close, assert_same_structure
from tests.layers.cases import FEATURES
from tests.layers.shared.suite import (
    CASES,
    ROWS,
    SEEDS,
    built,
    call,
    each_case,
    entropy_of,
    features,
    flat,
    mask_for,
    units_of,
)

KEYS = {"sample", "raw_sample", "log_probs", "total_log_probs", "params", "valid"}


def test_every_public_head_is_listed():
    public = {getattr(tpd, name) for name in tpd.__all__ if name.endswith("Head")}
    assert public - {type(case.make()) for case in CASES} == {tpd.PolicyHead}


@each_case
def test_outputs_agree_with_the_distribution(case):
    head, out = built(case)
    assert type(out) is dict
    assert out.keys() >= KEYS
    assert out["total_log_probs"].shape == (ROWS, 1)
    assert out["params"].shape.is_compatible_with([ROWS, *units_of(head), head.params_size])
    assert entropy_of(out).shape == (ROWS,)
    assert out["valid"].numpy().tolist() == [True] * ROWS
    assert np.isfinite(flat(out)).all()
    json.dumps(head.describe_actions(), allow_nan=False)

    dist = head.distribution(out["params"], mask_for(head, ROWS))
    sample, log_prob = dist.sample_and_log_prob(seed=SEEDS)
    assert_same_structure(sample, out["sample"])
    assert_close(log_prob, out["total_log_probs"][:, 0])
    assert_close(dist.raw_log_prob(out["raw_sample"]), log_prob)
    if dist.has_exact_entropy:
        assert_close(dist.entropy(), out["entropy"])


@each_case
def test_several_draws_per_row(case):
    head, out = built(case)
    dist = head.distribution(out["params"], mask_for(head, ROWS))
    draw = dist.draw((3, 2), seed=SEEDS)
    assert draw.log_prob.shape == (3, 2, ROWS)
    first, last = (tf.nest.map_structure(lambda x, i=i: x[i, 1], draw.sample) for i in (0, 2))
    assert (flat(first) != flat(last)).any() == case.is_random
    assert_close(dist.log_prob(draw.sample), draw.log_prob, 1e-3)  # Through a rounded action.


@each_case
def test_given_action_is_scored(case):
    head, out = built(case)
    mask = mask_for(head, ROWS)
    scored = call(case, head, features(ROWS), action_mask=mask, given_action=out["sample"])
    assert_same_structure(scored["sample"], out["sample"])
    assert_close(scored["total_log_probs"], out["total_log_probs"], 1e-3)


@each_case
def test_deterministic_by_row(case):
    head, out = built(case)
    mask, greedy_rows = mask_for(head, ROWS), np.arange(ROWS) % 3 == 0
    greedy = call(case, head, features(ROWS), action_mask=mask, deterministic=True)
    mixed = call(
        case, head, features(ROWS), action_mask=mask, seed=SEEDS, deterministic=greedy_rows
    )
    for key in ("sample", "total_log_probs"):
        expected = np.where(greedy_rows[:, None], flat(greedy[key]), flat(out[key]))
        assert_close(flat(mixed[key]), expected)


@each_case
def test_time_axis_and_sequence_mask(case):
    head, out = built(case)
    x = features(ROWS).reshape(3, 4, FEATURES)
    timed = call(case, head, x, action_mask=mask_for(head, 3, 4), seed=SEEDS.reshape(3, 4))
    expected = tf.nest.map_structure(lambda y: tf.reshape(y, [3, 4, *y.shape[1:]]), out)
    assert_same_structure(timed, expected)

    class SequenceMask(keras.layers.Layer):
        supports_masking = True

        def call(self, inputs, mask=None):
            return mask

    x[0, 2:] = 0
    masked = call(case, head, keras.layers.Masking()(x))
    for key in ("total_log_probs", "valid"):
        assert np.array_equal(SequenceMask()(masked[key]), x.any(-1))


@each_case
def test_nan_row_leaves_the_others_alone(case):
    head, out = built(case)
    x = features(ROWS)
    x[1] = np.nan
    broken = call(case, head, x, action_mask=mask_for(head, ROWS), seed=SEEDS)
    healthy = np.arange(ROWS) != 1
    assert_close(flat(broken)[healthy], flat(out)[healthy])
    assert np.isfinite(flat(broken["sample"])).all()
    if np.isnan(broken["params"]).any():
        assert not broken["valid"][1]
        assert np.isnan(broken["total_log_probs"][1, 0])


@pytest.mark.slow
@each_case
def test_kl_in_float64(case):
    head = case.make(dtype="float64")
    params = call(case, head, features(ROWS))["params"]
    dist = head.distribution(params)
    kl = dist.kl(dist) if dist.has_exact_entropy else dist.estimate_kl(dist)
    assert kl.dtype == tf.float64
    assert_close(kl, 0, 1e-12)
