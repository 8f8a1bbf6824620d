"""`evaluate_logs` takes any head with a density or mass, in any form, with masks and state."""

import functools
import tracemalloc

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import special, stats
from tensorflow_probability import distributions as tfd

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.serving import models

ROWS = 60
RNG = np.random.default_rng(0)
LOGITS, REWARD = RNG.normal(size=(ROWS, 3)), RNG.normal(size=ROWS)
ACTION, MASK = RNG.integers(3, size=ROWS), (RNG.random((ROWS, 3)) < 0.6) | [True, False, False]
UNIFORM = np.full(ROWS, np.log(1 / 3))


@functools.cache
def masked():
    return tpd.PolicyModel(models.logits_model([3]))


def on(head, width):
    return keras.Sequential([keras.Input((width,)), head])


def value_of(_, action):
    return np.reshape(action, -1) ** 2.0


def assert_judges_the_masked_logits(policy, mask=MASK, observation=LOGITS):
    probs = special.softmax(np.where(mask, LOGITS, -np.inf), axis=1)
    for greedy, chances in ((False, probs), (True, np.eye(3)[probs.argmax(1)])):
        options = {"action_mask": mask, "deterministic": greedy, "reward_model": value_of}
        report = tpd.evaluate_logs(policy, observation, ACTION, REWARD, UNIFORM, **options)
        weights = 3 * chances[np.arange(ROWS), ACTION]
        assert_close(report.ips.value, np.mean(weights * REWARD))
        robust = chances @ [0, 1, 4] + weights * (REWARD - ACTION**2)
        assert_close(report.doubly_robust.value, robust.mean())


@pytest.mark.parametrize("mask", [MASK, [True, False, True]], ids=["by row", "shared"])
def test_a_masked_action_has_no_weight(mask):
    assert_judges_the_masked_logits(masked(), mask, tf.constant(LOGITS))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", models.EXPORTERS)
def test_an_export_of_each_format_is_judged_alike(suffix, tmp_path):
    assert_judges_the_masked_logits(models.EXPORTERS[suffix](masked(), tmp_path / f"p{suffix}"))


def test_an_export_of_the_first_release_is_judged_and_a_converted_one_says_why_not():
    logs = (np.zeros((2, 5)), [[0, 1], [2, 0]], [6, 12], [-1, -1])
    report = tpd.evaluate_logs(models.FORMAT_1 / "saved_model", *logs, action_mask=[1] * 5)
    assert_close(report.ips.value, 1.5 * np.e)
    with pytest.raises(ValueError, match="only if its action is one choice"):
        tpd.evaluate_logs(models.FORMAT_1 / "policy.onnx", *logs, action_mask=[1] * 5)


def test_a_table_is_read_by_position_and_reaches_the_reward_model_as_a_table():
    town, offers = keras.Input((), dtype="string", name="town"), keras.Input((None,), name="scores")
    is_big = keras.ops.cast(keras.layers.StringLookup(vocabulary=["Köln"])(town), "float32")
    scores = offers * is_big[:, None]
    model = keras.Model({"town": town, "scores": offers}, tpd.PointerHead(project=False)(scores))
    columns = {"town": ["Köln", "Ulm"] * 30, "scores": list(LOGITS), "a": ACTION, "r": REWARD}
    logs = pd.DataFrame(
        columns | {"p": UNIFORM, "visit": np.arange(ROWS) % 7}, np.arange(ROWS)[::-1]
    )

    def reward_model(table, action):
        assert action.shape == (len(table),)
        return (table["town"] == "Ulm") * action

    options = {"reward_model": reward_model, "episode": logs["visit"], "gamma": 0}
    report = tpd.evaluate_logs(model, logs, logs["a"], logs["r"], logs["p"], **options)
    is_small = np.arange(ROWS) % 2
    weights = 3 * special.softmax(LOGITS * (1 - is_small[:, None]), axis=1)[np.arange(ROWS), ACTION]
    robust = is_small + weights * (REWARD - is_small * ACTION)
    assert_close(report.doubly_robust.value, robust[:7].mean())


def test_a_density_is_weighed_and_its_expected_reward_comes_from_draws():
    action = np.random.default_rng(1).normal(0, 2, 4000)
    observation, log_propensity = (
        np.tile([1, np.log(0.2)], (4000, 1)),
        stats.norm.logpdf(action, 0, 2),
    )
    logs = (
        on(tpd.GaussianHead(1, project=False), 2),
        observation,
        action,
        action**2,
        log_propensity,
    )
    report = tpd.evaluate_logs(*logs, reward_model=value_of)
    weights = stats.norm.pdf(action, 1, 0.2) / np.exp(log_propensity)
    assert_close(report.ips.value, np.mean(weights * action**2))
    assert_close(report.doubly_robust.value, 1 + 0.2**2, 0.01)
    assert report == tpd.evaluate_logs(*logs, reward_model=value_of)


