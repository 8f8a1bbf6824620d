"""The estimates equal their definitions, and their intervals cover the truth."""

import keras
import numpy as np
import pytest
from scipy import special, stats

import tf_policy_dists as tpd
from tests.checks import assert_close


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    """A categorical of 3 whose observation is its logits. Loaded, so that it is traced once."""
    path = tmp_path_factory.mktemp("logs") / "policy.keras"
    keras.Sequential([keras.Input((3,)), tpd.MultiCategoricalHead([3], project=False)]).save(path)
    return tpd.load_policy(path)


def make_logs(rows, seed=0):
    rng, logger = np.random.default_rng(seed), np.array([0.5, 0.3, 0.2])
    logits, action = rng.normal(size=(rows, 3)), rng.choice(3, rows, p=logger)
    return logits, action, action + rng.normal(size=rows), np.log(logger)[action]


def guess(logits, action):
    return 0.8 * action + logits[:, 0]


def by_definition(logits, action, reward, log_propensity, episode, gamma, probs):
    """IPS, self-normalised IPS, Jiang and Li's recursion and the sample size, row by row."""
    rows = np.arange(len(action))
    ratio = probs[rows, action] / np.exp(log_propensity)
    q, v = guess(logits, action), sum(probs[:, a] * guess(logits, a) for a in range(3))
    episodes = [rows[episode == name] for name in np.unique(episode)]
    longest = max(map(len, episodes))
    weights, rewards, robust = np.zeros((3, len(episodes), longest))
    for i, own in enumerate(episodes):
        weights[i] = np.cumprod(np.pad(ratio[own], (0, longest - len(own)), constant_values=1))
        rewards[i, : len(own)] = reward[own] * gamma ** np.arange(len(own))
        for t in own[::-1]:
            robust[i, 0] = v[t] + ratio[t] * (reward[t] + gamma * robust[i, 0] - q[t])
    last = weights[:, -1]
    return (
        (weights * rewards).sum(1).mean(),
        ((weights * rewards).sum(0) / weights.sum(0)).sum(),
        robust[:, 0].mean(),
        last.sum() ** 2 / (last**2).sum(),
    )


def values_of(report):
    estimates = (report.ips, report.snips, report.doubly_robust)
    return [*(estimate.value for estimate in estimates), report.effective_sample_size]


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize("layout", ["no episodes", "in turn", "interleaved"])
def test_the_estimates_equal_their_definitions_across_batches(policy, layout, greedy):
    logs = make_logs(9000)
    episode = np.random.default_rng(1).integers(4000, size=9000)
    options = {
        "no episodes": {},
        "in turn": {"episode": np.sort(episode)[::-1], "gamma": 0.9},
        "interleaved": {"episode": np.char.add("visit ", episode.astype(str)), "gamma": 0.9},
    }[layout]
    report = tpd.evaluate_logs(policy, *logs, reward_model=guess, deterministic=greedy, **options)
    probs = np.eye(3)[logs[0].argmax(1)] if greedy else special.softmax(logs[0], axis=1)
    episode = options.get("episode", np.arange(9000))
    assert_close(values_of(report), by_definition(*logs, episode, 0.9, probs), 1e-5)


def test_an_episode_longer_than_a_batch_keeps_its_weight_although_that_underflows(policy):
    rows = 9000
    logits, action = np.zeros((2 * rows, 3)), np.zeros(2 * rows, int)
    episode = np.repeat([0, 1], rows)
    log_propensity = np.zeros(2 * rows)
    log_propensity[rows] = np.log(1 / 3)  # The second episode weighs three times the first.
    report = tpd.evaluate_logs(policy, logits, action, episode, log_propensity, episode=episode)
    assert_close(report.snips.value, 0.75 * rows)
    assert_close(report.effective_sample_size, 16 / 10)
    assert_close(report.ips.value, 0.5 * 1.5)
    assert report.doubly_robust is None


def test_the_self_normalised_interval_of_episodes_has_the_jackknifes_width(policy):
    logits, action, reward, log_propensity = make_logs(24_000)
    logits, reward = np.log([0.5, 0.3, 0.2]) + 0.2 * logits, reward + 3
    episode = np.sort(np.random.default_rng(2).integers(8000, size=24_000))
    ratio = special.softmax(logits, axis=1)[np.arange(24_000), action] / np.exp(log_propensity)
    names, counts = np.unique(episode, return_counts=True)
    is_step = np.arange(counts.max()) < counts[:, None]
    ratios, rewards = np.ones(is_step.shape), np.zeros(is_step.shape)
    ratios[is_step], rewards[is_step] = ratio, reward
    weights = ratios.cumprod(1)
    left_out = (((weights * rewards).sum(0) - weights * rewards) / (weights.sum(0) - weights)).sum(
        1
    )
    error = np.sqrt((len(names) - 1) * left_out.var())
    snips = tpd.evaluate_logs(policy, logits, action, reward, log_propensity, episode=episode).snips
    assert 1 < (snips.high - snips.low) / (2 * 1.96 * error) < 1.02


SCENES = {
    # The logger's probabilities, each action's click rate, the number of episodes, and their steps.
    "even": ([0.5, 0.3, 0.2], [0.2, 0.5, 0.8], 500, 1),
    "rare clicks": ([0.5, 0.3, 0.2], [0.002, 0.005, 0.008], 2000, 1),
    "heavy weights": ([0.9, 0.09, 0.01], [0.2, 0.5, 0.8], 2000, 1),
    "episodes": ([0.3, 0.4, 0.3], [0.2, 0.5, 0.8], 400, 4),
}


