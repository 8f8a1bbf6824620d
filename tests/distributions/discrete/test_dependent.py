import itertools

import hypothesis
import mpmath
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st
from scipy import special

import tf_policy_dists as tpd
from tests.checks import assert_close, value_and_gradient
from tests.distributions.enumeration import (
    assert_draws_follow,
    assert_estimates_are_unbiased,
    assert_matches_enumeration,
)

PAIR = [[], [0]]
SQUARES = [[1, 0, 1], [0, 1, 0]]

# Unit, order, target. Unit 1 has orders, but none of them has a target.
BRANCHES, PARENTS, HIDDEN = [3, 2, 2], [[], [0], [0, 1]], 2
TABLES = [
    np.ones(3),
    np.array([[1, 1], [1, 0], [1, 1]]),
    np.array([[[1, 1], [0, 1]], [[0, 0], [1, 1]], [[0, 0], [1, 1]]]),
]


def legal_actions(branches, parents, tables):
    return [
        action
        for action in np.ndindex(*branches)
        if all(tables[j][tuple(action[i] for i in (*own, j))] for j, own in enumerate(parents))
    ]


def chained_law(legal, logit):
    """Each choice is a softmax over those that start some legal action."""
    law = {}
    for action in legal:
        law[action] = 1
        for j, choice in enumerate(action):
            options = {other[j] for other in legal if other[:j] == action[:j]}
            weights = {option: mpmath.exp(logit(action[:j], option)) for option in options}
            law[action] *= weights[choice] / sum(weights.values())
    return law


def with_embedding(x):
    """`x` is 7 logits, 2 of context, then the embeddings and the kernel."""
    embeddings, kernel = tf.reshape(x[9:19], [5, HIDDEN]), tf.reshape(x[19:], [HIDDEN, 4])
    return tpd.DependentCategorical(x[:9], BRANCHES, TABLES, PARENTS, embeddings, kernel)


def law_with_embedding(*x):
    starts = [0, 3, 5]

    def logit(earlier, choice):
        column = starts[len(earlier)] + choice
        total = x[column]
        for unit in range(HIDDEN if earlier else 0):
            rows = [start + made for start, made in zip(starts, earlier, strict=False)]
            hidden = x[7 + unit] + sum(x[9 + HIDDEN * row + unit] for row in rows)
            total += max(hidden, 0) * x[19 + 4 * unit + column - 3]
        return total

    return chained_law(legal_actions(BRANCHES, PARENTS, TABLES), logit)


POINT, OTHER = np.random.default_rng(0).normal(size=(2, 27)).astype(np.float32).tolist()


def test_piece_then_square():
    dist = tpd.DependentCategorical(tf.zeros(5), [2, 3], [None, SQUARES], PAIR)
    assert_draws_follow(dist, {(0, 0): 0.25, (0, 2): 0.25, (1, 1): 0.5}, [2, 3])
    assert_close(dist.entropy(), 1.5 * np.log(2))
    assert_close(dist.conditional([1, 0]).probs(), [0.5, 0.5, 0, 1, 0])
    assert_close(tf.reduce_sum(tf.exp(dist.log_prob(dist.enumerate_support()))), 1)


def test_tables_and_embedding_against_enumeration():
    dist, law = with_embedding(POINT), law_with_embedding(*POINT)
    assert {action[0] for action in law} == {0, 2}
    assert_draws_follow(dist, law, BRANCHES)
    assert_matches_enumeration(with_embedding, law_with_embedding, POINT, OTHER)

    actions, probs = np.array(list(law)), np.array(list(law.values()), float)
    assert_close(dist.mean(), probs @ actions)
    assert_close(dist.variance(), probs @ (actions - probs @ actions) ** 2)


def test_estimates_are_unbiased():
    embeddings, kernel = np.reshape(POINT[9:19], [5, HIDDEN]), np.reshape(POINT[19:], [HIDDEN, 4])
    assert_estimates_are_unbiased(
        lambda x: tpd.DependentCategorical(x, BRANCHES, TABLES, PARENTS, embeddings, kernel),
        lambda *x: law_with_embedding(*x, *POINT[9:]),
        POINT[:9],
        OTHER[:9],
    )


@hypothesis.settings(max_examples=15)
@hypothesis.given(st.data())
def test_any_parents_give_exactly_the_legal_actions(data):
    branches = data.draw(st.lists(st.integers(1, 3), min_size=2, max_size=4))
    parents = [[i for i in range(j) if data.draw(st.booleans())] for j in range(len(branches))]
    rng = np.random.default_rng(data.draw(st.integers(0, 1000)))
    rows = 6
    tables = [
        rng.random([rows, *(branches[i] for i in (*own, j))]) < 0.7 for j, own in enumerate(parents)
    ]
    logits = rng.normal(size=(rows, sum(branches)))
    flat = np.concatenate([table.reshape(rows, -1) for table in tables], 1)
    starts = [0, *itertools.accumulate(branches)]

    dist = tpd.DependentCategorical(logits, branches, tables, parents)
    probs = np.exp(dist.log_prob(dist.enumerate_support()))
    drawn = tpd.DependentCategorical(logits, branches, flat, parents).sample(20).numpy()
    for row, valid in enumerate(dist.valid.numpy()):
        legal = legal_actions(branches, parents, [table[row] for table in tables])
        assert valid == bool(legal)
        if legal:
            law = chained_law(legal, lambda earlier, a, r=row: logits[r, starts[len(earlier)] + a])
            assert_close(probs[:, row], [float(law.get(a, 0)) for a in np.ndindex(*branches)])
            assert set(map(tuple, drawn[:, row])) <= set(legal)


