import itertools

import mpmath
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

import tf_policy_dists as tpd
from tests.checks import (
    assert_close,
    assert_frequencies,
    exact_value_and_gradient,
    value_and_gradient,
)
from tests.distributions.enumeration import (
    assert_draws_follow,
    assert_estimates_are_unbiased,
    assert_matches_enumeration,
)

LOGITS, OTHER, MASK = [0.5, 30.0, -1.0, 0.0, 1.2], [1.0, 0.0, 0.3, -2.0, 0.0], [1, 0, 1, 1, 1]


def slate_probability(logits, slate, allowed):
    left, probability = set(allowed), 1
    for item in slate:
        probability *= mpmath.exp(logits[item]) / sum(mpmath.exp(logits[i]) for i in left)
        left.remove(item)
    return probability


def masked_ranking(top_k):
    """The distribution, and its law by brute force, as functions of the logits."""
    allowed = np.flatnonzero(MASK).tolist()
    slates = list(itertools.permutations(allowed, top_k))
    return (
        lambda logits: tpd.Ranking(logits, top_k, MASK),
        lambda *logits: {slate: slate_probability(logits, slate, allowed) for slate in slates},
    )


def test_slate_log_prob():
    dist = tpd.Ranking(np.log([0.5, 0.3, 0.2]).astype(np.float32), top_k=2)
    assert_close(dist.score([0, 1]).log_prob_terms, np.log([0.5, 0.3 / 0.5]))


@pytest.mark.parametrize("top_k", [1, 2, 4])
def test_against_enumeration(top_k):
    make, law_of = masked_ranking(top_k)
    assert_draws_follow(make(LOGITS), law_of(*LOGITS), [5] * top_k)
    assert_matches_enumeration(make, law_of, LOGITS, OTHER)


def test_estimates_are_unbiased():
    assert_estimates_are_unbiased(*masked_ranking(3), LOGITS, OTHER)


@pytest.mark.parametrize("top_k", [3, 8, 9])
def test_later_places_stay_exact_beside_a_dominant_item(top_k):
    logits = [1e4, 0.0, 0.5, -1e4, -1e4 - 1, -1e4, 40.0, 1.0, -3.0]
    slate = [0, 6, 2, 7, 1, 8, 4, 3, 5][:top_k]
    value, gradient = value_and_gradient(lambda x: tpd.Ranking(x, top_k).log_prob(slate), logits)
    expected, slopes = exact_value_and_gradient(
        lambda *x: mpmath.log(slate_probability(x, slate, range(9))), logits
    )
    assert_close(value, expected)
    assert_close(gradient, slopes)


def test_draws_stay_random_at_every_scale_of_logit():
    dist = tpd.Ranking([0.0, 1e9, 1.0, 1e9, np.inf, -1e9, -1e9], top_k=6)
    slates = dist.sample(5000, seed=1).numpy()
    assert (slates[:, 0] == 4).all()
    assert_frequencies(slates[:, 1], [0, 0.5, 0, 0.5])
    assert_frequencies(slates[:, 3], special.softmax([0, -np.inf, 1]))
    assert_frequencies(slates[:, 5], [0, 0, 0, 0, 0, 0.5, 0.5])


def test_infinite_logits_share_the_first_places():
    dist = tpd.Ranking([np.inf, 0.0, np.inf, np.inf], top_k=2)
    assert_close(np.exp(dist.log_prob([[0, 3], [0, 1]])), [1 / 6, 0])
    assert_close(dist.entropy(), np.log(6))


def test_long_lists_are_drawn_by_chunks_with_the_same_law():
    # Items 0 to 2 share a chunk, and the last chunk is short. The light items count as one.
    heavy, weights = [0, 1, 2, 150, 302], [8.0, 1.0, 3.0, 2.0, 4.0]
    logits = np.full(303, np.log(2 / 298), np.float32)
    logits[heavy] = np.log(weights)
    group = np.full(303, 5)
    group[heavy] = range(5)
    probs = np.zeros([6, 6, 6])
    for groups in np.ndindex(probs.shape):
        left, probs[groups] = np.array([*weights, 2.0]), 1
        for each in groups:
            probs[groups] *= left[each] / left.sum()
            left[each] -= 2 / 298 if each == 5 else left[each]
    slates = tpd.Ranking(logits, 3).sample(20_000, seed=1).numpy()
    assert_frequencies(group[slates] @ [36, 6, 1], probs.ravel())


def test_long_list_with_too_few_allowed_items():
    mask = np.zeros([2, 303], bool)
    mask[0, [1, 302]] = True
    slates = tpd.Ranking(tf.zeros(303), 4, mask).sample(50, seed=[1, 2]).numpy()
    assert set(map(tuple, slates[:, 0])) == {(1, 302, -1, -1), (302, 1, -1, -1)}
    assert (slates[:, 1] == -1).all()


