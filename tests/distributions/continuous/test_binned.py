import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

import tf_policy_dists as tpd
from tests.checks import assert_close, assert_frequencies, value_and_gradient

IMPOSSIBLE = np.float32(-1e30)
LOGITS = np.float32([0.3, -1.0, 2.0, 0.0, 1.0, -0.5, 0.2])
CENTRES = [np.array([1, 3, 5, 7]), np.array([-2, 0, 2])]
PROBS = [special.softmax(np.float64(part)) for part in np.split(LOGITS, [4])]


def binned(logits=LOGITS):
    return tpd.Binned(logits, bins=[4, 3], low=[0, -3], high=[8, 3])


def test_samples_are_centres_with_their_bins_frequencies():
    draw = binned().draw(20_000, seed=0)
    first, second = draw.raw_sample.numpy().T
    assert np.array_equal(draw.sample, np.column_stack([CENTRES[0][first], CENTRES[1][second]]))
    assert_frequencies(3 * first + second, np.outer(*PROBS).ravel())
    assert_close(draw.log_prob, np.log(PROBS[0][first] * PROBS[1][second]))


def test_an_action_has_the_mass_of_its_bin(compiled):
    def score(x):
        return value_and_gradient(lambda x: binned(x).log_prob([2.7, 2.9]), x)

    value, gradient = compiled(score)(LOGITS)
    assert_close(value, np.log(PROBS[0][1] * PROBS[1][2]))
    assert_close(gradient, [0, 1, 0, 0, 0, 0, 1] - np.concatenate(PROBS))


def test_entropy_kl_and_moments():
    dist, others = binned(), [special.softmax(part) for part in np.split(-LOGITS, [4])]
    assert_close(dist.entropy(), sum(map(stats.entropy, PROBS)))
    assert_close(dist.kl(binned(-LOGITS)), sum(map(stats.entropy, PROBS, others)))
    laws = [stats.rv_discrete(values=pair) for pair in zip(CENTRES, PROBS, strict=True)]
    assert_close(dist.mean(), [law.mean() for law in laws])
    assert_close(dist.variance(), [law.var() for law in laws])
    with pytest.raises(ValueError, match="same `bins`, `low` and `high`"):
        dist.kl(tpd.Binned(LOGITS, [4, 3], 0, 8))


def test_the_greedy_action_is_the_first_likeliest_centre():
    assert binned([0, 1, 0, 1, 2, 0, 0]).deterministic_sample().numpy().tolist() == [3, -2]


@pytest.mark.parametrize("data", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_both_bounds_lie_in_a_bin(dtype, data):
    low, high = [0.1, 0.7, -0.3, -1e-3], [0.7, 1.1, 0.1, 1e9 + 0.1]
    dist = tpd.Binned(np.zeros(28, dtype), 7, low, high)
    assert dist.score(data([low, high])).raw_sample.numpy().tolist() == [[0] * 4, [6] * 4]
    coarser = np.float32 if np.float32 in (dtype, data) else np.float64
    past = np.nextafter(coarser([low, high]), coarser([[-np.inf], [np.inf]])).astype(data)
    assert np.all(dist.score(past).log_prob_terms == dtype(-1e30))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_edge_belongs_to_the_bin_above(dtype):
    dist = tpd.Binned(np.zeros(20, dtype), 20, -1, 1)
    edges = (np.arange(-9, 10) / 10).astype(dtype)[:, None]
    assert np.array_equal(dist.score(edges).raw_sample[:, 0], np.arange(1, 20))
    below = np.where(edges == 0, -1e-30, np.nextafter(edges, dtype(-1)))
    assert np.array_equal(dist.score(below).raw_sample[:, 0], np.arange(19))


@pytest.mark.parametrize(
    ("bins", "low", "high"),
    [(1, 2, 3), (3000, -0.1, 0.7), (256, 1e4, 1e4 + 1), (5, -3e38, 3e38), (7, 1e6, 1e6 + 1)],
)
def test_every_centre_lies_in_its_own_bin(bins, low, high):
    dist, indices = tpd.Binned(tf.zeros(bins), bins, low, high), np.arange(bins)[:, None]
    centres = dist.score_raw(indices).sample
    np.testing.assert_allclose(centres, low + (indices + 0.5) * (high - low) / bins, 1e-7, 1e-15)
    assert np.array_equal(dist.score(centres).raw_sample, indices)


def test_what_lies_outside_is_impossible(compiled):
    actions = np.float32([[-0.01, 0], [8.01, 0], [np.nan, 0], [np.inf, 0], [-np.inf, 0]])

    def score(x):
        return value_and_gradient(lambda x: binned(x).score(actions).log_prob_terms[:, 0], x)

    values, gradient = compiled(score)(LOGITS)
    assert np.all(values == IMPOSSIBLE)
    assert not np.any(gradient)
    assert np.all(binned().raw_log_prob([[-1, 0], [4, 0], [0, 3]]) == IMPOSSIBLE)


def test_nan_logits_give_a_centre_and_an_invalid_row():
    dist = binned(np.stack([LOGITS, np.append(np.nan, LOGITS[1:])]))
    assert dist.valid.numpy().tolist() == [True, False]
    assert dist.sample()[1, 0] in CENTRES[0]
    assert np.isnan(dist.log_prob([1.0, 0.0])).tolist() == [False, True]


def test_a_fixed_dimension_adds_nothing():
    dist, other = (tpd.Binned(x, [4, 3], [0, 0.1], [8, 0.1]) for x in (LOGITS, -LOGITS))
    assert np.all(dist.sample(50)[:, 1] == np.float32(0.1))
    assert_close(dist.log_prob([[1, 0.1], [1, 0.2]]), [np.log(PROBS[0][0]), -1e30])
    assert_close(dist.entropy(), stats.entropy(PROBS[0]))
    assert_close(dist.kl(other), stats.entropy(PROBS[0], special.softmax(-LOGITS[:4])))
    assert_close([dist.mean()[1], dist.variance()[1]], [0.1, 0])


def test_cloning_keeps_an_action_on_a_bound_in_the_outermost_bin():
    dist = tpd.Binned(tf.zeros(50_000), 50_000, -1, 1)
    moved = dist.off_bounds([[-1.0], [1.0], [1.00001], [0.9999], [1.001]])
    assert dist.score(moved).raw_sample[:, 0].numpy().tolist() == [0, 49_999, 49_999, 49_997, -1]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((3, 0, 1), ValueError, "an entry for each bin"),
        ((300, 0, 1), ValueError, "an entry for each bin"),
        (([2, 3], 0, 1), ValueError, "an entry for each bin"),
        ((0, 0, 1), ValueError, "`bins` must be at least 1"),
        ((2.0, 0, 1), TypeError, "`bins` must be an integer"),
        ((256, 0, np.inf), ValueError, "finite in float32"),
        ((256, 1, 0), ValueError, "swapped"),
        ((256, 1e6, 1e6 + 1), ValueError, "tell them apart"),
    ],
)
def test_wrong_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        tpd.Binned(tf.zeros(256), *arguments)
