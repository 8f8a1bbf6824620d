import math

import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import tf_policy_dists as tpd
from tests.checks import (
    assert_close,
    assert_frequencies,
    exact_value_and_gradient,
    value_and_gradient,
)
from tf_policy_dists.distributions.discrete.branches import branch_layout

IMPOSSIBLE = np.float32(-1e30)
INF = math.inf


class ConstantNoise(tpd.Noise):
    def __init__(self, value):
        self.value = value

    def uniform(self, like, width):
        return tf.fill([*like.shape[:-1], width], tf.constant(self.value, like.dtype))


def random_problem(branches, rows, seed=0, scale=2.0):
    """Logits, a mask that leaves every branch an action, and exact log-probs per branch."""
    rng = np.random.default_rng(seed)
    logits = (scale * rng.normal(size=(*rows, sum(branches)))).astype(np.float32)
    mask = rng.random(logits.shape) < 0.6
    ends = np.cumsum(branches)
    np.put_along_axis(mask, ends - 1 - rng.integers(branches, size=(*rows, len(ends))), True, -1)
    parts = np.split(np.where(mask, logits.astype(np.float64), -INF), ends[:-1], -1)
    return logits, mask, [special.log_softmax(part, -1) for part in parts]


@given(
    branches=st.lists(st.integers(1, 9) | st.integers(30, 70), min_size=1, max_size=6),
    rows=st.sampled_from([(), (3,), (2, 1, 2)]),
    scale=st.sampled_from([0.01, 3.0, 1e4]),
    seed=st.integers(0, 2**31),
)
def test_agrees_with_scipy(branches, rows, scale, seed):
    logits, mask, exact = random_problem(branches, rows, seed, scale)
    dist = tpd.MultiCategorical(logits, branches, mask)
    draw, flat = dist.draw(seed=seed), np.concatenate(exact, -1)
    chosen = draw.sample.numpy() + np.cumsum(branches) - branches

    assert_close(dist.log_probs(), np.where(mask, flat, IMPOSSIBLE))
    assert np.take_along_axis(mask, chosen, -1).all()
    assert_close(draw.log_prob_terms, np.take_along_axis(flat, chosen, -1))
    assert_close(dist.log_prob(draw.sample), draw.log_prob)
    assert_close(dist.head_outputs(draw)["sample_onehot"], np.eye(sum(branches))[chosen].sum(-2))
    entropies = [stats.entropy(np.exp(part), axis=-1) for part in exact]
    assert_close(dist.branch_entropies(), np.stack(entropies, -1))
    assert_close(dist.deterministic_sample(), np.stack([part.argmax(-1) for part in exact], -1))
    assert_close(dist.branch_sums(dist.probs()), 1)
    assert np.all(dist.valid)


@pytest.mark.slow
@pytest.mark.parametrize("branches", [[3, 2, 4], [40, 2, 35, 5]], ids=str)
def test_gradients_follow_the_closed_forms(branches, compiled):
    logits, mask, exact = random_problem(branches, (4,))
    action = np.stack([np.argsort(part, -1)[:, -1] for part in exact], -1)

    @compiled
    def gradients(x):
        def of(method, *arguments):
            return value_and_gradient(
                lambda y: method(tpd.MultiCategorical(y, branches, mask), *arguments), x
            )[1]

        return of(tpd.MultiCategorical.log_prob, action), of(tpd.MultiCategorical.entropy)

    of_log_prob, of_entropy = gradients(logits)
    probs = [np.exp(part) for part in exact]
    onehots = [np.eye(size)[a] for size, a in zip(branches, action.T, strict=True)]
    slopes = [special.entr(p) - p * stats.entropy(p, axis=-1)[:, None] for p in probs]
    assert_close(of_log_prob, np.concatenate(onehots, -1) - np.concatenate(probs, -1))
    assert_close(of_entropy, np.concatenate(slopes, -1))
    assert not np.any(of_log_prob[~mask])
    assert not np.any(of_entropy[~mask])


@pytest.mark.slow
def test_samples_follow_the_probabilities(compiled):
    branches = [3, 1100, 2, 7, 41]
    logits, mask, exact = random_problem(branches, (), scale=0.4)
    sample = compiled(lambda x: tpd.MultiCategorical(x, branches, mask).sample(20_000, seed=1))
    actions = sample(logits).numpy()
    for action, log_probs in zip(actions.T, exact, strict=True):
        assert_frequencies(action, np.exp(log_probs))
    assert_frequencies(
        actions[:, 0] * 7 + actions[:, 3], np.exp(exact[0][:, None] + exact[3]).ravel()
    )


@pytest.mark.parametrize("uniform", [2.0**-24, 1 - 2.0**-24])
def test_extreme_noise_never_picks_a_masked_action(uniform, compiled):
    branches = [7, 31, 1100, 41]
    logits, mask, _ = random_problem(branches, (200,))
    draw = compiled(
        lambda x: tpd.MultiCategorical(x, branches, mask).sample(seed=ConstantNoise(uniform))
    )
    assert np.take_along_axis(mask, draw(logits).numpy() + np.array([0, 7, 38, 1138]), -1).all()


