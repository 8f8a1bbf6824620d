import math
from collections import OrderedDict
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

import tf_policy_dists as tpd
from tests.checks import assert_close, assert_same_structure, value_and_gradient

LOGITS, MU, SIGMA = np.array([0.3, -1.0, 0.8]), np.array([0.5, -2.0]), np.array([0.7, 1.5])
PROBS = special.softmax(LOGITS)


def hybrid(rows=(), shift=0.0):
    def tiled(values):
        return np.broadcast_to(np.float32(values), (*rows, len(values)))

    gear = tpd.MultiCategorical(tiled(LOGITS + [shift, 0, 0]))  # noqa: RUF005
    steer = tpd.Gaussian(tiled(MU + shift), tiled(np.log(SIGMA)))
    return tpd.Composite({"steer": (steer,), "gear": gear})


class WithoutEntropy(tpd.Gaussian):
    has_exact_entropy = False

    def entropy(self):
        raise NotImplementedError


@pytest.mark.parametrize("rows", [(), (1,), (2,), (2, 2)])
def test_totals_have_the_leading_shape(rows):
    parts = tpd.MultiCategorical(tf.zeros([*rows, 3])), tpd.Gaussian(tf.zeros([*rows, 2]), 0.0)
    dist = tpd.Composite(parts)
    log_prob = -math.log(3) + 2 * stats.norm.logpdf(0)
    assert_close(dist.log_prob(([0], [0, 0])), np.full(rows, log_prob))
    assert_close(dist.entropy(), np.full(rows, math.log(3) + 2 * stats.norm.entropy()))
    assert dist.entropy().shape == dist.valid.shape == dist.kl(dist).shape == rows


def test_parts_and_totals_match_scipy():
    dist, other = hybrid(), hybrid(shift=1.0)
    draw = dist.score({"gear": [2], "steer": ([0.1, 0.2],)})
    entries = dist.head_outputs(draw)
    steer = stats.norm(MU, SIGMA)
    log_probs = {"gear": math.log(PROBS[2]), "steer": (steer.logpdf([0.1, 0.2]).sum(),)}
    entropies = {"gear": stats.entropy(PROBS), "steer": (steer.entropy().sum(),)}
    assert_same_structure(entries["part_log_probs"], log_probs)
    assert_same_structure(entries["part_entropies"], entropies)
    assert_close(draw.log_prob, sum(tf.nest.flatten(log_probs)))
    assert_close(dist.entropy(), sum(tf.nest.flatten(entropies)))
    kl = stats.entropy(PROBS, special.softmax(LOGITS + np.eye(3)[0])) + (0.5 / SIGMA**2).sum()
    assert_close(dist.kl(other), kl)
    assert_same_structure(dist.mean(), {"gear": np.array([PROBS @ [0, 1, 2]]), "steer": (MU,)})
    assert_close(dist.stddev()["steer"][0], SIGMA)


def test_one_part_may_have_more_rows_than_another():
    log_probs = hybrid().log_prob({"gear": [[0], [1], [2]], "steer": (MU,)})
    assert_close(log_probs, np.log(PROBS) + stats.norm.logpdf(0, 0, SIGMA).sum())


def test_order_of_insertion_changes_nothing():
    a, b = tpd.Gaussian([0.0], 0.0), tpd.Gaussian([5.0, 6.0], 0.0)
    forward, backward = tpd.Composite({"a": a, "b": b}), tpd.Composite(OrderedDict(b=b, a=a))
    assert backward.leaves() == [a, b]
    assert_close(backward.params, [0, 0, 5, 6, 0, 0])
    assert_same_structure(backward.sample(seed=3), forward.sample(seed=3))


def test_equal_parts_get_independent_noise():
    part = tpd.Gaussian(tf.zeros([4000, 1]), 0.0)
    first, second = tpd.Composite([part, part]).sample(seed=np.arange(4000))
    assert stats.pearsonr(first[:, 0], second[:, 0]).pvalue > 1e-4


@pytest.mark.parametrize(("asked", "slopes"), [(None, [1, 0]), (True, [1, 1]), (False, [0, 0])])
def test_pathwise_draws_go_through_the_parts_that_have_them(asked, slopes):
    def total(mu):
        pathwise, plain = tpd.Gaussian(mu[:1], 0.0, reparameterize=True), tpd.Gaussian(mu[1:], 0.0)
        dist = tpd.Composite([(pathwise, plain), tpd.MultiCategorical(mu)])
        return sum(dist.draw(reparameterize=asked).sample[0])

    assert_close(value_and_gradient(total, [0.0, 0.0])[1], slopes)