NESTED = spaces.Dict(
    move=spaces.Discrete(3, start=-1),
    tool=spaces.OneOf([spaces.Discrete(2), spaces.Box(-1, 1, (2,))]),
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "head",
    [
        lambda: tpd.head_for_space(NESTED),
        lambda: tpd.ClippedGaussianHead(2, low=-1.0, high=1.0),
        lambda: tpd.EpsilonGreedyHead([3, 2], epsilon=0.3),
        lambda: tpd.RankingHead(4, top_k=2),
    ],
    ids=["nested", "clipped", "epsilon", "slate"],
)
def test_a_policy_that_judges_its_own_logs_gives_their_mean(head):
    policy, seeds = tpd.PolicyModel(on(head(), 3)), np.arange(ROWS)
    action, outputs = policy.act(LOGITS, seed=seeds), policy.run(LOGITS, seed=seeds)
    logs = (LOGITS, action, REWARD, outputs["log_propensity"])
    report = tpd.evaluate_logs(policy, *logs, reward_model=lambda x, _: x[:, 0])
    assert_close([report.ips.value, report.doubly_robust.value], [REWARD.mean()] * 2)
    assert_close(report.effective_sample_size, ROWS)


@pytest.mark.parametrize(
    ("head", "logits", "actions"),
    [
        (lambda: tpd.BinnedHead(1, 2, 0.0, 8.0, project=False), [0, 1], [6.0, 6.00001, 2.0, 9.0]),
        (
            lambda: tpd.MultiCategoricalHead([2, 2], optional_branches=True, project=False),
            [0, 1, 0, 0],
            [[1, -1], [1, 1], [0, 0], [2, 0]],
        ),
        (
            lambda: tpd.TfpHead(tfd.Poisson(log_rate=tf.Variable([0.0])), project=False),
            [np.log(2.5)],
            [2, 2, 3, 2.5],
        ),
    ],
    ids=["by its bin", "but for a branch out of play", "as a float"],
)
def test_a_logged_action_is_the_greedy_one(head, logits, actions):
    """Of the four `actions`, the first two are."""
    head, x = head(), keras.Input((len(logits),))
    mask = np.array([1, 1, 0, 0]) if len(logits) == 4 else None
    model = keras.Model(x, head(x, action_mask=mask))
    logs = (np.tile(logits, (4, 1)), actions, [1, 2, 4, 8], np.full(4, np.log(0.25)))
    assert_close(tpd.evaluate_logs(model, *logs, deterministic=True).ips.value, 3)
    with pytest.raises(ValueError, match="never positive"):
        tpd.evaluate_logs(model, *logs[:3], [0.25] * 4)


def test_a_recurrent_policy_carries_each_episodes_state_and_keeps_its_own(tmp_path):
    x, state = keras.Input((3,), name="x"), keras.Input((3,), name="state")
    outputs = tpd.MultiCategoricalHead([3], project=False)(x + state) | {"next_state": x + state}
    keras.Model([x, state], outputs).save(tmp_path / "sum.keras")
    policy = tpd.load_policy(tmp_path / "sum.keras")
    policy.act([1, 2, 3])
    episode, expected = np.random.default_rng(3).integers(20, size=ROWS), []
    for rows in (episode == name for name in np.unique(episode)):
        probs = special.softmax(LOGITS[rows].cumsum(0), axis=1)[np.arange(rows.sum()), ACTION[rows]]
        expected.append(np.cumprod(3 * probs) @ REWARD[rows])
    report = tpd.evaluate_logs(policy, LOGITS, ACTION, REWARD, UNIFORM, episode=episode)
    assert_close(report.ips.value, np.mean(expected))
    assert policy.state["state"].tolist() == [[1, 2, 3]]
    with pytest.raises(ValueError, match="needs `episode`"):
        tpd.evaluate_logs(policy, LOGITS, ACTION, REWARD, UNIFORM)


def test_a_million_rows_need_little_more_than_a_float_each():
    rows = 10**6
    logs = (np.zeros((rows, 3)), np.ones(rows, int), np.ones(rows), np.full(rows, np.log(1 / 3)))
    tracemalloc.start()
    try:
        report = tpd.evaluate_logs(masked(), *logs, action_mask=[1, 1, 1], reward_model=value_of)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_close(report.doubly_robust.value, 5 / 3)
    assert peak < 16 * rows


def with_entry(column, value):
    """`column`, repeated past the first batch, with `value` in row 9,000."""
    column = np.concatenate([column] * 200).astype(object if value is None else float)
    column[9000] = value
    return column


