import functools
import itertools

import mpmath
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import tf_policy_dists as tpd
from tests.checks import (
    assert_close,
    assert_frequencies,
    exact_value_and_gradient,
    value_and_gradient,
)
from tests.distributions.discrete.test_ranking import LOGITS, MASK, OTHER, slate_probability
from tests.distributions.enumeration import (
    assert_draws_follow,
    assert_estimates_are_unbiased,
    assert_matches_enumeration,
    exact_entropy,
)

ALLOWED = np.flatnonzero(MASK).tolist()
each_top_k = pytest.mark.parametrize("top_k", [1, 3])


def masked_pointer(top_k):
    """The distribution, and its law by brute force, as functions of the scores."""
    slates = list(itertools.permutations(ALLOWED, min(top_k, len(ALLOWED))))
    return (
        lambda scores: tpd.Pointer(scores, top_k, MASK),
        lambda *scores: {slate: slate_probability(scores, slate, ALLOWED) for slate in slates},
    )


@pytest.mark.parametrize("top_k", [1, 2, 4])
def test_draws_and_log_probs_follow_the_law(top_k):
    make, law_of = masked_pointer(top_k)
    assert_draws_follow(make(LOGITS), law_of(*LOGITS), [5] * top_k)
    assert_close(make(LOGITS).probs(), special.softmax(np.where(MASK, LOGITS, -np.inf)))


def test_one_place_against_enumeration():
    assert_matches_enumeration(*masked_pointer(1), LOGITS, OTHER)


@pytest.mark.parametrize("quantity", ["log_prob", "entropy"])
def test_first_and_second_derivatives_of_one_place(quantity, compiled):
    direction = np.float32(OTHER)

    @compiled
    def derivatives(scores):
        def value(x):
            dist = tpd.Pointer(x, 1, [MASK] * 3)
            return dist.entropy() if quantity == "entropy" else dist.log_prob([[3], [3], [1]])

        gradient = value_and_gradient(value, scores)[1]
        along = value_and_gradient(lambda x: value_and_gradient(value, x)[1] * direction, scores)
        return gradient, along[1]

    def exact(*scores):
        law = masked_pointer(1)[1](*scores)
        return exact_entropy(law) if quantity == "entropy" else mpmath.log(law[3,])

    def exact_along(*scores):
        return mpmath.diff(
            lambda t: exact(*(x + t * y for x, y in zip(scores, OTHER, strict=True))), 0
        )

    # The second row is all padding, and the third is given a masked action.
    got = derivatives(tf.constant([LOGITS, [-1e30] * 5, LOGITS]))
    for derivative, function in zip(got, (exact, exact_along), strict=True):
        slopes = np.array(exact_value_and_gradient(function, LOGITS)[1])
        assert_close(derivative, [slopes, 0 * slopes, slopes * (quantity == "entropy")])


@pytest.mark.parametrize("top_k", [2, 7])
def test_a_slate_has_unbiased_estimates(top_k):
    make, law_of = masked_pointer(top_k)
    assert_estimates_are_unbiased(make, law_of, LOGITS, OTHER)
    with pytest.raises(NotImplementedError, match="estimate_entropy"):
        make(LOGITS).entropy()
    with pytest.raises(NotImplementedError, match="estimate_kl"):
        make(LOGITS).kl(make(OTHER))


def test_a_short_slate_scores_only_its_filled_places():
    given = [3, 0, 4, 2, np.nan, 3, 99]
    value, gradient = value_and_gradient(lambda x: tpd.Pointer(x, 7, MASK).log_prob(given), LOGITS)
    expected, slopes = exact_value_and_gradient(
        lambda *x: mpmath.log(slate_probability(x, given[:4], ALLOWED)), LOGITS
    )
    assert_close(value, expected)
    assert_close(gradient, slopes)
    dist = tpd.Pointer(LOGITS, 7, MASK)
    assert dist.score(given).sample.numpy().tolist() == [3, 0, 4, 2, -1, -1, -1]
    assert dist.log_prob([3, 0, 4, -1, -1, -1, -1]) <= -1e30
    assert dist.valid


