"""Sizes past the batch's that each call decides stay open in LiteRT and ONNX."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import stats

import tf_policy_dists as tpd
from tests.serving import models

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("suffix", [".tflite", ".onnx"])]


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