def run_hard_logits(logits, mask):
    def objective(x):
        dist, twin = (tpd.MultiCategorical(x, action_mask=mask) for _ in range(2))
        return dist.entropy() + dist.draw(seed=0).log_prob + dist.kl(twin)

    dist = tpd.MultiCategorical(logits, action_mask=mask)
    gradient = value_and_gradient(objective, logits)[1]
    return dist.probs(), dist.entropy(), dist.sample(4000, seed=0), dist.valid, gradient


# `run_hard_logits` for each execution mode, so that the cases share one trace.
HARD_LOGITS_RUNS = {}


@pytest.mark.parametrize(
    ("logits", "mask", "probs"),
    [
        ([30, 2, 0], [0, 1, 1], [0, special.expit(2), special.expit(-2)]),
        ([0, -INF, 0], [1, 1, 1], [0.5, 0, 0.5]),
        ([1000, 1000, 1000], [1, 1, 1], [1 / 3] * 3),
        ([-1e9, -1e9, 0], [1, 1, 0], [0.5, 0.5, 0]),
        ([3e38, -3e38, 0], [1, 1, 1], [1, 0, 0]),
        ([0, INF, 0], [1, 1, 1], [0, 1, 0]),
        ([math.nan, INF, 0], [0, 0, 1], [0, 0, 1]),
    ],
)
def test_hard_logits(logits, mask, probs, compiled, request):
    mode = request.node.callspec.params["compiled"]
    run = HARD_LOGITS_RUNS.setdefault(mode, compiled(run_hard_logits))
    got, entropy, sample, valid, gradient = run(np.float32(logits), np.int32(mask))
    assert_close(got, probs)
    assert np.array_equal(got == 0, np.equal(probs, 0))
    assert_close(entropy, stats.entropy(probs))
    assert_frequencies(sample, probs)
    assert valid
    assert np.isfinite(gradient).all()


def test_masked_log_probs_have_no_gradient():
    def masked_entry(x):
        return tpd.MultiCategorical(x, action_mask=[1, 0, 1]).log_probs()[1]

    value, gradient = value_and_gradient(masked_entry, [1.0, 2.0, 3.0])
    assert value == IMPOSSIBLE
    assert not np.any(gradient)


@pytest.mark.parametrize("size", [3, 40])
def test_wholly_masked_and_nan_branches(size, compiled):
    logits, mask = np.zeros((3, 2 + size), np.float32), np.ones((3, 2 + size))
    mask[0, 2:], mask[2, 2], logits[2, 2:] = 0, 0, np.nan

    @compiled
    def run(x):
        def objective(y):
            dist = tpd.MultiCategorical(y, [2, size], mask[:2])
            other = tpd.MultiCategorical(y + tf.range(2.0 + size), [2, size], mask[:2])
            return tf.stack([dist.log_prob([0, 1]), dist.entropy(), dist.kl(other)])

        dist = tpd.MultiCategorical(x, [2, size], mask)
        draws = dist.draw(seed=0), dist.deterministic_draw()
        return draws, dist.valid, dist.probs(), value_and_gradient(objective, x[:2])

    draws, valid, probs, (values, gradient) = run(logits)
    assert valid.numpy().tolist() == [False, True, False]
    for draw in draws:
        assert draw.sample[0, 1] == 0
        assert 1 <= draw.sample[2, 1] < size
        assert_close(draw.log_prob[:2], [-math.log(2), -math.log(2 * size)])
        assert np.isnan(draw.log_prob[2])
    assert_close(probs[0, 2:], np.eye(size)[0])
    first_kl = stats.entropy([0.5, 0.5], special.softmax([0, 1]))
    assert_close(values[:, 0], [-math.log(2), math.log(2), first_kl])
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_validate_args_names_the_row_and_branch(wrap):
    @wrap
    def draw(mask):
        return tpd.MultiCategorical(tf.zeros([3, 5]), [2, 3], mask, validate_args=True).sample()

    assert draw(np.ones((3, 5))).shape == (3, 2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="row 2, branch 1"):
        draw(np.array([[1] * 5, [1] * 5, [1, 1, 0, 0, 0.0]]))


@pytest.mark.parametrize("action", [[1, 0], [3, 0], [0, 2], [-1, 0], [0.5, 0], [2**32, 0]], ids=str)
def test_impossible_actions(action):
    dist = tpd.MultiCategorical(np.zeros(5, np.float32), [3, 2], [1, 0, 1, 1, 1])
    assert dist.log_prob(action) == IMPOSSIBLE