@pytest.mark.parametrize("action", [-1, 1, 5, 6, 0.5, 2**32])
def test_impossible_choices(action):
    assert tpd.Pointer(LOGITS, 1, MASK).log_prob([action]) <= -1e30
    assert tpd.Pointer(LOGITS, 2, MASK).log_prob([2, action]) <= -1e30


@pytest.mark.parametrize("family", [tpd.Pointer, tpd.Ranking])
def test_a_bad_place_leaves_the_others_alone(family, compiled):
    slates = np.array([[0, 1, -1], [0, 1, 1], [3, 1, 9], [2, 2, 0], [-1, 0, 3], [1, 1, 1]])
    left = np.array([[4, 3, 0], [4, 3, 0], [4, 3, 0], [4, 0, 3], [0, 4, 3], [4, 0, 0]])
    terms = compiled(lambda x: family(tf.zeros(4), 3).score(x).log_prob_terms)(slates)
    assert_close(terms, np.where(left, -np.log(np.maximum(left, 1)), -1e30))


@each_top_k
def test_reordering_the_candidates_reorders_the_probabilities(top_k):
    order, slate = np.array([3, 1, 4, 0, 2]), np.array([4, 0, 2])[:top_k]
    dist = tpd.Pointer(LOGITS, top_k, MASK)
    moved = tpd.Pointer(np.float32(LOGITS)[order], top_k, np.array(MASK)[order])
    assert_close(moved.probs(), dist.probs().numpy()[order], 1e-6)
    assert_close(moved.log_prob(np.argsort(order)[slate]), dist.log_prob(slate), 1e-6)


@each_top_k
@pytest.mark.parametrize("seed", [5, np.arange(8), np.arange(16).reshape(8, 2)], ids=np.ndim)
@pytest.mark.parametrize("size", [2, 70])
def test_padding_changes_no_seeded_action_nor_a_later_draw(top_k, seed, size):
    scores = np.random.default_rng(0).normal(size=(8, 2, size)).astype(np.float32)

    def draw(padding):
        def make(padded):
            pointer = tpd.Pointer(padded, top_k, np.arange(size + padding)[None, None] < size)
            return tpd.Composite([pointer, tpd.Gaussian(scores[..., :1], 0.0)])

        filler = np.resize(np.float32([np.nan, np.inf, 9.0, -np.inf]), (8, 2, padding))
        padded = np.concatenate([scores, filler], -1)
        log_prob, gradient = value_and_gradient(lambda x: make(x).draw(seed=seed).log_prob, padded)
        assert not gradient[..., size:].numpy().any()
        dist = make(padded)
        actions = [*dist.sample(seed=seed), *dist.sample(3, seed)]
        return [*actions, dist.estimate_entropy(seed), log_prob, gradient[..., :size]]

    for padded, plain in zip(draw(200), draw(0), strict=True):
        assert_close(padded, plain, 1e-5)


@functools.cache
def traced(top_k, xla):
    @tf.function(
        input_signature=[tf.TensorSpec([None, None]), tf.TensorSpec([None, None], tf.bool)],
        jit_compile=xla,
        autograph=False,
    )
    def run(scores, mask):
        return everything(scores, mask, top_k)

    return run


def everything(scores, mask, top_k):
    with tf.GradientTape() as tape:
        tape.watch(scores)
        dist = tpd.Pointer(scores, top_k, mask)
        draw = dist.draw(seed=[1, 2, 3])
        scored = dist.log_prob(draw.sample)
        entropy = dist.entropy() if top_k == 1 else dist.estimate_entropy(4)
        loss = scored + entropy
    gradient = tape.gradient(loss, scores)
    greedy = dist.deterministic_sample()
    return draw.sample, draw.log_prob, scored, entropy, greedy, dist.valid, dist.probs(), gradient