LOGS = {"observation": LOGITS, "action": ACTION, "reward": REWARD, "log_propensity": UNIFORM}


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("log_propensity", np.nan, "not NaN"),
        ("log_propensity", -np.inf, "probability of zero"),
        ("log_propensity", -1e30, "probability of zero"),
        ("log_propensity", 0.25, "np.log"),
        ("log_propensity", None, "must hold numbers"),
        ("reward", np.inf, "must be finite"),
        ("observation", np.nan, "holds NaN"),
        ("action", 0.5, "whole numbers"),
        ("action_mask", 0, "No valid action"),
        ("episode", np.nan, "an id for each row"),
    ],
)
def test_a_bad_row_is_named_by_its_place_in_the_logs(name, value, words):
    columns = LOGS | {"action_mask": MASK, "episode": np.arange(ROWS)}
    logs = {key: np.concatenate([column] * 200) for key, column in columns.items()}
    with pytest.raises(ValueError, match=words) as caught:
        tpd.evaluate_logs(masked(), **logs | {name: with_entry(columns[name], value)})
    caught.match(r"row 9000|rows \[9000\]")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        *(({k: x[1:]}, "of equal length") for k, x in (LOGS | {"action_mask": MASK}).items()),
        ({"episode": [1, 2]}, "of equal length"),
        ({"reward": []}, "at least one"),
        ({"gamma": 0.9}, "needs `episode`"),
        ({"gamma": 2, "episode": ACTION}, "from 0 to 1"),
        ({"action_mask": None}, "mask"),
        ({"reward_model": lambda x, _: x}, "one number for each"),
        ({"reward_model": lambda _, a: a * np.nan}, "finite numbers"),
    ],
)
def test_logs_that_do_not_fit_together_are_refused(change, words):
    with pytest.raises(ValueError, match=words):
        tpd.evaluate_logs(masked(), **LOGS | {"action_mask": MASK} | change)


def test_a_row_with_no_unit_present_is_not_taken_for_a_greedy_request():
    x = keras.Input((3, 1))
    outputs = tpd.PerUnitHead(tpd.GaussianHead(1))(x, present=x[..., 0] > 0)
    policy, observation = tpd.PolicyModel(keras.Model(x, outputs)), LOGITS[..., None]
    logged = policy.run(observation)
    assert 1 < np.count_nonzero(logged["log_propensity"] == 0) < ROWS
    logs = (observation, logged["sample"], REWARD, logged["log_propensity"])
    assert_close(tpd.evaluate_logs(policy, *logs).ips.value, REWARD.mean())


def test_a_continuous_action_needs_a_density_on_both_sides():
    gaussian, logs = on(tpd.GaussianHead(1), 3), (LOGITS, REWARD, REWARD)
    with pytest.raises(ValueError, match="has no density"):
        tpd.evaluate_logs(gaussian, *logs, UNIFORM, deterministic=True)
    with pytest.raises(ValueError, match="has no density"):
        tpd.evaluate_logs(on(tpd.DeterministicHead(1, noise_sigma=0.5), 3), *logs, UNIFORM)
    for log_propensity in (np.where(ACTION, UNIFORM, 0), np.zeros(ROWS)):
        with pytest.raises(ValueError, match="the 0 of a greedy request"):
            tpd.evaluate_logs(gaussian, *logs, log_propensity)


def test_uniform_draws_from_0_to_1_are_not_taken_for_greedy_requests():
    action = np.random.default_rng(4).random(ROWS)
    logs = (np.zeros((ROWS, 2)), action, REWARD, np.zeros(ROWS))
    report = tpd.evaluate_logs(on(tpd.GaussianHead(1, project=False), 2), *logs)
    assert_close(report.ips.value, np.mean(stats.norm.pdf(action) * REWARD))


def test_a_table_holds_the_branches_and_the_reward_model_gets_only_possible_actions():
    action, prices = pd.DataFrame({"size": [0, 1, 99], "colour": [1, 1, 0]}), np.array([3.0, 3.0])
    logs = (on(tpd.MultiCategoricalHead([2, 2]), 1), np.zeros((3, 1)), action, [6, 9, 50])
    report = tpd.evaluate_logs(*logs, np.log([0.25] * 3), reward_model=lambda _, a: prices[a[:, 0]])
    assert_close([report.ips.value, report.doubly_robust.value], [5, 6])


def test_a_column_of_text_is_refused_at_its_bad_cell():
    reward = pd.Series(["1.0"] * 59 + ["oops"])
    with pytest.raises(ValueError, match="Received 'oops' in row 59"):
        tpd.evaluate_logs(masked(), LOGITS, ACTION, reward, UNIFORM, action_mask=MASK)
