import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy import stats

import tf_policy_dists as tpd
from tests.checks import assert_close, assert_follows, assert_frequencies, value_and_gradient

tfd, tfb, V = tfp.distributions, tfp.bijectors, tf.Variable
SAVED = Path(__file__).with_name("tfp_template_v1.json")
WEIGHTS, MEANS, SCALES = [0.3, 0.7], [-2.0, 1.0], [0.5, 1.5]


def at_start(template, **options):
    """The distribution of a reloaded head whose dense layer gives 0."""
    config = json.loads(json.dumps(tpd.TfpHead(template, **options).get_config()))
    head = tpd.TfpHead.from_config(config)
    return head.distribution(tf.zeros(head.params_size))


def mixture():
    choice = tfd.Categorical(V(np.log(WEIGHTS), dtype=tf.float32))
    return tfd.MixtureSameFamily(choice, tfd.Normal(V(MEANS), V(SCALES)))


def mixed(method, x):
    return getattr(stats.norm(MEANS, SCALES), method)(np.float64(x)[..., None]) @ WEIGHTS


def test_a_mixture_of_gaussians():
    dist = at_start(mixture())
    sample, log_prob = dist.sample_and_log_prob(10000, seed=1)
    assert_follows(sample, lambda x: mixed("cdf", x))
    assert_close(log_prob, np.log(mixed("pdf", sample)))
    assert_close([dist.deterministic_sample(), dist.mean()], [1, np.dot(WEIGHTS, MEANS)])
    assert not dist.has_exact_entropy
    with pytest.raises(NotImplementedError, match="estimate_entropy"):
        dist.entropy()
    with pytest.raises(NotImplementedError, match="estimate_kl"):
        dist.kl(dist)
    with pytest.raises(ValueError, match="reparameterise"):
        tpd.TfpHead(mixture(), reparameterize=True)


def test_a_saved_template_still_loads():
    head = tpd.TfpHead(json.loads(SAVED.read_text()))
    assert_close(head.distribution(tf.zeros(6)).log_prob(0.5), np.log(mixed("pdf", 0.5)))


def test_a_squashed_mixture_is_scored_before_the_tanh():
    dist = at_start(tfb.Tanh()(mixture()))
    draw = dist.score_raw([0.5, 12.0])
    assert draw.sample[1] == 1
    raw = np.array([0.5, 12])
    assert_close(draw.log_prob, np.log(mixed("pdf", raw) * np.cosh(raw) ** 2))
    assert_close(dist.log_prob(np.tanh(0.5)), draw.log_prob[0])
    assert np.exp(dist.log_prob(1.5)) == 0
    with pytest.raises(TypeError, match=r"TransformedDistribution of shape .* MixtureSameFamily"):
        dist.estimate_kl(at_start(mixture()))


def test_a_full_covariance_normal():
    tril = np.float32([[1, 0], [0.8, 0.5]])
    dist = at_start(tfd.MultivariateNormalTriL(V([1.0, 2.0]), V(tril)))
    normal = stats.multivariate_normal([1, 2], tril @ tril.T)
    sample, log_prob = dist.sample_and_log_prob(5000, seed=1)
    assert_follows(np.linalg.solve(tril, (sample.numpy() - [1, 2]).T), stats.norm.cdf)
    assert_close(log_prob, normal.logpdf(sample))
    assert_close(dist.entropy(), normal.entropy())
    assert dist.params.shape == [5]


@pytest.mark.parametrize(
    ("make", "law"),
    [
        (lambda: tfd.Gamma(V(2.0), V(4.0)), stats.gamma(2, scale=0.25)),
        (lambda: tfd.TruncatedNormal(V(0.0), V(1.0), -1.0, 2.0), stats.truncnorm(-1, 2)),
        (lambda: tfb.Shift(V(3.0))(tfd.Logistic(0.0, 2.0)), stats.logistic(3, 2)),
        (lambda: tfd.Sample(tfd.Laplace(V(1.0), 2.0), 3), stats.laplace(1, 2)),
    ],
    ids=["gamma", "truncated", "shifted", "repeated"],
)
def test_draws_by_quantile(make, law):
    dist = at_start(make())
    sample, log_prob = dist.sample_and_log_prob(2000, seed=1)
    assert_follows(sample, law.cdf)
    assert_close(log_prob, law.logpdf(sample).reshape(2000, -1).sum(1))
    assert_close(dist.deterministic_sample(), law.median())


@pytest.mark.parametrize("side", [-1, 1])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("loc", "scale"), [(0.5, 0.01), (3, 0.21), (3, 0.19), (6, 0.1), (120, 10), (9, 0.02), (2, 50)]
)
def test_a_truncated_normal_follows_its_law_far_from_its_mean(side, dtype, loc, scale):
    loc, scale, low, high = np.array([side * loc, scale, -1, 1], dtype)
    head = tpd.TfpHead(
        tfd.TruncatedNormal(V(loc), V(scale), low, high), reparameterize=True, dtype=dtype
    )
    law = stats.truncnorm(*np.float64([low - loc, high - loc]) / scale, loc, scale)
    params = tf.zeros(2, dtype)
    with tf.GradientTape() as tape:
        tape.watch(params)
        median = head.distribution(params).deterministic_sample()
    assert abs(law.cdf(median) - 0.5) < 1e-3
    assert 0 < tape.gradient(median, params)[0] < 1.01
    sample = head.distribution(params).sample(5000, seed=1)
    assert np.abs(sample).max() <= 1
    assert_follows(sample, law.cdf)


