"""What the tests of every head share. Add a head by listing it in a module of `cases`."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_policy_dists as tpd
from tests.layers.cases import FEATURES, all_cases
from tests.layers.cases.units import UNITS

CASES = all_cases()
ROWS = 12
SEEDS = np.arange(ROWS, dtype=np.int64) * 7919 - 2**40

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def features(*rows):
    return np.random.default_rng(0).normal(size=(*rows, FEATURES)).astype(np.float32)


def units_of(head):
    """The sizes of the unit axes that the cases give `head`."""
    return (UNITS,) if isinstance(head, tpd.PerUnitHead) else ()


def mask_for(head, *rows):
    """Forbids the second action in every other row, which leaves every branch a choice."""
    rows += units_of(head)

    def one(size):
        if size is None:
            return None
        size = FEATURES if size == -1 else size  # The cases give a pointer this many candidates.
        mask = np.ones((int(np.prod(rows)), size), np.float32)
        mask[::2, 1:2] = 0
        return mask.reshape(*rows, size)

    return keras.tree.map_structure(one, head.mask_size)


def call(case, head, x, **arguments):
    return head(case.inputs(x), **arguments)


def spread_weights(layer):
    """Default weights are so small that a head could ignore them unnoticed."""
    rng = np.random.default_rng(1)
    for weight in layer.trainable_weights:
        weight.assign(rng.normal(scale=0.2, size=weight.shape))


@functools.cache
def built(case):
    """The head, and its eager output for `features(ROWS)`, its mask and `SEEDS`."""
    head = case.make()
    call(case, head, features(1))
    spread_weights(head)
    return head, call(case, head, features(ROWS), action_mask=mask_for(head, ROWS), seed=SEEDS)


@functools.cache
def functional_model(case, head, seeded=True):
    inputs = {"x": keras.Input((FEATURES,), name="x")}
    if seeded:
        inputs["row_seed"] = keras.Input((), dtype="int64", name="row_seed")
    return keras.Model(inputs, call(case, head, inputs["x"], seed=inputs.get("row_seed")))


def under_xla(graph):
    """Compiles the traced function `graph` with XLA, without tracing its body again."""
    return tf.function(lambda *arguments: graph(*arguments), autograph=False, jit_compile=True)


def flat(structure):
    parts = [np.asarray(x, np.float64) for x in tf.nest.flatten(structure)]
    return np.concatenate([x.reshape(len(x), -1) for x in parts], 1)


def entropy_of(out):
    return out["entropy"] if "entropy" in out else out["entropy_estimate"]