@each_top_k
@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_trace_serves_every_size(top_k, xla):
    for size in (0, 1, 130):
        scores = tf.random.stateless_normal([3, size], [0, 1])
        mask = np.arange(size) < np.array([[size], [2], [0]])
        got = traced(top_k, xla)(scores, mask)
        for value, expected in zip(got, everything(scores, mask, top_k), strict=True):
            assert_close(value, expected)
        sample, log_prob, _, entropy, greedy, valid, probs, gradient = map(np.array, got)
        is_filled = np.arange(top_k) < mask.sum(-1, keepdims=True)
        assert np.array_equal(sample != -1, is_filled)
        assert np.array_equal(greedy != -1, is_filled)
        assert np.array_equal(valid, mask.any(-1))
        assert_close(probs.sum(-1), valid)
        has_no_choice = mask.sum(-1) <= 1
        assert not np.column_stack([log_prob, entropy, gradient])[has_no_choice].any()


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize(("size", "width"), [(4, 1), (1, 4), (4, 5), (0, 1)])
def test_a_mask_of_another_width_is_never_broadcast(size, width, xla):
    scores, mask = tf.zeros([3, size]), tf.ones([3, width], tf.bool)
    with pytest.raises(ValueError, match=f"`action_mask` must have width {size}"):
        tpd.Pointer(scores, 1, mask)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"action_mask.*wrong.width"):
        traced(1, xla)(scores, mask)


@each_top_k
def test_ties_and_extreme_scores(top_k):
    dist = tpd.Pointer([0.0, np.inf, -1e30, np.inf, -np.inf], top_k)
    assert dist.deterministic_sample().numpy().tolist() == [1, 3, 0][:top_k]
    assert_frequencies(dist.sample(2000, seed=0)[:, 0], [0, 0.5, 0, 0.5, 0])
    assert_close(dist.log_prob([3, 1, 0][:top_k]), np.log(0.5))
    assert not tpd.Pointer([-1e30, -np.inf], top_k).valid


@each_top_k
def test_nan_in_an_allowed_score_makes_the_row_invalid(top_k):
    dist = tpd.Pointer([[0.0, np.nan], [0.0, 0.0]], top_k)
    assert np.isnan(dist.draw(seed=0).log_prob).tolist() == [True, False]
    with pytest.raises(tf.errors.InvalidArgumentError, match="row 0"):
        dist.assert_valid()


def test_tiny_probabilities_add_up_in_a_long_list():
    # Beside the first item, a float32 sum would lose each of the others.
    size, share = 200_000, 0.004
    scores = np.full(size, np.log(share / (size - 1)), np.float32)
    scores[0] = np.log1p(-share)
    drawn = np.concatenate([tpd.Pointer(scores).sample(4000, seed) for seed in range(20)])[:, 0]
    quarter = np.where(drawn == 0, 4, drawn * 4 // size)
    assert_frequencies(quarter, [*[share / 4] * 4, 1 - share])
    assert_frequencies(drawn[drawn > 0] % 4, [0.25] * 4)


def test_kl_refuses_other_candidates():
    with pytest.raises(ValueError, match="1 of 5, and 1 of 1"):
        tpd.Pointer(LOGITS).kl(tpd.Pointer([0.0]))
    kl = tf.function(lambda p, q: tpd.Pointer(p).kl(tpd.Pointer(q)), [tf.TensorSpec([None])] * 2)
    assert_close(kl([0.0, 0.0], np.log([0.2, 0.8])), np.log(0.5 / 0.4))
    with pytest.raises(tf.errors.InvalidArgumentError, match="other"):
        kl([0.0, 0.0], [0.0])


def test_neither_memory_nor_the_graph_grows_with_the_places():
    def graph_of(top_k):
        def step(scores):
            return value_and_gradient(lambda x: tpd.Pointer(x, top_k).draw().log_prob, scores)

        traced = tf.function(step, autograph=False).get_concrete_function(tf.TensorSpec([10_000]))
        return traced.graph.get_operations()

    few, many = graph_of(10), graph_of(1000)
    assert len(many) < 2 * len(few)
    assert max(tensor.shape.num_elements() or 0 for op in many for tensor in op.outputs) == 10_000
