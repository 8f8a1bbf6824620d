"""One action for many units: its maths, absent units, open sizes and nesting."""

import functools

import keras
import mpmath
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

import tf_policy_dists as tpd
from tests.checks import assert_close, assert_same_structure, value_and_gradient
from tests.distributions.enumeration import assert_matches_enumeration
from tests.layers.cases import FEATURES
from tests.layers.shared.suite import (
    built,
    each_case,
    entropy_of,
    features,
    flat,
    mask_for,
    spread_weights,
    under_xla,
)

MICRO_RTS = [6, 4, 4, 4, 4, 7, 49]
RANDOM = np.random.default_rng(0)
PRESENT = np.array([[1, 1, 0, 1], [0, 0, 0, 0], [0, 1, 1, 1]], bool)


def test_against_enumeration():
    def make(logits):
        return tpd.PerUnit(tpd.MultiCategorical(tf.reshape(logits, [3, 2])), present=[1, 0, 1])

    def law_of(a, b, _, __, c, d):
        first, last = (
            [mpmath.exp(x) / sum(map(mpmath.exp, u)) for x in u] for u in ((a, b), (c, d))
        )
        return {((i,), (-1,), (j,)): first[i] * last[j] for i in (0, 1) for j in (0, 1)}

    assert_matches_enumeration(make, law_of, *RANDOM.normal(size=(2, 6)))


def test_a_grid_of_mostly_empty_cells(compiled):
    logits = RANDOM.normal(size=(2, 16, 16, 78)).astype(np.float32)
    mask = (RANDOM.random(logits.shape) < 0.4) & (RANDOM.random((2, 16, 16, 1)) < 0.1)
    cell = tpd.MultiCategoricalHead(MICRO_RTS, optional_branches=True, project=False)
    head = tpd.PerUnitHead(cell, unit_axes=2)

    @compiled
    def run(logits):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            out = head(logits, action_mask=mask, seed=0)
        return out, tape.gradient(out["total_log_probs"], logits)

    out, gradient = run(tf.constant(logits))
    log_prob, entropy, slopes = np.zeros((2, 16, 16)), np.zeros(2), np.zeros(logits.shape)
    for *place, branch in np.ndindex(2, 16, 16, 7):
        start, action = sum(MICRO_RTS[:branch]), out["sample"].numpy()[(*place, branch)]
        allowed = start + np.flatnonzero(mask[(*place, slice(start, start + MICRO_RTS[branch]))])
        if not len(allowed):
            assert action == 0
            continue
        probs, is_chosen = special.softmax(logits[(*place, allowed)]), allowed == start + action
        log_prob[tuple(place)] += np.log(probs[is_chosen].item())
        entropy[place[0]] += stats.entropy(probs)
        slopes[(*place, allowed)] = is_chosen - probs
    assert_close(out["unit_log_probs"], log_prob)
    assert_close(out["total_log_probs"], log_prob.sum((1, 2))[:, None])
    assert_close(out["entropy"], entropy)
    assert_close(gradient, slopes)
    assert out["valid"].numpy().tolist() == [True, True]


@each_case
def test_around_every_head_absent_units_add_nothing(case):
    inner, x = built(case)[0], features(3, 4)
    head, mask = tpd.PerUnitHead(inner), mask_for(inner, 3, 4)
    spoiled = np.where(PRESENT[..., None], x, np.nan)
    drawn = head(case.inputs(spoiled), action_mask=mask, present=PRESENT, seed=0)
    assert np.isfinite(flat(drawn)).all()
    assert np.all(drawn["valid"])

    def spoil(part):
        return np.where(PRESENT.T, part.numpy().T, np.nan if part.dtype.is_floating else 99).T

    def present_only(nest):
        return tf.nest.map_structure(lambda x: x if x is None else np.array(x)[PRESENT], nest)

    given = tf.nest.map_structure(spoil, drawn["sample"])
    with tf.GradientTape(persistent=True) as tape:
        out = head(case.inputs(spoiled), action_mask=mask, present=PRESENT, given_action=given)
        alone = inner(
            case.inputs(x[PRESENT]),
            action_mask=present_only(mask),
            given_action=present_only(drawn["sample"]),
        )
        totals = [
            sum(tf.reduce_sum(each[key]) for key in ("total_log_probs", "entropy") if key in each)
            for each in (out, alone)
        ]
    assert_same_structure(out["sample"], drawn["sample"])
    assert_close(out["unit_log_probs"][PRESENT], alone["total_log_probs"][:, 0])
    assert not np.any(out["unit_log_probs"][~PRESENT])
    assert entropy_of(out)[1] == 0
    assert_close(*totals)
    weights = [weight.value for weight in inner.trainable_weights]
    assert_same_structure(
        *(tape.gradient(x, weights, unconnected_gradients="zero") for x in totals)
    )
    rebuilt = head.distribution(drawn["params"].numpy(), mask)
    assert_close(rebuilt.raw_log_prob(drawn["raw_sample"]), drawn["total_log_probs"][:, 0])