def test_greedy_ties_short_rows_and_nan(compiled):
    @compiled
    def run(logits, mask):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            dist = tpd.Ranking(logits, 3, mask)
            draw = dist.draw(seed=0)
        gradient = tape.gradient(draw.log_prob_terms, logits)
        return dist.deterministic_draw(), draw.sample, dist.valid_terms(), gradient

    logits = tf.constant([[0, 1, 1, 0], [5, 0, 5, 1], [1, 2, 3, 4], [1, np.nan, np.nan, 2]])
    mask = tf.constant([[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0], [0, 1, 1, 1]])
    greedy, drawn, valid, gradient = run(logits, mask)
    assert greedy.sample[:3].numpy().tolist() == [[1, 2, 0], [3, 1, -1], [-1, -1, -1]]
    assert [sorted(row) for row in drawn[1:].numpy()] == [[-1, 1, 3], [-1, -1, -1], [1, 2, 3]]
    assert_close(greedy.log_prob_terms[1:3], [[np.log(special.expit(1)), 0, 0], [0, 0, 0]])
    assert np.isnan(greedy.log_prob[3])
    assert valid.numpy().tolist() == [[1, 1, 1], [1, 1, 1], [0, 0, 0], [0, 0, 0]]
    assert np.isfinite(gradient[:3]).all()
    assert not gradient.numpy()[:3][mask[:3] == 0].any()


def test_unfilled_places_may_hold_anything():
    dist = tpd.Ranking([0.0, 1.0, 2.0, 3.0], 3, [1, 1, 0, 0])
    assert_close(dist.log_prob([[1, 0, 2], [1, 0, -1], [1, 0, 1]]), np.log(special.expit(1)))
    assert_close(dist.entropy(), stats.entropy(special.softmax([0, 1])))
    assert dist.score([1, 0, 2]).sample.numpy().tolist() == [1, 0, -1]
    assert dist.log_prob([1, -1, -1]) <= -1e30
    dist.assert_valid()


@pytest.mark.parametrize(("logits", "mask"), [([0.5, 9.0, -1.0], [1, 0, 1]), ([0.5, -1.0], None)])
def test_entropy_and_kl_of_a_short_slate_are_those_of_its_filled_places(logits, mask):
    dist, uniform = tpd.Ranking(logits, 3, mask), tpd.Ranking(np.float32(logits) * 0, 3, mask)
    probs = special.softmax([0.5, -1.0])
    assert_close(dist.entropy(), stats.entropy(probs))
    assert_close(dist.kl(uniform), stats.entropy(probs, [0.5, 0.5]))
    assert (dist.sample(20, seed=0).numpy()[:, 2] == -1).all()


def test_kl_between_slates_of_different_lengths_is_infinite():
    short, full, empty = (tpd.Ranking([0.0, 1.0], 2, mask) for mask in ([1, 0], [1, 1], [0, 0]))
    assert short.kl(full) == full.kl(short) == np.inf
    assert empty.kl(full) == full.kl(empty) == 0


def test_impossible_slates():
    dist = tpd.Ranking([0.0, 1.0, -np.inf], 2)
    assert (dist.log_prob([[0, 0], [0, 2], [1, -1], [0, 3], [0, 2**32 + 1]]) <= -1e30).numpy().all()
    assert dist.log_prob([0.5, 1.0]) <= -1e30
    assert tpd.Ranking([0.0, 1.0, 2.0], 2).kl(dist) == np.inf


def test_entropy_is_exact_only_up_to_the_limit():
    assert_close(tpd.Ranking(tf.zeros(64), 2).entropy(), np.log(64 * 63))
    assert_close(tpd.Ranking(tf.zeros(5000), 1).entropy(), np.log(5000))
    dist = tpd.Ranking(tf.zeros(65), 2)
    assert not dist.has_exact_entropy
    assert_close(dist.estimate_entropy(), np.log(65 * 64))
    with pytest.raises(NotImplementedError, match="estimate_entropy"):
        dist.entropy()
    with pytest.raises(NotImplementedError, match="estimate_kl"):
        dist.kl(dist)


def test_to_tfp():
    twin = tpd.Ranking(OTHER).to_tfp()
    slate = [2, 0, 4, 1, 3]
    assert_close(twin.log_prob(slate), float(mpmath.log(slate_probability(OTHER, slate, range(5)))))
    with pytest.raises(NotImplementedError, match="top_k"):
        tpd.Ranking(OTHER, 2).to_tfp()


def test_bad_arguments():
    with pytest.raises(ValueError, match="`top_k` must be at most the number of items, 5"):
        tpd.RankingHead(5, 6)
    with pytest.raises(ValueError, match="`action` must have width 2"):
        tpd.Ranking(LOGITS, 2).log_prob([0, 1, 2])
    with pytest.raises(ValueError, match=r"sizes \[5, 5\] and \[5\]"):
        tpd.Ranking(LOGITS, 2).kl(tpd.Ranking(LOGITS, 1))


def test_no_tensor_outgrows_the_logits_and_little_noise_is_drawn():
    def step(logits):
        return value_and_gradient(lambda x: tpd.Ranking(x, 10).draw(seed=0).log_prob, logits)

    graph = tf.function(step).get_concrete_function(tf.TensorSpec([256, 100_000])).graph
    tensors = [tensor for op in graph.get_operations() for tensor in op.outputs]
    largest = max((tensor.shape.num_elements() or 0) * tensor.dtype.size for tensor in tensors)
    assert largest == 256 * 100_000 * 4
