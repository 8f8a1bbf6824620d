"""Every head in a graph, under XLA, in each kind of model and on replicas."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.checks import assert_close, assert_same_structure
from tests.layers.cases import FEATURES
from tests.layers.shared.suite import (
    ROWS,
    SEEDS,
    built,
    call,
    each_case,
    features,
    flat,
    functional_model,
    mask_for,
    under_xla,
)


@functools.cache
def traced(case):
    """A graph that gives a seeded output and an unseeded sample, for any number of rows."""
    head = built(case)[0]
    mask = mask_for(head, ROWS)

    def run(x, seed, rows):
        chosen = keras.tree.map_structure(lambda m: m if m is None else tf.gather(m, rows), mask)
        seeded = call(case, head, x, action_mask=chosen, seed=seed)
        return seeded, call(case, head, tf.zeros_like(x))["sample"]

    specs = [([None, FEATURES], tf.float32), ([None], tf.int64), ([None], tf.int32)]
    return tf.function(run, [tf.TensorSpec(*spec) for spec in specs], autograph=False)


@pytest.mark.slow
@each_case
@pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])
def test_compiled_with_unknown_batch_size(case, xla):
    out, run = built(case)[1], under_xla(traced(case)) if xla else traced(case)

    # A row's seed gives the same action wherever the row sits.
    rows = np.random.default_rng(0).integers(ROWS, size=40, dtype=np.int32)
    moved, unseeded = run(features(ROWS)[rows], SEEDS[rows], rows)
    assert_same_structure(moved, tf.nest.map_structure(lambda x: tf.gather(x, rows), out))

    again = run(features(ROWS)[rows], SEEDS[rows], rows)[1]
    assert (flat(unseeded) != flat(again)).any() == case.is_random
    assert (flat(unseeded) != flat(unseeded)[0]).any() == case.is_random

    empty = run(features(0), SEEDS[:0], rows[:0])[0]
    for got, full in zip(tf.nest.flatten(empty), tf.nest.flatten(out), strict=True):
        assert got.shape == (0, *full.shape[1:])


@pytest.mark.slow
@each_case
def test_sequential_functional_and_subclassed_models(case):
    head, x = built(case)[0], features(ROWS)
    expected = call(case, head, x, seed=SEEDS)

    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = head

        def call(self, inputs):
            return call(case, self.head, inputs["x"], seed=inputs["row_seed"])

    inputs = {"x": x, "row_seed": SEEDS}
    assert_close(flat(Subclassed()(inputs)), flat(expected))
    predicted = functional_model(case, head).predict(inputs, batch_size=6, verbose=0)
    assert_close(flat(predicted), flat(expected))
    if case.inputs(x) is x:
        sequential = keras.Sequential([keras.Input((FEATURES,)), keras.layers.Identity(), head])
        assert_close(sequential(x)["params"], expected["params"])


@pytest.mark.slow
@each_case
def test_replicas_draw_apart(case):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        head = case.make()
        call(case, head, features(1))
    x = tf.constant(features(40))
    step = tf.function(lambda: strategy.run(lambda: call(case, head, x)["sample"]))
    first, second = strategy.experimental_local_results(step())
    later = strategy.experimental_local_results(step())[0]
    assert (flat(first) != flat(second)).any() == case.is_random
    assert (flat(first) != flat(later)).any() == case.is_random
