import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import integrate, stats

import tf_policy_dists as tpd
from tests.checks import assert_close, assert_follows

LOW = np.float32([[0], [-5], [1000.123], [3]])
HIGH = np.float32([[1], [20], [1000.456], [3]])
NORMAL = np.float32([[0.3, -0.5]] * 4)


def run(low=LOW, high=HIGH, **arguments):
    head = tpd.RowBoundsHead(1, project=False)
    out = head([NORMAL, low, high], **arguments)
    return out, head.distribution(out["params"])


def test_each_row_has_its_own_density_and_entropy():
    out, dist = run()
    x = np.linspace(LOW, HIGH, 2001)
    log_density = np.float64(dist.log_prob(x))
    for row in (0, 1):
        density, grid = np.exp(log_density[:, row]), x[:, row, 0]
        assert_close(integrate.simpson(density, x=grid), 1)
        assert_close(out["entropy"][row], -integrate.simpson(density * log_density[:, row], x=grid))
    sample = dist.sample(5000, seed=1).numpy()
    assert np.all((sample >= LOW) & (sample <= HIGH))
    assert_follows(np.arctanh((sample[:, 1] - 7.5) / 12.5), stats.norm(0.3, np.exp(-0.5)).cdf)


def test_equal_bounds_fix_the_action():
    head = tpd.RowBoundsHead(1, reparameterize=True)
    with tf.GradientTape() as tape:
        out = head([NORMAL[3:], LOW[3:], HIGH[3:]])
        total = out["sample"] + out["total_log_probs"] + out["entropy"]
    assert [out[key].numpy().item() for key in ("sample", "total_log_probs", "entropy")] == [
        3,
        0,
        0,
    ]
    assert out["valid"][0]
    assert not any(np.any(gradient) for gradient in tape.gradient(total, head.trainable_weights))


def test_an_open_side_and_swapped_bounds():
    out, _ = run(LOW, np.float32([[np.inf], [-6], [np.nan], [4]]), deterministic=True)
    assert out["valid"].numpy().tolist() == [True, False, False, True]
    assert_close(out["sample"][:, 0], [np.logaddexp(0, 0.3), 0, 0, 3.5 + np.tanh(0.3) / 2])


def test_an_action_outside_its_rows_bounds_is_impossible():
    out, _ = run(given_action=np.float32([[3]] * 4))
    assert (np.exp(out["total_log_probs"][:, 0]) > 0).tolist() == [False, True, False, True]


def bounded_model():
    inputs = {key: keras.Input((1,)) for key in ("high", "low", "state")}
    features = keras.layers.Dense(4)(inputs["state"])
    output = tpd.RowBoundsHead(2)([features, inputs["low"], inputs["high"]])
    return keras.Model({"observation": inputs}, output)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_keeps_the_bounds(policy):
    keras.config.set_dtype_policy(policy)
    try:
        model = bounded_model()
    finally:
        keras.config.set_dtype_policy("float32")
    out = model({"observation": {"state": NORMAL[:, :1], "low": LOW, "high": HIGH}})
    assert np.array_equal(out["params"][:, 4:], np.hstack([LOW, LOW, HIGH, HIGH]))
    assert np.all((out["sample"] >= LOW) & (out["sample"] <= HIGH))


def test_output_shape():
    shapes = tpd.RowBoundsHead(2).compute_output_shape([(None, 5), (None, 2), (None, 1)])
    assert (shapes["sample"], shapes["params"]) == ((None, 2), (None, 8))


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        (NORMAL, ValueError, r"head\(\[features, low, high\]\)"),
        ([NORMAL, LOW], ValueError, "3 tensors"),
        ([NORMAL, LOW[:, 0], HIGH], ValueError, "`low` must have the rank"),
        ([NORMAL, LOW, HIGH[:3]], ValueError, "leading axes of `high`"),
        ([NORMAL, LOW, np.tile(HIGH, 3)], ValueError, "width 4"),
        ([NORMAL, np.float16(LOW), HIGH], TypeError, "already rounded"),
    ],
)
def test_bad_inputs(inputs, error, message):
    with pytest.raises(error, match=message):
        tpd.RowBoundsHead(4)(inputs)


class Budget(gymnasium.Env):
    """Pays for spending as much as possible of a budget that changes at every step."""

    action_space = gymnasium.spaces.Box(0, 10, (2,))
    observation_space = gymnasium.spaces.Dict(
        {key: gymnasium.spaces.Box(0, 10, (1,)) for key in ("high", "low", "state")}
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.low, self.high = np.sort(self.np_random.integers(0, 11, (2, 1)), 0).astype(np.float32)
        return {"high": self.high, "low": self.low, "state": np.ones(1, np.float32)}, {}

    def step(self, action):
        assert np.all((action >= self.low) & (action <= self.high))
        return self.reset()[0], float(action.sum()), True, False, {}


@pytest.mark.slow
def test_ppo_trains_it_within_each_steps_bounds(tmp_path):
    hyperparameters = {"batch_size": 50, "buffer_size": 100, "learning_rate": 0.03}
    config = {"default_settings": {"hyperparameters": hyperparameters, "jit_compile": False}}
    model = bounded_model()
    folders = {"results_dir": tmp_path, "export_dir": tmp_path / "exports"}
    tpd.train(Budget(), config, model=model, max_steps=1000, seed=1, progress=False, **folders)
    ones = np.ones([200, 1])
    out = model({"observation": {"state": ones, "low": 0 * ones, "high": ones}})
    assert np.mean(out["sample"]) > 0.75