def test_a_draw_that_overflows_is_finite():
    assert np.isfinite(at_start(tfd.LogNormal(V(80.0), V(20.0))).sample(100, seed=1)).all()


@pytest.mark.parametrize(
    ("template", "log_pdf"),
    [
        (
            lambda: tfd.LogitNormal(V(16.0), V(3.0)),
            lambda x: stats.norm.logpdf(np.log(x / (1 - x)), 16, 3) - np.log(x * (1 - x)),
        ),
        (
            lambda: tfd.LogNormal(V(-90.0), V(20.0)),
            lambda x: stats.norm.logpdf(np.log(x), -90, 20) - np.log(x),
        ),
        (
            lambda: tfd.Kumaraswamy(V(2.0), V(0.05)),
            lambda x: np.log(2 * 0.05 * x) - 0.95 * np.log1p(-(x**2)),
        ),
        (
            lambda: tfd.Independent(tfb.Tanh()(tfd.Normal(V([9.0]), V([2.0]))), 1),
            lambda x: stats.norm.logpdf(np.arctanh(x), 9, 2) - np.log1p(-(x**2)),
        ),
    ],
    ids=["logit-normal", "log-normal", "Kumaraswamy", "an inner tanh"],
)
def test_a_draw_does_not_round_onto_an_open_bound(template, log_pdf):
    dist = at_start(template())
    sample, log_prob = dist.sample_and_log_prob(200, seed=1)
    expected = log_pdf(np.float64(sample).ravel())
    assert np.isfinite(expected).all()
    assert_close(log_prob, expected, 1e-3)
    assert_close(dist.log_prob(sample), expected, 1e-3)


@pytest.mark.parametrize("bijector", [tfb.Log, tfb.Square, tfb.Reciprocal])
def test_a_bijector_that_validates_its_arguments_can_draw(bijector):
    template = tfd.Independent(bijector(validate_args=True)(tfd.Exponential(V([1.0]))), 1)
    expected = bijector()(at_start(tfd.Exponential(V([1.0]))).sample(50, seed=1))
    assert_close(at_start(template).sample(50, seed=1), expected)


@pytest.mark.slow
def test_an_onnx_draw_does_not_round_past_an_open_bound(tmp_path):
    head = tpd.TfpHead(tfd.Independent(tfb.Tanh()(tfd.Normal(V([9.0] * 2), V([1.0] * 2))), 1))
    path = tpd.export_onnx(keras.Sequential([keras.Input((3,)), head]), tmp_path / "policy.onnx")
    outputs = tpd.load_policy(path).run(np.zeros((500, 3)))
    action = np.float64(outputs["sample"])
    assert (action < 1).all()
    expected = stats.norm.logpdf(np.arctanh(action), 9, 1) - np.log1p(-(action**2))
    assert_close(outputs["log_propensity"], expected.sum(1), 1e-3)


def test_discrete_draws():
    choice = at_start(tfd.Categorical(V(tf.math.log([0.2, 0.5, 0.3])), dtype=tf.int64))
    assert_frequencies(choice.sample(5000, seed=1), [0.2, 0.5, 0.3])
    assert choice.deterministic_sample().dtype == tf.int64
    bits = at_start(tfd.Bernoulli(probs=V([0.2, 0.9])))
    assert_frequencies(bits.sample(5000, seed=1).numpy() @ [1, 2], [0.08, 0.02, 0.72, 0.18])
    assert bits.deterministic_sample().numpy().tolist() == [0, 1]


@pytest.mark.parametrize("dtype", [tf.int32, tf.float32])
def test_a_fractional_or_out_of_range_index_is_impossible(dtype):
    logits = V(tf.math.log([[0.2, 0.5, 0.3]] * 2))
    head = tpd.TfpHead(tfd.Categorical(logits, dtype=dtype))
    actions = [[1, 2], [1.5, 2], [1, -0.5], [3, 0], [0, -1], [np.nan, 0], [2.0**32, 0]]
    dist = head.distribution(tf.zeros(6))
    for score in (dist.log_prob, dist.raw_log_prob):
        assert_close(score(actions), [np.log(0.15), *[-1e30] * 6])
    slope = value_and_gradient(lambda x: head.distribution(x).log_prob(actions), tf.zeros(6))[1]
    assert_close(slope, [-0.2, 0.5, -0.3, -0.2, -0.5, 0.7])


def test_a_fractional_bit_is_impossible():
    assert_close(tf.exp(at_start(tfd.Bernoulli(probs=V(0.2))).log_prob([1, 0.5])), [0.2, 0])