def test_discrete_parts_alone_have_no_pathwise_draw():
    with pytest.raises(ValueError, match="no reparameterised draw"):
        tpd.Composite([tpd.MultiCategorical([0.0, 0.0])]).draw(reparameterize=True)


def test_an_inexact_part_makes_the_whole_inexact():
    rows = 20_000
    logits = np.tile(np.float32(LOGITS), [rows, 1])
    dist = tpd.Composite([tpd.MultiCategorical(logits), WithoutEntropy(tf.zeros([rows, 1]), 0.0)])
    assert not dist.has_exact_entropy
    assert "part_entropies" not in dist.head_outputs(dist.draw())
    estimates = dist.estimate_entropy(seed=0).numpy()
    expected = stats.entropy(PROBS) + stats.norm.entropy()
    assert abs(estimates.mean() - expected) < 4 * stats.sem(estimates)


def test_estimated_kl_is_right_on_average():
    p, q = hybrid([20_000]), hybrid([20_000], shift=1.0)
    estimates = p.estimate_kl(q, seed=0).numpy()
    assert abs(estimates.mean() - p.kl(q)[0]) < 4 * stats.sem(estimates)


def test_from_params_cuts_in_sorted_order():
    makers = {"steer": (tpd.Gaussian.from_params,), "gear": partial(tpd.MultiCategorical)}
    params = np.float32([*LOGITS, *MU, *np.log(SIGMA)])
    dist = tpd.Composite.from_params(params, makers, {"steer": (4,), "gear": 3})
    assert_close(dist.kl(hybrid()), 0)
    with pytest.raises(ValueError, match="width 7"):
        tpd.Composite.from_params(params[1:], makers, {"steer": (4,), "gear": 3})


def test_tfp_twin_scores_alike():
    dist = hybrid([2])
    action = dist.sample(seed=0)
    assert_close(dist.to_tfp().log_prob(action), dist.log_prob(action))


def test_one_invalid_part_makes_its_row_invalid():
    parts = [
        tpd.Gaussian([[0.0], [0.0]], 0.0),
        tpd.MultiCategorical(tf.zeros([2, 2]), action_mask=[[1, 1], [0, 0]]),
    ]
    assert tpd.Composite(parts).valid.numpy().tolist() == [True, False]
    with pytest.raises(tf.errors.InvalidArgumentError, match="row 1, branch 1"):
        tpd.Composite(parts, validate_args=True)


def normal(*shape, dtype="float32"):
    return tpd.Gaussian(tf.zeros(shape, dtype), 0.0)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: tpd.Composite(normal(1)), TypeError, "dict or a tuple"),
        (lambda: tpd.Composite({}), ValueError, "at least one part"),
        (lambda: tpd.Composite({0: normal(1)}), TypeError, "must be strings"),
        (lambda: tpd.Composite([3]), TypeError, "must be a distribution"),
        (lambda: tpd.Composite([normal(2, 1), normal(3, 1)]), ValueError, "one leading shape"),
        (lambda: tpd.Composite([normal(1), normal(1, dtype="float64")]), ValueError, "one dtype"),
        (lambda: hybrid().log_prob({"gear": [0]}), ValueError, r"keys \['gear', 'steer'\]"),
        (lambda: hybrid().log_prob({"gear": [0], "steer": MU}), ValueError, "tuple of length 1"),
        (lambda: hybrid().kl(tpd.Composite([normal(1)])), ValueError, "same parts"),
        (lambda: hybrid().kl(normal(1)), TypeError, "Composite and Gaussian"),
    ],
)
def test_bad_arguments(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def test_a_part_is_found_by_key_or_position():
    move, aim = tpd.MultiCategorical([0.0, 0.0]), tpd.Gaussian([0.0], 0.0)
    dist = tpd.Composite({"move": move, "more": (aim,)})
    assert dist["move"] is move
    assert dist["more"][0] is aim
    with pytest.raises(KeyError, match=r"No part 'jump'.*'move'"):
        dist["jump"]
