import math

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import stats

import tf_policy_dists as tpd
from tests.checks import assert_close, assert_follows, assert_frequencies
from tests.spaces.members import assert_members

FEATURES = np.random.default_rng(0).normal(size=(5000, 2))


def uniform(space):
    head = tpd.head_for_space(space, "uniform")
    return head.distribution(tf.zeros([1, head.params_size], head.params_dtype))


def test_a_nested_space_with_a_mask():
    space = spaces.Dict(
        bits=spaces.MultiBinary(2),
        gear=spaces.Discrete(4, start=-1),
        steer=spaces.Box(np.float32([[2, 3]]), np.float32([[7, 3]])),
    )
    head = tpd.head_for_space(space, "uniform")
    out = head(FEATURES, action_mask={"bits": np.int8([2, 1]), "gear": np.int8([1, 0, 1, 1])})
    assert not head.weights
    assert_close(out["total_log_probs"], -math.log(2 * 3 * 5))
    assert_close(out["entropy"], math.log(2 * 3 * 5))
    assert_frequencies(out["sample"]["bits"].numpy() @ [1, 2], [0, 0, 0.5, 0.5])
    assert_frequencies(out["sample"]["gear"] + 1, [1 / 3, 0, 1 / 3, 1 / 3])
    assert_follows(out["sample"]["steer"][:, 0, 0], stats.uniform(2, 5).cdf)
    assert np.all(out["sample"]["steer"][:, 0, 1] == 3)


def test_one_of_picks_each_alternative_equally():
    space = spaces.OneOf([spaces.Discrete(5), spaces.Box(0, 4, (1,))])
    out = tpd.head_for_space(space, "uniform")(FEATURES)
    assert_frequencies(out["sample"][0], [0.5, 0.5])
    assert_close(out["total_log_probs"][:, 0], -np.log(np.where(out["sample"][0], 8, 10)))


def test_real_values():
    dist, law = uniform(spaces.Box(2, 7, (1,))), stats.uniform(2, 5)
    values = np.float32([[1.99], [2], [7], [7.01], [np.nan]])
    assert_close(tf.exp(dist.log_prob(values)), [0, 0.2, 0.2, 0, 0])
    assert_close([dist.mean(), dist.deterministic_sample()], law.mean())
    assert_close(dist.variance(), law.var())
    assert_close(dist.kl(dist), [0])
    assert_close(dist.to_tfp().log_prob([3.0]), [law.logpdf(3)])
    with pytest.raises(ValueError, match="same `low` and `high`"):
        dist.kl(uniform(spaces.Box(2, 8, (1,))))


def test_the_widest_float_box():
    largest = float(np.finfo(np.float32).max)
    draw = uniform(spaces.Box(-largest, largest, (1,))).draw(5000)
    assert_follows(draw.sample, stats.uniform(-largest, 2 * largest).cdf)
    assert_close(draw.log_prob, -math.log(2 * largest))


def test_integers_too_many_for_logits():
    low, count = -(2**45), 3 * 2**45
    space = spaces.Box(low, low + count - 1, (), np.int64)
    dist, law = uniform(space), stats.randint(low, low + count)
    draw = dist.draw(5000)
    assert_members(space, {"sample": draw.sample[:, 0], "valid": range(50)})
    assert_follows(draw.sample, law.cdf)
    assert_frequencies(draw.sample % 8, [1 / 8] * 8)
    assert_close(draw.log_prob, -math.log(count))
    assert_close(dist.mean(), low + (count - 1) / 2)
    assert_close(dist.variance(), (count**2 - 1) / 12)
    assert dist.log_prob(dist.deterministic_sample()) > -1e29
    for impossible in (low - 1, low + count, 0.5):
        assert tf.exp(dist.log_prob(impossible)) == 0


@pytest.mark.parametrize(
    ("space", "message"),
    [(spaces.Box(0, np.inf, (1,)), "needs bounds that are finite"), (spaces.Discrete(2**48), "47")],
)
def test_spaces_with_no_uniform_law(space, message):
    with pytest.raises(ValueError, match=message):
        tpd.head_for_space(space, "uniform")
