"""`evaluate_logs` refuses real actions that would get wrong weights, and judges all others."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import special, stats
from tensorflow_probability import bijectors as tfb
from tensorflow_probability import distributions as tfd

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.logs.test_policies import on

ROWS = 120
LOGITS, REWARD = np.random.default_rng(0).normal(size=(ROWS, 3)), np.linspace(0, 1, ROWS)
BIN, UNIFORM = np.arange(ROWS) % 3, np.full(ROWS, np.log(1 / 3))
CENTRE = (2 * BIN + 1) / 6  # Of three bins from 0 to 1.
IPS = np.mean(3 * special.softmax(LOGITS, axis=1)[np.arange(ROWS), BIN] * REWARD)
OFF_CENTRE = "centre of one of the policy's bins"


def binned():
    return tpd.BinnedHead(1, 3, 0.0, 1.0, project=False)


@pytest.mark.parametrize("is_saved", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_binned_action_must_be_a_centre(is_saved, tmp_path):
    policy = tpd.PolicyModel(on(binned(), 3))
    policy = tpd.load_policy(tpd.export_saved_model(policy, tmp_path)) if is_saved else policy
    for rounded in (CENTRE, np.float32(CENTRE), CENTRE.round(4)):
        assert_close(tpd.evaluate_logs(policy, LOGITS, rounded, REWARD, UNIFORM).ips.value, IPS)
    for wrong, greedy in ((0.25, False), (1.0, False), (0.25, True)):
        action = np.where(np.arange(ROWS) == 7, wrong, CENTRE)
        with pytest.raises(ValueError, match=f"{OFF_CENTRE}.* Received {wrong} in row 7. Give"):
            tpd.evaluate_logs(policy, LOGITS, action, REWARD, UNIFORM, deterministic=greedy)


def test_bins_that_fill_only_some_of_their_space_are_checked():
    policy = tpd.PolicyModel(on(tpd.head_for_space(spaces.Box(0, 2, ()), binned()), 3))
    assert_close(tpd.evaluate_logs(policy, LOGITS, CENTRE, REWARD, UNIFORM).ips.value, IPS)
    with pytest.raises(ValueError, match=OFF_CENTRE):
        tpd.evaluate_logs(policy, LOGITS, CENTRE + 0.1, REWARD, UNIFORM)


def test_bins_that_fill_nearly_all_of_their_space_are_not_taken_for_its_grid():
    policy = tpd.PolicyModel(on(tpd.head_for_space(spaces.Box(-0.01, 1, ()), binned()), 3))
    assert_close(tpd.evaluate_logs(policy, LOGITS, CENTRE, REWARD, UNIFORM).ips.value, IPS)


def test_rows_without_units_have_a_weight_of_one():
    x = keras.Input((None, 3))
    policy = keras.Model(x, tpd.PerUnitHead(binned())(x))
    logs = np.zeros((ROWS, 0, 3)), np.zeros((ROWS, 0, 1)), REWARD, np.zeros(ROWS)
    assert_close(tpd.evaluate_logs(policy, *logs).ips.value, REWARD.mean())


@pytest.mark.slow
@pytest.mark.parametrize(
    "head",
    [
        lambda bins: tpd.CompositeHead({"aim": tpd.GaussianHead(1), "push": bins}),
        lambda bins: tpd.ParameterizedHead([tpd.MultiCategoricalHead([2]), bins]),
    ],
    ids=["composite", "one of"],
)
def test_a_binned_part_must_be_a_centre(head):
    logger, other = (
        tpd.PolicyModel(on(head(tpd.BinnedHead(2, [3, bins], -1.0, [1.0, 2.0])), 3))
        for bins in (4, 5)
    )
    seeds = np.arange(ROWS)
    action, outputs = logger.act(LOGITS, seed=seeds), logger.run(LOGITS, seed=seeds)
    logs = (LOGITS, action, REWARD, outputs["log_propensity"])
    assert_close(tpd.evaluate_logs(logger, *logs).ips.value, 0.5)
    with pytest.raises(ValueError, match=OFF_CENTRE):
        tpd.evaluate_logs(other, *logs)


def test_only_a_unit_that_is_present_must_be_at_a_centre():
    x = keras.Input((None, 3))
    policy = tpd.PolicyModel(keras.Model(x, tpd.PerUnitHead(binned())(x, present=x[..., 0] < 9)))
    units = np.stack([LOGITS, LOGITS + 99], 1)
    action = np.stack([CENTRE, np.full(ROWS, 0.25)], 1)[..., None]
    assert_close(tpd.evaluate_logs(policy, units, action, REWARD, UNIFORM).ips.value, IPS)
    with pytest.raises(ValueError, match=OFF_CENTRE):
        tpd.evaluate_logs(policy, units, action[:, ::-1], REWARD, UNIFORM)


def squashed_logs(mu, sigma, rows=20_000):
    """Float32 actions of a squashed Gaussian, themselves as rewards, and their log-densities."""
    raw = np.random.default_rng(1).normal(mu, sigma, rows)
    log_density = stats.norm.logpdf(raw, mu, sigma) + 2 * np.log(np.cosh(raw))
    return np.float32(np.tanh(raw)), np.tanh(raw), log_density


def judge(head, mu, sigma, *logs):
    return tpd.evaluate_logs(on(head, 2), np.tile([mu, np.log(sigma)], (len(logs[0]), 1)), *logs)


def squashed():
    return tpd.GaussianHead(1, tanh_squash=True, project=False)


@pytest.mark.parametrize(("mu", "sigma"), [(9, 1), (12, 0.3), (0, 5)])
def test_a_policy_that_often_rounds_onto_its_bound_is_refused(mu, sigma):
    with pytest.raises(ValueError, match=r"round onto or next to a bound.* ClippedGaussianHead"):
        judge(squashed(), mu, sigma, *squashed_logs(mu, sigma))


@pytest.mark.parametrize(
    ("logger", "candidate"), [((6, 1), (6, 1)), ((3, 6), (0.5, 1))], ids=["seldom", "only logger"]
)
def test_rounding_that_biases_nothing_is_accepted(logger, candidate):
    logs = squashed_logs(*logger)
    assert (logs[0] == 1).any()
    ips, truth = judge(squashed(), *candidate, *logs).ips, stats.norm(*candidate).expect(np.tanh)
    assert abs(ips.value - truth) < 0.03


def test_logs_that_were_rounded_onto_a_bound_are_refused():
    action, *rest = squashed_logs(0, 2.5)
    with pytest.raises(ValueError, match=r"exactly on a bound.* unrounded"):
        judge(squashed(), 0, 2.5, action.round(4), *rest)


def test_a_density_is_refused_on_logs_of_bins():
    with pytest.raises(ValueError, match=r"keep to a few values.* BinnedHead"):
        judge(squashed(), 0, 1, CENTRE, REWARD, UNIFORM)


def test_actions_with_few_decimals_are_accepted():
    action, *rest = squashed_logs(0, 0.7)
    ips = judge(squashed(), 0.3, 0.5, action.round(2).clip(-0.995, 0.995), *rest).ips
    assert abs(ips.value - stats.norm(0.3, 0.5).expect(np.tanh)) < 0.02


def test_a_mass_on_a_bound_is_accepted():
    action = np.random.default_rng(2).normal(1, 1, 2000).clip(-1, 1)

    def log_prob(mu):
        law = stats.norm(mu, 1)
        on_bounds = [law.logcdf(-1), law.logsf(1)]
        return np.select([action == -1, action == 1], on_bounds, law.logpdf(action))

    report = judge(tpd.ClippedGaussianHead(1, project=False), 2, 1, action, action, log_prob(1))
    assert_close(report.ips.value, np.mean(np.exp(log_prob(2) - log_prob(1)) * action))


@pytest.mark.slow
@pytest.mark.parametrize(
    "head",
    [
        lambda x: tpd.RowBoundsHead(1, project=False)(
            [x + np.float32([12, 0]), x[:, :1], x[:, :1] + 2]
        ),
        lambda x: tpd.TfpHead(tfb.Tanh()(tfd.Normal(tf.Variable([12.0]), 1.0)))(x),
        lambda x: tpd.GaussianHead(1, tanh_squash=True, low=1e4, high=1e4 + 1, project=False)(
            x + np.float32([4, 0])
        ),
    ],
    ids=["bounds by row", "TFP", "far from 0"],
)
def test_any_squash_that_loses_its_draws_is_refused(head):
    x, observation = keras.Input((2,)), np.zeros((ROWS, 2))
    policy = tpd.PolicyModel(keras.Model(x, head(x)))
    logged = policy.run(observation, seed=np.arange(ROWS))
    with pytest.raises(ValueError, match="round onto or next to a bound"):
        tpd.evaluate_logs(policy, observation, logged["sample"], REWARD, logged["log_propensity"])
