"""Sizes past the batch's that each call decides stay open in LiteRT and ONNX."""

import json
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import stats

import tf_policy_dists as tpd
from tests.checks import assert_close, run_python
from tests.serving import models

pytestmark = pytest.mark.slow

BRANCHES = [6, 4, 4, 4, 4, 7, 49]


@pytest.fixture(params=[".tflite", ".onnx"])
def suffix(request):
    return request.param


def noise_model():
    """A grid of any size, whose actions are three uniforms for each cell."""
    grid = keras.Input((None, None, 1), name="observation")
    return keras.Model(grid, tpd.head_for_space(spaces.Box(0, 1, (3,)), "uniform")(grid))


def assert_uniform(values):
    assert stats.kstest(values.ravel(), "uniform").pvalue > models.SMALLEST_P_VALUE


def assert_independent(first, second):
    counts, _, _ = np.histogram2d(first.ravel(), second.ravel(), 16, [[0, 1], [0, 1]])
    assert stats.chisquare(counts.ravel()).pvalue > models.SMALLEST_P_VALUE


@pytest.mark.parametrize("noise_input", [False, True])
def test_noise_is_uniform_and_independent_along_every_axis(suffix, exports, noise_input):
    policy = exports(noise_model).load(suffix, noise_input=noise_input)
    for shape in ((40, 40, 40), (2, 2, 20_000), (2, 20_000, 2), (20_000, 2, 2)):
        noise = policy.run(np.zeros((*shape, 1)))["sample"]
        assert noise.shape == (*shape, 3)
        assert_uniform(noise)
        assert_independent(noise[..., 0], noise[..., 1])
        for axis in range(3):
            along = np.moveaxis(noise, axis, 0)
            assert_independent(along[::2], along[1::2])
    # A polynomial of the index would have a constant difference of some order.
    line = policy.run(np.zeros((1, 30_000, 1)))["sample"].astype(np.float64).ravel()
    for order in (2, 4, 8):
        assert_uniform(np.diff(line, order)[:: order + 1] % 1)