@pytest.mark.parametrize("xla", [False, True])
def test_one_trace_serves_every_number_of_units(xla):
    head = tpd.PerUnitHead({"go": tpd.GaussianHead(2), "do": tpd.MultiCategoricalHead([3])})
    head(features(1, 1))
    spread_weights(head)
    specs = [tf.TensorSpec([None, None, FEATURES]), tf.TensorSpec([None, None], tf.bool)]
    traced = tf.function(lambda x, present: head(x, present=present, seed=5), specs)
    run, x = under_xla(traced) if xla else traced, features(2, 7)
    short = run(x[:, :3], np.ones([2, 3], bool))
    padded = run(x, np.arange(7) < [[3], [3]])
    for key in ("total_log_probs", "entropy", "part_log_probs", "part_entropies"):
        assert_same_structure(padded[key], short[key])
    assert_same_structure({k: v[:, :3] for k, v in padded["sample"].items()}, short["sample"])
    assert_close(sum(short["part_log_probs"].values()), short["total_log_probs"][:, 0])
    empty = run(x[:, :0], np.ones([2, 0], bool))
    assert empty["sample"]["go"].shape == (2, 0, 2)
    assert np.all(empty["valid"])
    assert not np.any(empty["total_log_probs"])


def test_units_draw_independently_and_a_row_replays():
    head = tpd.PerUnitHead(tpd.GaussianHead(1), unit_axes=2)
    for seed in (None, 3, np.arange(2000)):
        noise = head(tf.zeros([2000, 2, 2, 3]), seed=seed)["sample"].numpy().reshape(2000, 4)
        assert np.abs(np.cov(noise.T) - np.eye(4)).max() < 4.5 * np.sqrt(2 / 2000)
    assert_close(head(tf.zeros([1, 2, 2, 3]), seed=[7])["sample"].numpy().ravel(), noise[7])


def test_a_pathwise_draw_on_request():
    def total(mu, **options):
        dist = tpd.PerUnit(tpd.Gaussian(mu, 0.0), present=[1, 0])
        return tf.reduce_sum(dist.draw(3, seed=0, **options).sample[:, 0])

    assert_close(value_and_gradient(total, [[1.0], [2.0]])[1], 0)
    pathwise = functools.partial(total, reparameterize=True)
    assert_close(value_and_gradient(pathwise, [[1.0], [2.0]])[1], [[3], [0]])


@pytest.mark.parametrize("outside", [True, False])
def test_only_a_unit_that_is_present_can_be_invalid(outside):
    cell = tpd.MultiCategoricalHead([2], validate_args=not outside)
    head, mask = tpd.PerUnitHead(cell, validate_args=outside), PRESENT[..., None].repeat(2, -1)
    assert np.all(head(features(3, 4), action_mask=mask, present=PRESENT)["valid"])
    with pytest.raises(tf.errors.InvalidArgumentError, match="row 0, branch 2"):
        head(features(3, 4), action_mask=mask)


def test_a_keras_mask_marks_absent_units():
    head, x = tpd.PerUnitHead(tpd.MultiCategoricalHead([4])), features(3, 4) * PRESENT[..., None]
    units = keras.Input((None, FEATURES))
    model = keras.Model(units, head(keras.layers.Dense(5)(keras.layers.Masking()(units))))
    head.kernel.assign(np.zeros([5, 4]))
    assert_close(model(x)["entropy"], PRESENT.sum(1) * np.log(4))
    assert_close(tpd.PolicyModel(model).log_prob(x, np.zeros([3, 4, 1])), -model(x)["entropy"])