def test_kl_and_its_gradients(compiled):
    def exact(*logits):
        p, q = (
            [mp.exp(x) / sum(map(mp.exp, row)) for x in row] for row in (logits[:2], logits[3:])
        )
        return sum(a * mp.log(a / b) for a, b in zip(p, q, strict=False))

    def kl(x):
        return tpd.MultiCategorical(x[:, :3], None, [1, 1, 0]).kl(tpd.MultiCategorical(x[:, 3:]))

    points = np.float32([[1, 2, 3, 0.5, 2, -1], [0, -120, 0, -150, 0, 0], [1, 2, 0, 1, 2.05, -9]])
    values, gradients = compiled(lambda x: value_and_gradient(kl, x))(points)
    expected = [exact_value_and_gradient(exact, point) for point in points]
    assert_close(values, [value for value, _ in expected])
    assert_close(gradients, [gradient for _, gradient in expected])


def test_kl_at_its_extremes():
    masked = tpd.MultiCategorical([1.0, 2.0, 3.0], action_mask=[1, 0, 1])
    value, gradient = value_and_gradient(
        lambda x: tpd.MultiCategorical(x, action_mask=[1, 0, 1]).kl(masked), [1.0, 2.0, 3.0]
    )
    assert value == 0
    assert not np.any(gradient)
    assert tpd.MultiCategorical([1.0, 2.0, 3.0]).kl(masked) == INF
    near = tpd.MultiCategorical([0.0, 0.0]).kl(tpd.MultiCategorical([0.0, 1e-3]))
    assert float(near) == pytest.approx(1e-6 / 8, rel=1e-2)


def test_estimators_are_right_on_average():
    other = tpd.MultiCategorical([0.0, 1.0, 0.0])
    logits = np.tile(np.float32([1, 0, 2]), (60_000, 1))
    for estimate, exact in [
        (lambda d: d.estimate_entropy(seed=0), lambda d: d.entropy()),
        (lambda d: d.estimate_kl(other, seed=0), lambda d: d.kl(other)),
    ]:
        estimated, expected = (
            value_and_gradient(lambda x, f=f: f(tpd.MultiCategorical(x)), logits)
            for f in (estimate, exact)
        )
        for got, want in zip(estimated, expected, strict=True):
            assert_close(np.mean(got, 0), want[0], 0.02)


def test_probabilities_temperature_moments_and_support():
    dist = tpd.MultiCategorical.from_probs([[0.2, 0, 0.8, 1, 3]], [3, 2])
    first, second = dist.branch_probs()
    assert_close(first, [[0.2, 0, 0.8]])
    assert_close(second, [[0.25, 0.75]])
    assert_close(dist.mean(), [[1.6, 0.75]])
    assert_close(dist.variance(), [[4 * 0.2 * 0.8, 0.25 * 0.75]])
    support, joint = dist.enumerate_support(), [[0.05], [0.15], [0], [0], [0.2], [0.6]]
    assert_close(np.exp(dist.log_prob(support)), joint)
    assert_close(dist.to_tfp().prob(support), joint)
    cooled = tpd.MultiCategorical([1000.0, 1000.25], temperature=0.1)
    assert_close(cooled.probs(), special.softmax([0, 2.5]))


def test_temperature_has_a_gradient_beside_the_lowest_float():
    def first(temperature):
        return tpd.MultiCategorical([1.0, tf.float32.min, 0.0], temperature=temperature).probs()[0]

    p = special.expit(1 / 0.7)
    assert_close(value_and_gradient(first, 0.7)[1], -p * (1 - p) / 0.7**2)


def test_temperature_has_a_gradient_under_a_mask():
    def first(temperature):
        return tpd.MultiCategorical([1.0, 9.0, 0.0], None, [1, 0, 1], temperature).probs()[0]

    _, (slope,) = exact_value_and_gradient(lambda t: 1 / (1 + mp.exp(-1 / t)), [0.5])
    assert_close(value_and_gradient(first, 0.5)[1], slope)


def test_greedy_ties_go_to_the_first_allowed_action(compiled):
    mask = np.arange(43) % 3 != 0
    greedy = compiled(lambda x: tpd.MultiCategorical(x, [3, 40], mask).deterministic_sample())
    assert greedy(tf.zeros([43])).numpy().tolist() == [1, 1]


def test_work_grows_with_the_sum_of_the_sizes():
    def nodes(branches):
        def step(x):
            dist = tpd.MultiCategorical(x, branches, x > -1)
            return dist.draw(seed=0), dist.entropy(), dist.log_probs()

        graph = tf.function(step).get_concrete_function(tf.TensorSpec([4, sum(branches)])).graph
        sizes = [t.shape.num_elements() or 0 for op in graph.get_operations() for t in op.outputs]
        return len(graph.get_operations()), max(sizes)

    assert nodes([2 + i % 15 for i in range(256)])[0] == nodes([2 + i % 15 for i in range(32)])[0]
    assert nodes([1000] + [2] * 500)[1] <= 2 * 4 * 2000
    assert len(branch_layout(tuple(range(1, 1025))).blocks) <= 11