def test_the_largest_of_many_items_follows_its_law(suffix, exports):
    noise = exports(noise_model).load(suffix, noise_input=False).run(np.zeros((1000, 1, 1000, 1)))
    items = noise["sample"][:, 0].astype(np.float64)
    assert_uniform(items.max(1) ** 1000)
    weights = np.arange(1, 1001)[:, None]
    winners = (np.log(items) / weights).argmax(1).ravel()
    law = weights.reshape(10, 100).sum(1) / weights.sum()
    counts = np.bincount(winners // 100, minlength=10)
    assert stats.chisquare(counts, law * len(winners)).pvalue > models.SMALLEST_P_VALUE


def test_supplied_noise_replays_whatever_the_sizes_and_may_touch_its_limits(suffix, exports):
    path = exports(noise_model).path(suffix, noise_input=True)
    _, width = tpd.load_policy(path).description["signatures"]["serving_default"]["noise"]["shape"]
    noise = np.float32([np.zeros(width), np.ones(width), np.linspace(0.1, 0.9, width)])

    def drawn(*sizes):
        inputs = {"noise": noise, "deterministic": np.zeros(3, bool)}
        inputs["observation"] = np.zeros((3, *sizes, 1), np.float32)
        return models.run_in_stock_runtime(path, inputs)["sample"]

    large = drawn(30, 50)
    assert 0 < large.min() < large.max() < 1
    for row in large:
        assert_uniform(row)
    np.testing.assert_array_equal(drawn(2, 3), large[:, :2, :3])


def test_a_graph_that_is_right_at_only_one_size_is_refused(suffix, tmp_path):
    # Stands in for a converter that freezes a size: the file gets a graph that assumes 64 steps.
    def mean(x):
        is_converted = any("deterministic" in tensor.name for tensor in x.graph.inputs)
        return tf.reduce_sum(x, 1) / 64 if is_converted else tf.reduce_mean(x, 1)

    layers = [keras.layers.Lambda(mean, output_shape=(1,)), tpd.BernoulliHead(1, project=False)]
    with pytest.raises(ValueError, match=r"`input_signature`.*it gives 'total_log_probs' as"):
        models.EXPORTERS[suffix](
            keras.Sequential([keras.Input((None, 1)), *layers]), tmp_path / f"p{suffix}"
        )


def pointers():
    """One candidate and a slate of three, by scores that the model computes or is given."""
    query, offers = keras.Input((3,)), keras.Input((None, 4))
    mask = keras.Input((None,), dtype="bool")
    embedded = keras.layers.Dense(8, "tanh")(offers)
    outputs = {
        "one": tpd.PointerHead(**models.LIVELY)([query, embedded], action_mask=mask),
        "slate": tpd.PointerHead(3, project=False)(offers[..., 0], action_mask=mask),
    }
    return keras.Model({"query": query, "offers": offers, "action_mask": mask}, outputs)


def offers(rows, count):
    rng = np.random.default_rng(count)
    mask = rng.random((rows, count)) < 0.5
    mask[:, -1:] = True
    query, offers = rng.normal(size=(rows, 3)), rng.normal(size=(rows, count, 4))
    return {"query": np.float32(query), "offers": np.float32(offers), "action_mask": mask}


def assert_points_at_allowed(outputs, mask):
    rows = np.arange(len(mask))[:, None]
    assert mask[rows, outputs["one/sample"]].all()
    slate = outputs["slate/sample"]
    np.testing.assert_array_equal((slate >= 0).sum(1), np.minimum(mask.sum(1), 3))
    assert (mask[rows, slate] | (slate < 0)).all()


def test_one_file_points_at_any_number_of_candidates(suffix, exports):
    policy, model = exports(pointers).load(suffix), exports(pointers).model
    for rows, count in ((4, 1), (4, 2), (1, 10_000), (1, 3), (20, 300)):
        inputs = offers(rows, count)
        live = models.live_outputs(model, inputs, deterministic=True)
        models.assert_outputs_match(policy.run(inputs, deterministic=True), live)
        assert_points_at_allowed(policy.run(inputs), inputs["action_mask"])


def test_a_slate_follows_its_law(suffix, exports):
    weights, inputs = np.array([0.5, 9.0, 0.3, 0.2]), offers(20_000, 4)
    inputs["offers"][..., 0], inputs["action_mask"][:] = np.log(weights), [1, 0, 1, 1]
    drawn = exports(pointers).load(suffix).run(inputs)
    weights[1] = 0
    law = (np.outer(weights / (1 - weights), weights) * (1 - np.eye(4))).ravel()
    pairs = drawn["slate/sample"][:, :2] @ [4, 1]
    counts = np.bincount(pairs, minlength=16)
    assert stats.chisquare(counts[law > 0], 20_000 * law[law > 0]).pvalue > models.SMALLEST_P_VALUE
    assert_close(drawn["slate/total_log_probs"][:, 0], np.log(law[pairs]))


def test_sizes_that_cannot_run_get_a_clear_error_and_do_no_harm(suffix, exports):
    policy = exports(pointers).load(suffix)
    with pytest.raises(ValueError, match=r"'action_mask' \(2, 5\).*candidates and their mask"):
        policy.run(offers(2, 4) | {"action_mask": np.ones((2, 5), bool)})
    if suffix == ".tflite":
        with pytest.raises(ValueError, match=r"empty input.*Pad it with one candidate"):
            policy.run(offers(2, 0))
    else:
        outputs = policy.run(offers(2, 0))
        assert outputs["slate/sample"].tolist() == [[-1] * 3] * 2
        assert not outputs["one/valid"].any()
    assert_points_at_allowed(policy.run(offers(2, 4)), offers(2, 4)["action_mask"])


def test_an_int8_file_takes_other_sizes_than_those_of_its_data(exports, tmp_path):
    model, data = exports(pointers).model, offers(300, 9)
    del data["action_mask"]
    path = tpd.export_litert(model, tmp_path / "policy.tflite", representative_data=data)
    policy, inputs = tpd.load_policy(path), offers(5, 50)
    assert policy.description["int8"]["agreement"] > 0.9
    outputs = policy.run(inputs)
    assert_points_at_allowed(outputs, inputs["action_mask"])
    live, allowed = models.live_outputs(model, inputs, deterministic=True), inputs["action_mask"]
    assert 0 < np.abs(outputs["one/params"] - live["one/params"])[allowed].max() < 0.1


FORKING = """
import os, sys
import numpy as np, tf_policy_dists as tpd

policy = tpd.load_policy(sys.argv[1])
for worker in range(2):
    if os.fork() == 0:
        for size in (3, 5):
            print(policy.act(np.zeros((size, size, 1))).ravel().tolist(), flush=True)
        sys.exit()
    assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_forked_workers_draw_their_own_noise_at_any_size(suffix, exports):
    path = exports(noise_model).path(suffix, noise_input=False)
    draws = [json.loads(line) for line in run_python("-c", FORKING, path).splitlines()]
    assert [len(values) for values in draws] == [27, 75] * 2
    assert len({tuple(values[:3]) for values in draws}) == 4


def grid_model(side=None):
    grid, mask = keras.Input((side, side, 3)), keras.Input((side, side, 78), dtype="bool")
    cell = tpd.MultiCategoricalHead(BRANCHES, optional_branches=True, **models.LIVELY)
    features = keras.layers.Conv2D(4, 3, padding="same")(grid)
    outputs = tpd.PerUnitHead(cell, unit_axes=2)(features, action_mask=mask)
    return keras.Model({"grid": grid, "action_mask": mask}, outputs)


def fixed_grid_model():
    return grid_model(16)


@pytest.mark.parametrize(
    ("build", "shapes"),
    [(fixed_grid_model, [(3, 16, 16)]), (grid_model, [(3, 16, 16), (1, 64, 64), (40, 1, 5)])],
)
def test_a_mostly_empty_grid_plays_only_allowed_actions(suffix, exports, build, shapes):
    policy, rng = exports(build).load(suffix), np.random.default_rng(0)
    starts = np.cumsum([0, *BRANCHES[:-1]])
    for shape in shapes:
        mask = (rng.random((*shape, 78)) < 0.3) & (rng.random((*shape, 1)) < 0.1)
        inputs = {"grid": np.float32(rng.normal(size=(*shape, 3))), "action_mask": mask}
        live = models.live_outputs(exports(build).model, inputs, deterministic=True)
        models.assert_outputs_match(policy.run(inputs, deterministic=True), live)

        drawn, in_play = policy.run(inputs), np.add.reduceat(mask, starts, -1) > 0
        columns = drawn["sample"] + starts
        np.testing.assert_array_equal(np.take_along_axis(mask, columns, -1), in_play)
        assert drawn["valid"].all()
        assert not drawn["sample"][~in_play].any()
        weights = np.exp(np.float64(live["params"])) * mask
        totals = np.where(in_play, np.add.reduceat(weights, starts, -1), 1)
        chances = np.where(in_play, np.take_along_axis(weights, columns, -1), 1) / totals
        assert_close(drawn["total_log_probs"][:, 0], np.log(chances).sum((1, 2, 3)))


def units_and_targets():
    """Each unit picks a target, or the one place past them: the mask is one wider than they are."""
    units, targets = keras.Input((None, 3)), keras.Input((None, 4))
    present, mask = keras.Input((None,), dtype="bool"), keras.Input((None, None), dtype="bool")
    choices = keras.layers.ZeroPadding1D((0, 1))(targets)[:, None]
    head = tpd.PerUnitHead(tpd.PointerHead(**models.LIVELY))
    inputs = {"units": units, "targets": targets, "present": present, "action_mask": mask}
    return keras.Model(inputs, head([units, choices], action_mask=mask, present=present))


@pytest.mark.parametrize("suffix", models.EXPORTERS)
def test_two_open_sizes_may_differ(suffix, exports):
    policy, rng = exports(units_and_targets).load(suffix), np.random.default_rng(0)
    for units, targets in ((7, 2), (1, 9)):
        inputs = {
            "units": np.float32(rng.normal(size=(3, units, 3))),
            "targets": np.float32(rng.normal(size=(3, targets, 4))),
            "present": rng.random((3, units)) < 0.7,
            "action_mask": rng.random((3, units, targets + 1)) < 0.8,
        }
        live = models.live_outputs(exports(units_and_targets).model, inputs, deterministic=True)
        models.assert_outputs_match(policy.run(inputs, deterministic=True), live)