def coverage(policy, scene, trials):
    """The share of `trials` in which each of the three intervals holds the true value."""
    logger, rates, count, steps = (np.array(x) for x in SCENES[scene])
    target, rng, covered = np.array([0.2, 0.3, 0.5]), np.random.default_rng(0), []
    # An episode goes on with probability 0.7, for up to `steps` steps.
    truth = target @ rates * ((0.9 * 0.7) ** np.arange(steps)).sum()
    for _ in range(trials):
        episode = np.repeat(np.arange(count), rng.geometric(0.3, count).clip(max=steps))
        action = rng.choice(3, len(episode), p=logger)
        report = tpd.evaluate_logs(
            policy,
            np.tile(np.log(target), (len(action), 1)),
            action,
            rng.random(len(action)) < rates[action],
            np.log(logger)[action],
            reward_model=lambda _, action: 0.7 * rates[action],
            episode=episode,
            gamma=0.9,
        )
        estimates = (report.ips, report.snips, report.doubly_robust)
        covered.append([estimate.low <= truth <= estimate.high for estimate in estimates])
    return np.mean(covered, axis=0)


@pytest.mark.slow
@pytest.mark.parametrize("scene", SCENES)
def test_the_intervals_cover_the_truth_about_95_times_in_100(policy, scene):
    least, most = np.array(stats.binom.interval(1 - 1e-4, 600, 0.95)) / 600
    shares = coverage(policy, scene, 600)
    assert ((least <= shares) & (shares <= most)).all(), shares


@pytest.mark.parametrize("gamma", [1.0, 0.2])
def test_long_episodes_that_lose_all_weight_widen_the_interval_as_far_as_they_count(policy, gamma):
    lengths = np.where(np.arange(5000) % 5, 1, 20)
    rng, episode = np.random.default_rng(0), np.repeat(np.arange(5000), lengths)
    action, log_propensity = rng.integers(3, size=len(episode)), np.log(1 / 3) + 0 * episode
    reward = 1 + (rng.random(len(action)) < np.array([0.1, 0.2, 0.5])[action])
    logs = (np.tile([0, 0, 1], (len(action), 1)), action, reward, log_propensity)
    report = tpd.evaluate_logs(policy, *logs, deterministic=True, episode=episode, gamma=gamma)
    truth = 1.5 * (0.8 + 0.2 * (gamma ** np.arange(20)).sum())
    for estimate in (report.ips, report.snips):
        assert estimate.low < truth < estimate.high < truth * (1.1 if gamma < 1 else 2)
    assert ("few episodes carry the estimate" in str(report)) == (gamma == 1)


def test_rows_that_all_earned_nothing_leave_room_for_a_rare_reward(policy):
    action = np.arange(300) % 3
    logits = np.tile([0, 0, 1], (300, 1))
    logs = (logits, action, np.arange(300) == 0, np.full(300, np.log(1 / 3)))
    report = tpd.evaluate_logs(policy, *logs, deterministic=True)
    # No click in 100 trials bounds the rate at 0.0295 (95%, one side) or 0.0362 (two sides).
    assert report.snips.value == 0
    assert 0.029 < report.snips.high < 0.037


def test_logs_that_the_policy_would_never_play_bound_nothing(policy):
    report = tpd.evaluate_logs(
        policy, [[0, 0, 1]] * 2, [0, 1], [1, 2], [-1, -1], deterministic=True
    )
    assert (report.effective_sample_size, report.ips.value) == (0, 0)
    assert np.isnan(report.snips.value)
    assert (report.ips.low, report.snips.high) == (-np.inf, np.inf)
    assert "would play none of these rows" in str(report)


def test_the_report_is_a_table_with_no_warning_for_sound_logs(policy):
    action = np.arange(3000) % 3
    logs = (np.zeros((3000, 3)), action, action, np.full(3000, np.log(1 / 3)))
    # The standard error is sqrt(2 / 3 / 3000) = 0.0149.
    assert str(tpd.evaluate_logs(policy, *logs)).splitlines() == [
        "Reward per row, estimated from 3,000 logged rows",
        "                       value   95% interval",
        "  IPS                  1.000   0.970 to 1.030",
        "  self-normalised IPS  1.000   0.970 to 1.030",
        "  the logger's own     1.000   0.970 to 1.030",
        "Effective sample size: 3,000 (100% of the rows). Mean weight: 1.",
        "No log can show what an action earns where the logger never took it.",
    ]


@pytest.mark.parametrize(
    ("propensity", "words"),
    [
        (np.where(np.arange(900) < 3, 1e-3, 1 / 3), "few rows carry the estimate, in effect 11 of"),
        (np.ones(900), "About 67% of the policy's probability is on actions that the logger never"),
        (np.where(np.arange(900) % 2, 1, 1 / 3), "450 rows have a propensity of 1"),
        (np.full(900, 1 / 3), "all rewards are equal"),
        (np.full(900, 0.1), "the propensities are too small"),
    ],
)
def test_the_report_says_why_to_doubt_it(policy, propensity, words):
    logs = (np.zeros((900, 3)), np.zeros(900, int), np.ones(900), np.log(propensity))
    assert words in " ".join(str(tpd.evaluate_logs(policy, *logs)).split())
