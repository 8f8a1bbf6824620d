"""`valid` is false for a row whose inputs no policy can act on, alike in every format."""

import contextlib

import keras
import numpy as np
import pytest
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.serving import models

SPACE = spaces.Dict(
    floor=spaces.Discrete(3, start=2),
    tiles=spaces.MultiDiscrete([2, 4]),
    grid=spaces.Box(-1, 1, (2, 2)),
)
FAULTS = [
    ("grid", [[0, 0], [0, np.nan]]),
    ("grid", [[-np.inf, 0], [0, 0]]),
    ("state", [0, np.nan]),
    ("floor", 1),
    ("floor", 5),
    ("floor", 2**32 + 3),
    ("tiles", [2, 0]),
    ("tiles", [0, -1]),
    ("tiles", [0, 700]),
]


def hiding_model():
    """Its ReLU, tanh and one-hot hide a wrong input from the heads, and its embedding fails."""
    inputs = tpd.inputs_for_space(SPACE) | {"state": keras.Input((2,), name="state")}
    parts = [
        keras.ops.one_hot(keras.ops.cast(inputs["floor"], "int32") - 2, 3),
        keras.layers.Flatten()(keras.layers.Embedding(4, 2)(inputs["tiles"])),
        keras.layers.Flatten()(keras.layers.Dense(3, "relu")(inputs["grid"])),
        next_state := keras.ops.tanh(inputs["state"]),
    ]
    features = keras.layers.Concatenate()(parts)
    outputs = {
        "move": tpd.MultiCategoricalHead([3], **models.LIVELY)(features),
        "per_row_of_grid": tpd.GaussianHead(1)(keras.ops.tanh(inputs["grid"])),
        "next_state": next_state,
    }
    return keras.Model(inputs, outputs)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", models.EXPORTERS)
def test_only_the_rows_with_a_wrong_input_are_invalid(suffix, exports):
    model, rng, rows = exports(hiding_model).model, np.random.default_rng(0), 64
    path = exports(hiding_model).path(suffix)
    clean = {
        "floor": rng.integers(2, 5, rows),
        "tiles": rng.integers([2, 4], size=(rows, 2)),
        # A Box has no bounds in an export, and the tanh takes an infinite state.
        "grid": rng.normal(0, 3, (rows, 2, 2)).astype(np.float32),
        "state": np.tile(np.float32([np.inf, -np.inf]), (rows, 1)),
    }
    sent = {name: array.copy() for name, array in clean.items()}
    for index, (name, value) in enumerate(FAULTS):
        sent[name][3 * index] = value
    is_clean = ~np.isin(np.arange(rows), 3 * np.arange(len(FAULTS)))

    outputs = models.greedy_in_stock_runtime(path, sent)
    assert outputs["move/valid"].tolist() == is_clean.tolist()
    assert outputs["per_row_of_grid/valid"].tolist() == [[flag] * 2 for flag in is_clean]
    live = models.live_outputs(model, clean, deterministic=True)
    models.assert_outputs_match(
        {name: array[is_clean] for name, array in outputs.items()},
        {name: array[is_clean] for name, array in live.items()},
    )
    inputs = tpd.load_policy(path).description["inputs"]
    assert {name: entry["bounds"] for name, entry in inputs.items() if "bounds" in entry} == {
        "floor": {"low": 2, "high": 4},
        "tiles": {"low": [0, 0], "high": [1, 3]},
    }


@pytest.mark.parametrize(
    ("first_step", "must_be_finite"),
    [
        (lambda x: keras.layers.Normalization(mean=1.0, variance=4.0)(x)[:, ::-1], True),
        (lambda x: keras.ops.concatenate([keras.ops.tanh(x), x], axis=-1), True),
        (lambda x: keras.ops.clip(x / 10, 0, 1), False),
        (lambda x: 1 / (1 + x), False),
    ],
)
def test_an_infinity_is_wrong_only_where_it_reaches_a_product(first_step, must_be_finite):
    ranges = keras.Input((2,), name="ranges")
    # Without the input check, this tanh would turn the product's infinity into a valid action.
    features = keras.layers.Dense(1, "tanh")(first_step(ranges))
    policy = tpd.PolicyModel(keras.Model(ranges, models.plain_head()(features)))
    refusal = pytest.raises(ValueError, match="'ranges' holds infinity")
    with refusal if must_be_finite else contextlib.nullcontext():
        policy.act([np.inf, 1])


def test_an_observation_of_logits_may_hold_minus_infinity():
    policy = tpd.PolicyModel(models.logits_model([3]))
    assert policy.act([-np.inf, 0, -np.inf], [True] * 3) == [1]


@keras.saving.register_keras_serializable(package="tests")
class FloorActor(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.head = tpd.MultiCategoricalHead([2])

    def call(self, floor):
        return self.head(keras.ops.one_hot(floor - 2, 3))


def test_a_subclassed_model_keeps_the_bounds_of_its_signature_when_saved(tmp_path):
    policy = tpd.PolicyModel(FloorActor(), input_signature=tpd.inputs_for_space(SPACE["floor"]))
    policy.save(tmp_path / "policy.keras")
    loaded = keras.saving.load_model(tmp_path / "policy.keras")
    with pytest.raises(ValueError, match="from 2 to 4"):
        loaded.act(5)
