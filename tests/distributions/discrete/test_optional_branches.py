"""Branches that are out of play where their mask allows nothing."""

import functools

import mpmath
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.checks import assert_close, assert_same_structure, value_and_gradient
from tests.distributions.enumeration import assert_matches_enumeration

# The wide branch has a block of its own, between the short ones.
BRANCHES = [3, 40, 2]
LOGITS, OTHER = np.random.default_rng(0).normal(size=(2, 45)).astype(np.float32)
FAMILIES = [tpd.MultiCategorical, tpd.EpsilonGreedy, tpd.GumbelSoftmax]


def mask_without(*branches):
    return np.repeat([index not in branches for index in range(3)], BRANCHES)


def softmax(logits):
    return [mpmath.exp(x) / sum(map(mpmath.exp, logits)) for x in logits]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_result_is_that_of_the_other_branches(family, compiled):
    mask = mask_without(1)

    def totals(dist, other, action):
        return tf.stack([dist.log_prob(action), dist.entropy(), dist.kl(other)])

    @compiled
    def with_branch(logits):
        make = functools.partial(family, branches=BRANCHES, action_mask=mask, optional_branches=[1])
        found = value_and_gradient(lambda x: totals(make(x), make(OTHER), [2, -1, 1]), logits)
        return *found, make(logits).valid, make(logits).sample(5, seed=0)

    value, gradient, valid, sample = with_branch(tf.constant(np.where(mask, LOGITS, np.nan)))
    expected, slopes = value_and_gradient(
        lambda x: totals(family(x, [3, 2]), family(OTHER[mask], [3, 2]), [2, 1]), LOGITS[mask]
    )
    assert_close(value, expected)
    assert_close(gradient[mask], slopes)
    assert not np.any(gradient[~mask])
    assert valid
    assert not np.any(sample[:, 1])


@pytest.mark.parametrize("family", FAMILIES)
def test_only_a_listed_branch_may_be_empty_and_nan_still_shows(family):
    masks = np.array([mask_without(*x) for x in [(), (0,), (1,), (0, 2), (0,)]])
    logits = np.tile(LOGITS, (5, 1))
    logits[4, -1] = np.nan
    listed = family(logits, BRANCHES, masks, optional_branches=np.array([2, 0]))
    assert listed.valid.numpy().tolist() == [True, True, False, True, False]
    nothing = family(LOGITS, BRANCHES, mask_without(0, 1, 2), optional_branches=True)
    assert nothing.valid
    assert nothing.log_prob([7, -1, 99]) == nothing.entropy() == 0


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(tpd.MultiCategoricalHead, [2, 2]),
        functools.partial(tpd.EpsilonGreedyHead, [2, 2]),
        functools.partial(tpd.GumbelSoftmaxHead, [2, 2]),
        functools.partial(tpd.DependentCategoricalHead, [2, 2]),
        functools.partial(tpd.BernoulliHead, 2),
        functools.partial(tpd.head_for_space, spaces.MultiDiscrete([2, 2], dtype=np.int8)),
        functools.partial(tpd.head_for_space, spaces.MultiDiscrete([2, 2]), "uniform"),
        functools.partial(tpd.head_for_space, spaces.MultiBinary(2)),
    ],
)
def test_a_head_ignores_what_is_given_for_a_branch_out_of_play(make):
    head = make(optional_branches=[0])
    head = type(head).from_config(head.get_config())
    call = functools.partial(head, tf.ones([1, 4]), action_mask=[0, 0, 1, 1])
    expected = call(given_action=np.array([[0, 1]]))
    assert expected["valid"][0]
    for ignored in (-1, 1, 2**40, np.nan):
        assert_same_structure(call(given_action=np.array([[ignored, 1]])), expected, 0)
    assert not make()(tf.ones([1, 4]), action_mask=[0, 0, 1, 1])["valid"][0]


def test_one_hots_are_ignored_too():
    dist = tpd.GumbelSoftmax(tf.zeros(5), [2, 3], [0, 0, 1, 1, 1], optional_branches=True)
    draw = dist.score([np.nan, np.nan, 0, 1, 0])
    assert_close(draw.log_prob, -np.log(3))
    assert_close(draw.raw_sample, [1, 0, 0, 1, 0])


def test_a_dependent_branch_that_is_out_of_play_is_no_dead_end():
    # First action 0 needs no second. Second action 1 leaves the third, which is needed, nothing.
    tables = [None, [[0, 0, 0], [1, 1, 1]], [[1, 1], [0, 0], [0, 1]]]

    def make(logits):
        return tpd.DependentCategorical(
            logits, [2, 3, 2], tables, [[], [0], [1]], optional_branches=[1]
        )

    def law_of(a, b, c, _, e, f, g):
        first, second, third = softmax([a, b]), softmax([c, e]), softmax([f, g])
        law = {(0, 0, k): first[0] * third[k] for k in (0, 1)}
        law |= {(1, 0, k): first[1] * second[0] * third[k] for k in (0, 1)}
        return law | {(1, 2, 1): first[1] * second[1]}

    assert_matches_enumeration(make, law_of, LOGITS[:7], OTHER[:7])
    dist, law = make(LOGITS[:7]), law_of(*LOGITS[:7].tolist())
    assert dist.valid
    assert set(map(tuple, dist.sample(500, seed=0).numpy().tolist())) == set(law)
    # The third branch is conditioned on 0, whatever was given for the second.
    assert_close(np.exp(dist.log_prob([[0, -1, 0], [0, 2, 0]])), [float(law[0, 0, 0])] * 2)


def test_an_optional_branch_can_still_be_a_dead_end_for_a_later_one():
    tables = [None, [[0, 0], [0, 1]], [[0, 0], [1, 1]]]
    dist = tpd.DependentCategorical(
        tf.zeros(6), [2, 2, 2], tables, [[], [0], [1]], optional_branches=[1]
    )
    assert_close(np.exp(dist.log_prob([[0, 0, 0], [1, 1, 0]])), [0, 0.5])


def test_wrong_codes_for_bits_are_not_taken_for_out_of_play():
    head = tpd.head_for_space(spaces.MultiBinary([2, 2]), optional_branches=True)
    call = tf.function(lambda mask: head(tf.ones([1, 4]), action_mask=mask)["valid"])
    assert not call(tf.constant([[[0.0, 1.0], [2.0, 2.0]]]))[0]


def test_a_space_passes_the_option_to_its_branches_but_not_into_a_one_of():
    space = spaces.Dict(
        move=spaces.Discrete(3, start=4),
        pick=spaces.OneOf([spaces.Box(0, 1), spaces.Discrete(2)]),
    )
    head = tpd.head_for_space(space, optional_branches=True)
    masks = {"move": np.zeros([2, 3]), "pick": np.array([[1, 1], [0, 0]])}
    out = head(tf.ones([2, 4]), action_mask=masks)
    assert out["sample"]["move"].numpy().tolist() == [4, 4]
    assert out["valid"].numpy().tolist() == [True, False]
    masks = {"pick": (None, np.zeros(2))}
    assert not np.any(head(tf.ones([50, 4]), action_mask=masks)["sample"]["pick"][0])
    with pytest.raises(ValueError, match=r"lists indices, but each of .* has branches"):
        tpd.head_for_space(space, optional_branches=[0])


@pytest.mark.parametrize("wrong", [[2], [-1], [True, False], "all", 1, None, [0.5]])
def test_bad_arguments(wrong):
    with pytest.raises((TypeError, ValueError), match="list of branch indices from 0 to 1"):
        tpd.MultiCategoricalHead([2, 3], optional_branches=wrong)