def test_greedy_takes_each_argmax_in_turn():
    logits = [0.1, 0.0, 0.0, 9.0, 0.0]
    dist = tpd.DependentCategorical(logits, [2, 3], [None, SQUARES], PAIR)
    assert dist.deterministic_sample().numpy().tolist() == [0, 0]


def test_infinite_logit_makes_a_dead_end():
    dist = tpd.DependentCategorical([0, 9, 0, -np.inf, 0], [2, 3], [None, SQUARES], PAIR)
    assert_draws_follow(dist, {(0, 0): 0.5, (0, 2): 0.5}, [2, 3])


def test_masked_choices_get_no_gradient():
    gradient = value_and_gradient(lambda x: with_embedding(x).entropy(), POINT)[1].numpy()
    assert not gradient[[1, 11, 12]].any()  # The logit and the embedding of unit 1.


def test_invalid_rows(compiled):
    @compiled
    def run(params, mask):
        with tf.GradientTape() as tape:
            tape.watch(params)
            dist = tpd.DependentCategorical(
                params, [2, 3], mask, PAIR, tf.ones([2, 1]), tf.ones([1, 3])
            )
            entropy = dist.entropy()
        return dist.draw(seed=0), entropy, dist.valid_terms(), tape.gradient(entropy, params)

    only_last = [1, 1, 0, 0, 0, 0, 0, 1]
    mask = tf.constant([[1, 1, 0, 0, 0, 0, 0, 0], only_last, only_last])
    params = tf.constant([[0.0] * 6, [0, 0, 0, 0, 0, np.nan], [0, 0, np.nan, 0, 0, 0]])
    draw, entropy, valid, gradient = run(params, mask)
    assert draw.sample[0, 1] == 0
    assert draw.sample[1:].numpy().tolist() == [[1, 2], [1, 2]]
    np.testing.assert_allclose(draw.log_prob, [np.log(0.5), np.nan, 0], atol=1e-6)
    np.testing.assert_allclose(entropy, [np.log(2), np.nan, 0], atol=1e-6)
    assert valid.numpy().tolist() == [[True, False], [False, False], [True, True]]
    assert np.isfinite(gradient.numpy()[[0, 2]]).all()


def test_kl_is_infinite_only_where_a_reachable_action_is_missing():
    def make(pieces, squares, first_logit=0.0):
        return tpd.DependentCategorical([first_logit, 0, 0, 0, 0], [2, 3], [pieces, squares], PAIR)

    narrower = make([1, 1], [[1, 0, 0], [0, 1, 0]])
    assert make([1, 1], SQUARES, first_logit=-200.0).kl(narrower) == np.inf
    assert_close(make([0, 1], SQUARES).kl(narrower), np.log(2))


def test_rows_of_the_mask_and_of_the_other_distribution_broadcast():
    masks = np.array([[1, 1, 1, 0, 1, 0, 1, 0], [1, 1, 0, 0, 0, 0, 1, 0]])
    dist = tpd.DependentCategorical(tf.zeros(5), [2, 3], masks, PAIR)
    free = tpd.DependentCategorical(tf.zeros(5), [2, 3], mask_parents=PAIR)
    assert_close(dist.log_prob([1, 1]), np.log([0.5, 1]))
    assert_close(dist.kl(free), np.log(6) - np.array([1.5 * np.log(2), 0]))
    assert dist.sample(3, seed=[1, 2]).shape == (3, 2, 2)


def test_without_dependence_the_branches_are_independent():
    logits = np.float32([0.5, -1, 2, 0, 1])
    dist = tpd.DependentCategorical(logits, [2, 3], [1, 1, 1, 0, 1])
    expected = special.log_softmax(logits[:2])[1] + special.log_softmax(logits[[2, 4]])[1]
    assert_close(dist.log_prob([1, 2]), expected)
    assert (dist.log_prob([[2, 0], [-1, 0], [0, 1], [0, 3]]) <= -1e30).numpy().all()


def test_entropy_is_exact_only_up_to_the_limit():
    assert_close(tpd.DependentCategorical(tf.zeros(128), [64, 64]).entropy(), np.log(4096))
    dist = tpd.DependentCategorical(tf.zeros(129), [64, 65])
    assert_close(dist.estimate_entropy(), np.log(64 * 65))
    with pytest.raises(NotImplementedError, match=r"more than 4096\. Use `estimate_entropy`"):
        dist.entropy()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"action_mask": np.ones(5)}, ValueError, r"width 8.*shapes \[\[2\], \[2, 3\]\]"),
        ({"action_mask": [None, np.ones((3, 2))]}, ValueError, r"action_mask\[1\]"),
        ({"mask_parents": [[1], []]}, ValueError, "earlier branches"),
        ({"mask_parents": [[], [0, 0]]}, ValueError, "earlier branches"),
        ({"mask_parents": [[]]}, ValueError, "each of the 2 branches"),
        ({"mask_parents": [None, 0]}, TypeError, "a list of earlier"),
        ({"embeddings": np.ones((2, 4))}, ValueError, "both or neither"),
        ({"embeddings": np.ones((2, 4)), "kernel": np.ones((4, 3))}, ValueError, "width 9"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        tpd.DependentCategorical(tf.zeros(5), [2, 3], **{"mask_parents": PAIR, **arguments})
