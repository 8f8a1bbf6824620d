"""`serving_default` draws in ops of its own. They must keep the law, and each of its edges."""

import functools
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import tf_policy_dists as tpd
from tests.checks import assert_close, assert_frequencies
from tests.serving.c_api import Session

pytestmark = pytest.mark.slow

DRAWS = 20_000
FETCHED = ["sample", "branch_log_probs", "valid"]
# Branches, temperature and dtype. The widths cover `Multinomial` in one and two stages, and planes,
# each with and without padding. Eight or more unequal branches are transposed first.
CASES = {
    "one short": ((5,), None, "float32"),
    "two short": ((7, 5), None, "float32"),
    "equal": ((4, 4, 4), None, "float32"),
    "no choice": ((1,), None, "float32"),
    "few": ((3, 2, 110, 97), None, "float32"),
    "few, heated": ((3, 2, 128), 2.0, "float32"),
    "many": ((3, 2, 12, 40, 35, 7, 20, 4), None, "float32"),
    "many, heated": ((3, 2, 1, 5) * 2, 0.5, "float64"),
    "very wide": ((3100,), None, "float64"),
}
each_case = pytest.mark.parametrize(("branches", "temperature", "dtype"), CASES.values(), ids=CASES)


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    @functools.cache
    def write(branches, temperature, dtype):
        head = tpd.MultiCategoricalHead(
            branches, temperature=temperature, project=False, dtype=dtype
        )
        raw = keras.Input((sum(branches),), dtype=dtype, name="raw")
        mask = keras.Input((sum(branches),), name="action_mask")
        # Through a log, inputs that are numbers give logits of NaN, and of either infinity.
        model = keras.Model([raw, mask], head(keras.ops.log(raw), action_mask=mask))
        return tpd.export_saved_model(model, tmp_path_factory.mktemp("draws"))

    return write


@pytest.fixture(scope="module")
def serve(export):
    @functools.cache
    def start(branches, temperature, dtype):
        session = Session(export(branches, temperature, dtype))

        def draw(weights, allowed, rows):
            inputs = {"raw": np.asarray(weights, dtype), "action_mask": np.float32(allowed)}
            inputs = {name: np.tile(row, (rows, 1)) for name, row in inputs.items()}
            return session.run("serving_default", inputs, FETCHED).values()

        return draw

    return start


@each_case
def test_draws_follow_their_probabilities(serve, branches, temperature, dtype):
    weights = np.random.default_rng(0).uniform(0.5, 2, sum(branches))
    allowed = np.arange(len(weights)) % (3 if len(weights) < 1000 else 30) == 0
    allowed[np.cumsum(branches) - 1] = True
    masked = np.where(allowed, weights, -1)  # NaN under the mask is ignored.
    sample, terms, valid = serve(branches, temperature, dtype)(masked, allowed, DRAWS)
    logits = np.where(allowed, np.log(weights) / (temperature or 1), -math.inf)
    for branch, part in enumerate(np.split(logits, np.cumsum(branches)[:-1])):
        log_probs = special.log_softmax(part)
        assert_frequencies(sample[:, branch], np.exp(log_probs))
        assert_close(terms[:, branch], log_probs[sample[:, branch]])
    assert valid.all()


@each_case
def test_edges(serve, branches, temperature, dtype):
    draw, last = serve(branches, temperature, dtype), np.array(branches) - 1
    is_last = np.isin(np.arange(sum(branches)), np.cumsum(branches) - 1)
    everything = np.ones_like(is_last)

    sample, terms, valid = draw(everything, ~everything, 3)
    assert not any(each.any() for each in (sample, terms, valid))

    for weights, allowed in [
        (everything, is_last),
        (is_last, everything),  # The others' logits are -inf.
        (np.where(is_last, math.inf, 1), everything),
    ]:
        sample, terms, valid = draw(weights, allowed, 50)
        assert (sample == last).all()
        assert not terms.any()
        assert valid.all()

    sample, terms, valid = draw(-np.ones(len(is_last)), is_last, 50)
    assert (sample == last).all()
    assert np.isnan(terms).all()
    assert not valid.any()

    # Beside NaN, even a logit that overflows leaves the action among the allowed ones.
    starts = np.cumsum(branches) - branches
    allowed = is_last | ~np.isin(np.arange(len(is_last)), starts)
    for weight in (1e-30, math.inf):
        sample, terms, _ = draw(np.where(is_last, -1, weight), allowed, 50)
        assert (sample <= last).all()
        assert allowed[starts + sample].all()
        assert np.isnan(terms).all()

    # NaN spreads no further than its branch.
    sample, terms, valid = draw(np.r_[-1, np.ones(len(is_last) - 1)], everything, 50)
    assert ((sample >= 0) & (sample <= last)).all()
    assert np.isnan(terms[:, 0]).all()
    assert_close(terms[:, 1:], np.tile(-np.log(branches[1:]), (50, 1)))

    assert next(iter(draw(everything, everything, 0))).shape == (0, len(branches))


@each_case
def test_a_loaded_export_gives_the_gradient_of_its_draws_log_prob(
    export, branches, temperature, dtype
):
    starts, count = np.cumsum(branches) - branches, sum(branches)
    allowed = (np.arange(count) % 2 == 0) | np.isin(np.arange(count), starts)
    raw = tf.ones([1, count], dtype)
    loaded = tf.saved_model.load(export(branches, temperature, dtype))
    with tf.GradientTape() as tape:
        tape.watch(raw)
        out = loaded.serving_default({"raw": raw, "action_mask": np.float32([allowed])})
    probs = np.concatenate([part / part.sum() for part in np.split(allowed, starts[1:])])
    is_drawn = np.isin(np.arange(count), starts + out["sample"][0])
    gradient = tape.gradient(out["total_log_probs"], raw)
    assert_close(gradient[0], (is_drawn - probs) / (temperature or 1))


def test_a_loaded_export_under_xla_takes_no_masked_action_beside_nan(export):
    loaded = tf.saved_model.load(export(*CASES["equal"]))
    inputs = {"raw": [[1.0, 1, -1, 1] * 3] * 50, "action_mask": [[0.0, 1, 1, 1] * 3] * 50}
    compiled = tf.function(loaded.serving_default, jit_compile=True)
    out = compiled({name: tf.constant(rows) for name, rows in inputs.items()})
    assert (out["sample"].numpy() > 0).all()
    assert not out["valid"].numpy().any()


def test_a_gaussian_row_that_is_not_finite_gives_the_centre_and_nan(tmp_path):
    params = keras.Input((2,), name="params_in")
    head = tpd.GaussianHead(1, tanh_squash=True, low=0, high=10, project=False)
    session = Session(tpd.export_saved_model(keras.Model(params, head(params)), tmp_path))
    rows = np.float32([[math.inf, 0], [-math.inf, 0], [math.nan, 0], [0, math.nan], [1, -20]])
    out = session.run("serving_default", {"params_in": rows})
    assert_close(out["sample"][:, 0], [5, 5, 5, 5, 5 + 5 * math.tanh(1)])
    assert np.isnan(out["total_log_probs"][:, 0]).tolist() == [True] * 4 + [False]
    assert out["valid"].tolist() == [False] * 4 + [True]
