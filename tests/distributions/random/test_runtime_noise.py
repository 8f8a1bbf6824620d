"""The noise and the ops that only a served graph uses."""

import math

import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

import tf_policy_dists as tpd
from tests.checks import assert_close, assert_follows, assert_frequencies
from tf_policy_dists.distributions.math.export_ops import tracing_for
from tf_policy_dists.distributions.random.runtime_noise import StatefulNoise


@pytest.mark.parametrize(("dtype", "bits"), [(tf.float32, 23), (tf.float64, 52)])
def test_uniforms_are_midpoints_and_so_never_0_or_1(dtype, bits):
    values = StatefulNoise().uniform(tf.zeros([5000, 1], dtype), 3).numpy()
    cells = values.astype(np.float64) * 2.0**bits - 0.5
    assert values.shape == (5000, 3)
    assert np.array_equal(cells, np.round(cells))
    assert set(cells.ravel() % 2) == {0, 1}
    assert_follows(values, stats.uniform.cdf)


def served_draw(logits, branches, mask):
    @tf.function(
        input_signature=[tf.TensorSpec([None, sum(branches)], x) for x in (tf.float32, tf.bool)]
    )
    def draw(logits, mask):
        return tpd.MultiCategorical(logits, branches, mask).draw(seed=StatefulNoise())

    with tracing_for("session"):
        return tf.nest.map_structure(np.asarray, draw(logits, mask))


LAYOUTS = pytest.mark.parametrize("branches", [[5], [37], [3, 2, 12, 40, 35]], ids=str)


@pytest.mark.slow
@LAYOUTS
def test_categorical_draws_follow_their_probabilities(branches):
    logits = np.random.default_rng(0).uniform(-1, 1, sum(branches)).astype(np.float32)
    mask = np.arange(len(logits)) % 3 != 1
    draw = served_draw(np.tile(logits, (4000, 1)), branches, np.tile(mask, (4000, 1)))
    parts = np.split(np.where(mask, logits, -math.inf), np.cumsum(branches)[:-1])
    exact = [special.log_softmax(part) for part in parts]
    largest = int(np.argmax(branches))
    assert_frequencies(draw.sample[:, largest], np.exp(exact[largest]))
    for branch, log_probs in enumerate(exact):
        assert set(draw.sample[:, branch]) == set(np.flatnonzero(log_probs > -math.inf))
        assert_close(draw.log_prob_terms[:, branch], log_probs[draw.sample[:, branch]])


@pytest.mark.slow
@LAYOUTS
def test_nan_and_wholly_masked_rows_give_actions_in_range(branches):
    logits, mask = np.zeros((2, sum(branches)), np.float32), np.ones((2, sum(branches)), bool)
    logits[0, np.cumsum(branches) - 1], mask[1] = math.nan, False
    draw = served_draw(logits, branches, mask)
    assert (draw.sample[0] < branches).all()
    assert np.isnan(draw.log_prob_terms[0]).all()
    assert not draw.sample[1].any()
    assert not draw.log_prob_terms[1].any()
    assert served_draw(logits[:0], branches, mask[:0]).sample.shape == (0, len(branches))