@pytest.mark.parametrize("project", [True, False])
def test_a_keras_mask_reaches_units_inside_a_composite(project):
    cell = tpd.MultiCategoricalHead([FEATURES // 2], project=project)
    other = tpd.MultiCategoricalHead([FEATURES // 2], project=project)
    head = tpd.CompositeHead([tpd.PerUnitHead(cell), tpd.PerUnitHead(other)])
    padded = keras.layers.Masking()(features(3, 4) * PRESENT[..., None])
    assert_close(
        head(padded)["entropy"][::2],
        np.reshape(head(padded[PRESENT][:, None])["entropy"], (2, 3)).sum(1),
    )


def test_nested_in_a_composite_and_in_itself():
    parts = tpd.GaussianHead(2), tpd.MultiCategoricalHead([3])
    inside = tpd.PerUnitHead(parts, unit_axes=2)
    x, spec = features(2, 3, 4), tf.TensorSpec([None, None, None, FEATURES])
    expected = inside(x)
    for head in (
        tpd.CompositeHead([tpd.PerUnitHead(part, unit_axes=2) for part in parts]),
        tpd.PerUnitHead(tpd.PerUnitHead(parts)),
    ):
        out = tf.function(lambda x, f=head: f(x, given_action=expected["sample"]), [spec])(x)
        for key in ("total_log_probs", "entropy", "part_log_probs", "valid"):
            assert_same_structure(out[key], expected[key])
    with pytest.raises(ValueError, match="the same unit axes"):
        tpd.CompositeHead([inside, tpd.GaussianHead(1)])


def test_units_point_at_a_shared_or_a_padded_list():
    head, query = tpd.PerUnitHead(tpd.PointerHead(kernel_initializer="zeros")), features(3, 4)
    shared, padded = np.ones([3, 1, 5, 2], np.float32), np.ones([3, 4, 5, 2], np.float32)
    padded[:, :, 2:] = 0
    for candidates, count in [(shared, 5), (keras.layers.Masking()(padded), 2)]:
        out = head([query, candidates], present=PRESENT)
        assert_close(out["unit_log_probs"], -np.log(count) * PRESENT)


def test_one_present_for_each_sequence_is_not_read_along_time():
    with pytest.raises(ValueError, match=r"x\[:, None\]"):
        tpd.PerUnitHead(tpd.GaussianHead(1))(features(3, 3, 4), present=PRESENT)


def test_moments_diagnostics_and_other_forms():
    mu = RANDOM.normal(size=(3, 4, 2)).astype(np.float32)
    dist = tpd.PerUnit(tpd.Gaussian(mu, 0.0), present=PRESENT)
    assert_close(dist.mean(), mu)
    assert_close(dist.to_deterministic().sample(), mu)
    assert_close(dist.diagnostics(mu)["mu"][0], mu[0, PRESENT[0]].mean(0))
    twin = tpd.PerUnit(dist.inner).to_tfp()
    assert_close(twin.log_prob(0 * mu), stats.norm.logpdf(0, mu).sum((1, 2)))


def test_wrong_shapes_are_named():
    head = tpd.PerUnitHead(tpd.MultiCategoricalHead([3, 2]))
    for arguments, message in [
        ({"given_action": np.zeros([3, 1, 2], int)}, "an entry for each unit"),
        ({"given_action": np.zeros([3, 8], int)}, "an entry for each unit"),
        ({"given_action": np.zeros([3, 4, 3], int), "present": PRESENT}, "must have width 2"),
        ({"present": PRESENT[..., None]}, "one bool for each unit"),
        ({"present": PRESENT[:, :3]}, "leading axes of `present`"),
        ({"action_mask": np.ones([3, 20])}, "must have width 5"),
        ({"seed": np.zeros([3, 4], int)}, "one per row"),
    ]:
        with pytest.raises(ValueError, match=message):
            head(features(3, 4), **arguments)
    for arguments in ({"present": PRESENT}, {"action_mask": np.ones([3, 4, 5])}):
        with pytest.raises(ValueError, match="an entry for each unit"):
            head(features(3, 1), **arguments)
    with pytest.raises(ValueError, match="must have 2 unit axes"):
        tpd.PerUnitHead(head.inner, unit_axes=2)(features(3))
    with pytest.raises(ValueError, match="unit_axes"):
        tpd.PerUnitHead(head.inner, unit_axes=0)


@pytest.mark.parametrize("xla", [False, True])
def test_an_action_for_one_unit_is_not_spread_over_an_open_number(xla):
    head = tpd.PerUnitHead(tpd.GaussianHead(1))
    specs = [tf.TensorSpec([None, None, FEATURES]), tf.TensorSpec([None, None, 1])]
    score = tf.function(lambda x, a: head(x, given_action=a), specs, jit_compile=xla)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"entry.for.each.unit"):
        score(features(3, 4), tf.zeros([3, 1, 1]))