def test_a_scaled_index_survives_rounding():
    probs = np.arange(1, 11, dtype=np.float32) / 55
    dist = at_start(tfb.Scale(0.1)(tfd.Categorical(V(np.log(probs)), dtype=tf.float32)))
    assert_close(tf.exp(dist.log_prob([*np.arange(10) / 10, 0.15])), [*probs, 0])


def test_scaling_changes_no_mass_and_stretches_a_simplex_in_its_own_dimensions():
    probs = [0.2, 0.5, 0.3]
    levels = at_start(tfb.Scale(2.0)(tfd.Categorical(V(tf.math.log(probs)), dtype=tf.float32)))
    assert_close(levels.log_prob([0.0, 2.0, 4.0]), np.log(probs))
    assert_close(levels.entropy(), stats.entropy(probs))
    shares = at_start(tfb.Scale(10.0)(tfd.Dirichlet(V([2.0, 3.0, 4.0]))))
    expected = stats.dirichlet([2, 3, 4]).logpdf(probs) - 2 * np.log(10)
    assert_close(shares.log_prob([2.0, 5.0, 3.0]), expected)


def test_an_action_on_a_bound_adds_no_gradient():
    head = tpd.TfpHead(tfb.Tanh()(tfd.Normal(V([0.0]), 1.0)))
    actions = [[1.0], [0.5], [-3.0]]
    slope = value_and_gradient(lambda x: head.distribution(x).log_prob(actions), [0.0])[1]
    assert_close(slope, [np.arctanh(0.5)])


def test_a_foreign_sampler_keeps_row_seeds_outside_xla():
    head = tpd.TfpHead(tfd.Dirichlet(V([2.0, 3.0, 4.0])), project=False)
    x, seeds = np.zeros([2000, 3], np.float32), np.arange(2000)
    sample = tf.function(head)(x, seed=seeds, deterministic=seeds == 0)["sample"].numpy()
    assert_close(sample[0], np.array([1, 2, 3]) / 6)
    assert_follows(sample[1:, 0], stats.beta(2, 7).cdf)
    assert_close(head(x[:2], seed=tf.constant([9, 4], tf.int64))["sample"], sample[[9, 4]])


@pytest.mark.parametrize("reparameterize", [False, True])
def test_gradients_and_a_custom_constraint(reparameterize):
    scale = tfp.util.TransformedVariable([2.0], tfb.Exp())
    head = tpd.TfpHead(tfd.Normal(V([1.0]), scale), reparameterize, project=False)
    params = tf.zeros([4, 2])
    sample, pathwise = value_and_gradient(lambda x: head(x, seed=1)["sample"], params)
    offset = sample.numpy() - 1
    assert_close(pathwise, np.hstack([np.ones_like(offset), offset]) * reparameterize)
    slopes = value_and_gradient(lambda x: head(x, seed=1)["total_log_probs"], params)[1]
    score = np.hstack([offset / 4, offset**2 / 4 - 1])
    assert_close(slopes, np.tile([0, -1], [4, 1]) if reparameterize else score)
    assert_close(head.distribution([1.0, 0.0]).kl(head.distribution([0.0, 0.0])), 1 / 8)


def test_a_variable_used_twice_is_one_parameter():
    both = V([2.0])
    assert tpd.TfpHead(tfd.Beta(both, both)).params_size == 1


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: lambda x: tfd.Normal(x, 1.0), TypeError, "not a class or a function"),
        (lambda: tfd.Normal(0.0, 1.0), ValueError, "nothing to learn"),
        (lambda: tfd.Normal(V([0.0, 0.0]), V(1.0)), ValueError, "full shape"),
        (lambda: tfd.Normal(V([0.0]), V(1.0)), ValueError, "full shape"),
        (lambda: tfd.Normal(V(0.0), V(0.0)), ValueError, "`scale` must start"),
        (lambda: tfd.Uniform(0.0, V(1.0)), ValueError, "default constraint for `high`"),
        (
            lambda: tfd.JointDistributionSequential([tfd.Normal(V(0.0), 1.0)]),
            ValueError,
            "one tensor",
        ),
        (
            lambda: tfb.Inline(tf.exp, forward_min_event_ndims=0)(tfd.Normal(V(0.0), 1.0)),
            TypeError,
            "can't be saved without code",
        ),
    ],
)
def test_templates_that_cannot_work(make, error, message):
    with pytest.raises(error, match=message):
        tpd.TfpHead(make())


def nested(levels):
    return [nested(levels - 1)] if levels else 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"law": {"kind": "distributions", "name": "kl_divergence"}}, "not one of"),
        ({"law": {"kind": "distributions", "name": "math.sqrt"}}, "not one of"),
        ({"law": {"kind": "builtins", "name": "print"}}, "can't be used"),
        ({"law": "Normal"}, "can't be used"),
        ({"law": nested(40)}, "at most 32 levels"),
        ({"version": 2}, "upgrade"),
    ],
)
def test_a_file_can_name_only_tfp_classes(change, message):
    with pytest.raises(ValueError, match=message):
        tpd.TfpHead(json.loads(SAVED.read_text()) | change)
