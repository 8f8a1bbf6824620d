"""The families whose maths needs float64 or a special function, in LiteRT and ONNX."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.serving import models

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("suffix", [".tflite", ".onnx"])]

DRAWS = 20_000
LEAST = 1e-3
TRIL = np.float32([[1.0, 0, 0], [0.5, 2.0, 0], [-1.0, 0.3, 0.1]])
CONCENTRATIONS = [(0.002, 0.01, 0.005), (0.3, 0.6, 40), (1, 1, 1), (2.5, 3, 7), (1e6, 3e5, 2)]


def our_heads():
    x = keras.Input((3,), name="observation")
    options = {"min_concentration": LEAST, "project": False}
    outputs = {
        "beta": tpd.BetaHead(1, low=-1.0, high=3.0, **options)(x[:, :2]),
        "dirichlet": tpd.DirichletHead(3, **options)(x),
        "clipped": tpd.ClippedGaussianHead(1, project=False)(x[:, :2]),
    }
    return keras.Model(x, outputs)


def tfp_heads():
    """At an observation of 0, each head is its template."""
    from tensorflow_probability import bijectors as tfb
    from tensorflow_probability import distributions as tfd

    V = tf.Variable
    templates = {
        "normal": tfd.Normal(V(1.0), V(2.0)),
        "log_normal": tfd.Independent(tfd.LogNormal(V([0.5]), V([0.7])), 1),
        "upper_tail": tfd.TruncatedNormal(V(-3.0), V(0.21), -1.0, 1.0),
        "deep_tail": tfd.TruncatedNormal(V(6.0), V(0.1), -1.0, 1.0),
        "squashed": tfb.Tanh()(tfd.MultivariateNormalDiag(V([0.5]), V([0.7]))),
        "tril": tfd.MultivariateNormalTriL(V([1.0, 2.0, 3.0]), V(TRIL)),
        "fixed_tril": tfd.MultivariateNormalTriL(V([1.0, 2.0, 3.0]), TRIL),
        "mixture": tfd.MixtureSameFamily(
            tfd.Categorical(V([0.0, 1.0])), tfd.Normal(V([-2.0, 1.0]), V([0.5, 1.0]))
        ),
    }
    x = keras.Input((1,), name="observation")
    return keras.Model(x, {key: tpd.TfpHead(each)(x) for key, each in templates.items()})


def assert_follows(values, cdf):
    assert stats.kstest(np.ravel(values).astype(np.float64), cdf).pvalue > models.SMALLEST_P_VALUE


def logit_cdf(a, b):
    """The CDF of the logit of a Beta value, also where that value underflows."""

    def lower(x, a, b):
        tail = np.exp(a * np.minimum(x, -30) - np.log(a) - special.betaln(a, b))
        return np.where(x < -30, tail, special.betainc(a, b, special.expit(x)))

    return lambda x: np.where(x < 0, lower(x, a, b), 1 - lower(-x, b, a))


def assert_log_density(actual, concentration, log_shares):
    expected = (concentration - 1) @ log_shares.T + special.gammaln(concentration.sum())
    expected -= special.gammaln(concentration).sum()
    # Rounding a log-share to float32 moves the result by about 1e-7 times its slope.
    assert_close(actual, expected, 1e-5 + 1e-6 * np.sqrt(concentration.max()))


@pytest.mark.parametrize("wanted", CONCENTRATIONS, ids=str)
def test_beta_and_dirichlet_follow_their_laws_and_report_them(suffix, exports, wanted):
    above = np.array(wanted) - LEAST
    params = np.float32(above + np.log(-np.expm1(-above)))
    concentration = np.logaddexp(0, params.astype(np.float64)) + LEAST
    drawn = exports(our_heads).load(suffix).run(np.tile(params, (DRAWS, 1)))

    logit = drawn["beta/raw_sample"].astype(np.float64)
    assert_follows(logit, logit_cdf(*concentration[:2]))
    assert_close(drawn["beta/sample"], 4 * special.expit(logit) - 1, 1e-6)
    log_shares = special.log_expit(np.hstack([logit, -logit]))
    assert_log_density(drawn["beta/log_probs"][:, 0] + np.log(4), concentration[:2], log_shares)

    log_shares = special.log_softmax(drawn["dirichlet/raw_sample"].astype(np.float64), -1)
    assert_close(drawn["dirichlet/sample"], np.exp(log_shares), 1e-6)
    assert_log_density(drawn["dirichlet/log_probs"][:, 0], concentration, log_shares)
    # Breaking the stick gives two Beta values.
    first, second, third = log_shares.T
    assert_follows(second - third, logit_cdf(*concentration[1:]))
    rest = concentration[1:].sum()
    assert_follows(first - np.logaddexp(second, third), logit_cdf(concentration[0], rest))


@pytest.mark.parametrize(("mu", "log_sigma"), [(0.5, 0.0), (-1.5, -1.0), (30.0, 0.0)])
def test_a_clipped_gaussian_follows_its_law_and_reports_it(suffix, exports, mu, log_sigma):
    drawn = exports(our_heads).load(suffix).run(np.tile([mu, log_sigma, 0], (DRAWS, 1)))
    normal, raw = stats.norm(mu, np.exp(log_sigma)), drawn["clipped/raw_sample"]
    assert_follows(raw, normal.cdf)
    np.testing.assert_array_equal(drawn["clipped/sample"], np.clip(raw, -1, 1))
    cases = [raw <= -1, raw >= 1], [normal.logcdf(-1), normal.logsf(1)], normal.logpdf(raw)
    assert_close(drawn["clipped/log_probs"], np.select(*cases), 1e-5)


def test_tfp_normals_follow_their_laws_and_report_them(suffix, exports):
    outputs = exports(tfp_heads).load(suffix).run(np.zeros((DRAWS, 1)))

    def drawn(head, key="sample"):
        return np.squeeze(outputs[f"{head}/{key}"]).astype(np.float64)

    for head, law in (
        ("normal", stats.norm(1, 2)),
        ("log_normal", stats.lognorm(0.7, 0, np.exp(0.5))),
    ):
        assert_follows(drawn(head), law.cdf)
        assert_close(drawn(head, "total_log_probs"), law.logpdf(drawn(head)), 1e-5)

    for head, loc, scale in (("upper_tail", -3, 0.21), ("deep_tail", 6, 0.1)):
        law = stats.truncnorm((-1 - loc) / scale, (1 - loc) / scale, loc, scale)
        assert np.abs(drawn(head)).max() <= 1
        assert_follows(drawn(head), law.cdf)
        assert_close(drawn(head, "total_log_probs"), law.logpdf(drawn(head)), 1e-3)

    law, raw = stats.norm(0.5, 0.7), drawn("squashed", "raw_sample")
    assert_follows(np.arctanh(drawn("squashed")), law.cdf)
    expected = law.logpdf(raw) + 2 * np.log(np.cosh(raw))
    assert_close(drawn("squashed", "total_log_probs"), expected, 1e-5)

    for head in ("tril", "fixed_tril"):
        white = np.linalg.solve(np.float64(TRIL), (drawn(head) - [1, 2, 3]).T)
        assert_follows(np.square(white).sum(0), stats.chi2(3).cdf)
        assert_follows(white, stats.norm.cdf)
        expected = stats.norm.logpdf(white).sum(0) - np.log(np.diag(TRIL)).sum()
        assert_close(drawn(head, "total_log_probs"), expected, 3e-4)  # TFP adds 1e-5 to a scale.

    weights, parts = special.softmax([0, 1]), stats.norm([-2, 1], [0.5, 1])
    assert_follows(drawn("mixture"), lambda x: parts.cdf(x[:, None]) @ weights)
    expected = np.log(parts.pdf(drawn("mixture")[:, None]) @ weights)
    assert_close(drawn("mixture", "total_log_probs"), expected, 1e-5)


POSITIVE = np.geomspace(1e-30, 1e30, 400)
SIGNED = np.concatenate([-np.geomspace(1e-20, 9, 400), [0], np.geomspace(1e-20, 9, 400)])
UNIT = np.concatenate([np.geomspace(1e-37, 0.5, 400), 1 - np.geomspace(6e-8, 0.5, 400)])
# For each of TensorFlow's functions: the exact one, its arguments, and where accuracy turns from
# relative to absolute.
FUNCTIONS = {
    "log1p": (np.log1p, np.concatenate([-UNIT, POSITIVE]), 0),
    "expm1": (np.expm1, SIGNED * 9, 0),
    "softplus": (lambda x: np.logaddexp(0, x), np.concatenate([SIGNED * 9, POSITIVE]), 0),
    "erf": (special.erf, SIGNED, 0),
    "erfc": (special.erfc, np.concatenate([SIGNED, np.linspace(0, 9, 3000)]), 0),
    "erfinv": (special.erfinv, np.concatenate([UNIT, -UNIT, [0]]), 0),
    "ndtri": (special.ndtri, np.concatenate([UNIT, np.linspace(0.49, 0.51, 999)]), 0.04),
    "lgamma": (special.gammaln, np.concatenate([POSITIVE, SIGNED[SIGNED % 1 > 0]]), 1),
}


class AppliesEachFunction(tpd.DeterministicHead):
    """Its action is each of `FUNCTIONS` at its one feature. A NaN is shown as `NAN`."""

    NAN = 12345.0

    def make_distribution(self, params, action_mask):
        values = tf.concat([getattr(tf.math, name)(params[:, :1]) for name in FUNCTIONS], -1)
        finite = tf.where(tf.abs(values) < np.inf, values, tf.where(values > 0, 3e38, -3e38))
        return super().make_distribution(tf.where(values <= np.inf, finite, self.NAN), action_mask)


def test_special_functions_in_a_head_are_accurate_and_keep_nan(suffix, tmp_path):
    head = AppliesEachFunction(len(FUNCTIONS), project=False)
    model = keras.Sequential([keras.Input((len(FUNCTIONS),)), head])
    policy = tpd.load_policy(models.EXPORTERS[suffix](model, tmp_path / f"p{suffix}"))

    def at(points, name):
        rows = np.tile(np.float32(points)[:, None], len(FUNCTIONS))
        return policy.run(rows)["sample"][:, list(FUNCTIONS).index(name)]

    for name, (exact, points, floor) in FUNCTIONS.items():
        expected, rtol = exact(np.float64(np.float32(points))), 2e-5 if name == "erfc" else 5e-6
        np.testing.assert_allclose(at(points, name), expected, rtol, 5e-6 * floor, err_msg=name)
        assert at([np.nan], name) == head.NAN, name
    assert_close(at([0, 1], "ndtri"), [-3e38, 3e38])


def test_the_special_functions_that_a_format_lacks_convert_before_a_head(suffix, tmp_path):
    x = keras.Input((1,), name="observation")
    layers = {name: keras.layers.Lambda(getattr(tf.math, name)) for name in FUNCTIONS}
    model = keras.Model(x, models.plain_head()(x) | {name: f(x) for name, f in layers.items()})
    policy = tpd.load_policy(models.EXPORTERS[suffix](model, tmp_path / f"p{suffix}"))
    points = np.linspace(0.01, 0.99, 50)[:, None]
    for name, (exact, *_) in FUNCTIONS.items():
        assert_close(policy.run(points)[name], exact(points), 1e-5)


def test_activations_before_a_head_do_not_become_series(suffix, tmp_path):
    def size(*layers):
        model = keras.Sequential([keras.Input((1,)), *layers, models.plain_head()])
        return models.EXPORTERS[suffix](model, tmp_path / f"p{suffix}").stat().st_size

    gelu = keras.layers.Lambda(lambda x: 0.5 * x * (1 + tf.math.erf(x / 2**0.5)))
    # The series for erf alone has some 60 ops, which take over 5 kB.
    assert size(gelu, keras.layers.Activation("softplus")) - size() < 3000


def test_arithmetic_that_a_converter_gets_wrong_is_right(suffix, tmp_path):
    x = keras.Input((2,), name="observation")
    functions = {
        "difference": lambda x: tf.transpose(2 - tf.transpose(x)),
        "quotient": lambda x: tf.transpose(3 / tf.transpose(x)),
        "zero": lambda x: x * 0,
        "is_lowest": lambda x: tf.equal(-tf.exp(100 * x), -np.inf),
        "sliced": lambda x: tf.stack([x, 2 * x], 1)[:, None, -1, ..., ::-1, None],
    }
    outputs = {name: keras.layers.Lambda(f)(x) for name, f in functions.items()}
    model = keras.Model(x, models.plain_head(2)(x) | outputs)
    policy = tpd.load_policy(models.EXPORTERS[suffix](model, tmp_path / f"p{suffix}"))
    points = np.float32([[0.5, 5], [7, -1], [3, 4]])
    served = policy.run(points)
    for name, function in functions.items():
        assert_close(served[name], function(tf.constant(points)))
