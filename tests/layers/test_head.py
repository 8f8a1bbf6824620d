"""The base head and the two main heads, beyond what the shared suite covers."""

import dataclasses
import math

import keras
import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

import tf_policy_dists as tpd
from tests.checks import (
    assert_close,
    assert_frequencies,
    exact_value_and_gradient,
    value_and_gradient,
)
from tf_policy_dists.layers.interception import intercept_heads


def test_shapes_and_dtypes():
    def specs(head):
        out = head(keras.Input((7, 4)))
        assert head.compute_output_shape((None, 7, 4)) == {k: v.shape for k, v in out.items()}
        return {key: (*value.shape[2:], value.dtype) for key, value in out.items()}

    shared = {"total_log_probs": (1, "float32"), "entropy": ("float32",), "valid": ("bool",)}
    assert specs(tpd.GaussianHead(3)) == {
        **shared,
        **dict.fromkeys(["sample", "raw_sample", "log_probs"], (3, "float32")),
        "params": (6, "float32"),
    }
    assert specs(tpd.MultiCategoricalHead([3, 2])) == {
        **shared,
        **dict.fromkeys(["sample", "raw_sample"], (2, "int64")),
        **dict.fromkeys(["log_probs", "params", "sample_onehot"], (5, "float32")),
        "branch_log_probs": (2, "float32"),
    }


def test_default_weights_and_regularisers():
    head = tpd.MultiCategoricalHead([200], kernel_regularizer=keras.regularizers.L2(1.0))
    head(tf.zeros([1, 100]))
    assert np.std(head.kernel.numpy()) == pytest.approx(math.sqrt(0.01 / 100), rel=0.03)
    assert not head.bias.numpy().any()
    assert_close(sum(head.losses), np.square(head.kernel.numpy()).sum())


def test_hard_clip_applies_to_everything():
    head, params = tpd.GaussianHead(1, project=False), np.float32([[0, -104], [0, 100]])
    clipped, constant = np.array([-20, 2]), math.log(2 * math.pi) / 2
    dist, standard = head.distribution(params), tpd.Gaussian([0.0], 0.0)
    assert_close(dist.log_prob([0.0]), -clipped - constant)
    assert_close(dist.entropy(), clipped + constant + 0.5)
    assert_close(dist.kl(standard), (np.exp(2 * clipped) - 1) / 2 - clipped)
    assert_close(dist.sample(seed=[3, 3])[:, 0] / np.exp(clipped), standard.sample(seed=3)[0])
    out, gradient = value_and_gradient(lambda x: head(x)["entropy"], params)
    assert_close(out, dist.entropy())
    assert_close(head(params)["params"][:, 1], clipped)
    assert not np.any(gradient)


@pytest.mark.parametrize("log_sigma", [-104.0, -20.0, 0.0, 5.0, 100.0])
def test_smooth_clip_keeps_a_gradient(log_sigma):
    head = tpd.GaussianHead(1, project=False, log_sigma_clip="smooth")

    def clipped(params):
        return head.distribution(head(params)["params"]).log_sigma

    value, gradient = value_and_gradient(clipped, np.float32([[0, log_sigma]]))
    exact, (slope,) = exact_value_and_gradient(
        lambda x: (-18 + mp.hypot(x + 20, 1) - mp.hypot(x - 2, 1)) / 2, [log_sigma]
    )
    assert -20 < exact < 2
    assert_close(value, exact)
    assert float(gradient[0, 1]) == pytest.approx(slope, rel=0.01)


def test_free_sigma_ignores_the_input_and_keeps_full_precision():
    start = keras.initializers.Constant(-0.123456)
    head = tpd.GaussianHead(
        2, condition_sigma=False, log_sigma_initializer=start, dtype="mixed_float16"
    )
    action = np.float32([[0.123456, 1000.123]])
    with tf.GradientTape() as tape:
        out = head(tf.random.normal([1, 4]), given_action=action)
    assert np.all(out["params"][:, 2:] == np.float32(-0.123456))
    assert np.array_equal(out["sample"], action)
    assert_close(tape.gradient(out["entropy"], head.log_sigma), [1, 1])


def test_greedy_by_row():
    head, greedy = tpd.MultiCategoricalHead([2], project=False), np.arange(8000) % 2 == 0
    sample = head(tf.tile([[0.0, 1.0]], [8000, 1]), deterministic=greedy)["sample"].numpy()
    assert np.all(sample[greedy] == 1)
    assert_frequencies(sample[~greedy], special.softmax([0, 1]))


@pytest.mark.parametrize("rows", [4, 300])
def test_a_gaussian_is_greedy_by_row_and_keeps_the_other_rows_draws(rows):
    head, greedy = tpd.GaussianHead(1, project=False), np.arange(rows) % 2 == 0
    params, seeds = tf.tile([[3.0, 0.0]], [rows, 1]), np.arange(rows)
    out = tf.function(lambda flags: head(params, seed=seeds, deterministic=flags))(greedy)
    sample = out["sample"].numpy()
    assert np.all(sample[greedy] == 3)
    assert_close(sample[~greedy], head(params, seed=seeds)["sample"].numpy()[~greedy])
    assert_close(out["total_log_probs"], stats.norm(3).logpdf(sample))


def test_a_gaussians_subclass_keeps_its_own_greedy_action_by_row():
    class Cautious(tpd.Gaussian):
        def deterministic_draw(self):
            return self.score(self.mu / 2)

    class CautiousHead(tpd.GaussianHead):
        def make_distribution(self, params, action_mask):
            return Cautious.from_params(params)

    out = CautiousHead(1, project=False)(tf.constant([[3.0, 0.0]]), deterministic=np.array([True]))
    assert out["sample"].numpy().item() == 1.5


def test_temperature_anneals_without_retracing():
    head = tpd.MultiCategoricalHead([2], temperature=1.0, project=False)
    log_probs = tf.function(lambda x: head(x)["log_probs"], jit_compile=True)
    for temperature in (1.0, 0.25):
        head.temperature.assign(temperature)
        expected = special.log_softmax([[0, 1 / temperature]])
        assert_close(log_probs(tf.constant([[0.0, 1.0]])), expected)
    assert log_probs.experimental_get_tracing_count() == 1


def test_a_sequence_mask_is_never_taken_for_an_action_mask():
    head, x = tpd.MultiCategoricalHead([2]), np.float32([[[1], [0]]])
    action = keras.layers.Masking()(x)
    assert np.all(head(keras.layers.Masking()(x), given_action=action)["valid"])


def test_stored_params_take_the_precision_of_the_head():
    head = tpd.GaussianHead(1)
    assert head.distribution(np.zeros((1, 2))).kl(head.distribution(tf.zeros([1, 2]))) == 0
    assert head.distribution(tf.zeros([1, 2], tf.float64)).entropy().dtype == tf.float64


def test_validate_args():
    head = tpd.MultiCategoricalHead([2, 3], validate_args=True)
    assert head(tf.zeros([0, 4]))["valid"].shape == (0,)
    with pytest.raises(tf.errors.InvalidArgumentError, match="row 1, branch 0"):
        head(tf.zeros([2, 4]), action_mask=[[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])


def test_interception_steers_a_head_inside_a_model():
    model = keras.Sequential([keras.Input((4,)), tpd.GaussianHead(2)])
    with intercept_heads(lambda call: dataclasses.replace(call, deterministic=True)) as outputs:
        sample = model(tf.zeros([1, 4]))["sample"]
    assert not np.any(sample)
    assert np.all(model(tf.zeros([1, 4]))["sample"])
    assert [out["sample"] is sample for out in outputs] == [True]


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
def test_fit_clones_behaviour(xla):
    x = np.random.default_rng(0).choice([-1.0, 1.0], (256, 2)).astype(np.float32)
    moves, steering = (x > 0).astype(np.int64), 0.5 * x[:, :1]
    inputs = [keras.Input((2,)), keras.Input((2,), dtype="int64"), keras.Input((1,))]
    heads = tpd.MultiCategoricalHead([2, 2]), tpd.GaussianHead(1, True, condition_sigma=False)
    scores = [
        head(inputs[0], given_action=action)["total_log_probs"]
        for head, action in zip(heads, inputs[1:], strict=True)
    ]
    model = keras.Model(inputs, scores[0] + scores[1])
    model.compile(keras.optimizers.Adam(0.02), lambda _, log_prob: -log_prob, jit_compile=xla)
    model.fit([x, moves, steering], np.zeros(256), epochs=12, verbose=0)
    assert np.array_equal(heads[0](x, deterministic=True)["sample"], moves)
    assert_close(heads[1](x, deterministic=True)["sample"], steering, 0.05)


def test_keras_export(tmp_path):
    inputs = [keras.Input((4,)), keras.Input((3,))]
    model = keras.Model(inputs, tpd.MultiCategoricalHead([3])(inputs[0], action_mask=inputs[1]))
    model.export(tmp_path, verbose=False)
    served = tf.saved_model.load(tmp_path)
    request = [tf.zeros([3000, 4]), tf.tile([[1.0, 0, 1]], [3000, 1])]
    first, second = (served.serve(request)["sample"] for _ in range(2))
    assert_frequencies(first, [0.5, 0, 0.5])
    assert np.any(first != second)


X = np.zeros((2, 4), np.float32)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: tpd.MultiCategoricalHead([]), ValueError, "at least one size"),
        (lambda: tpd.MultiCategoricalHead([3, 0]), ValueError, r"`branches\[1\]` must be at least"),
        (lambda: tpd.MultiCategoricalHead([2.5]), TypeError, "must be an integer"),
        (lambda: tpd.MultiCategoricalHead(3), TypeError, r"such as \[3\]"),
        (lambda: tpd.MultiCategoricalHead([3], project=False)(X), ValueError, "width 3"),
        (lambda: tpd.MultiCategoricalHead([3])(X, action_mask=X), ValueError, "width 3"),
        (
            lambda: tpd.MultiCategoricalHead([3])(keras.Input((4,)), keras.Input((4,))),
            ValueError,
            "width 3",
        ),
        (lambda: tpd.MultiCategoricalHead([4])(X, X[:, None]), ValueError, "extra axis"),
        (lambda: tpd.GaussianHead(4)(X, given_action=X[:, None]), ValueError, "extra axis"),
        (
            lambda: tpd.MultiCategoricalHead([3])(keras.Input((4,)), given_action=keras.Input(())),
            ValueError,
            "needs a last axis",
        ),
        (lambda: tpd.GaussianHead(0), ValueError, "`size` must be at least 1"),
        (lambda: tpd.GaussianHead(1, log_sigma_min=3), ValueError, "not be above `log_sigma_max`"),
        (lambda: tpd.GaussianHead(1, log_sigma_clip="soft"), ValueError, '"hard" or "smooth"'),
        (lambda: tpd.GaussianHead(2, True, low=[0, 2], high=1), ValueError, "dimension 1: low=2"),
        (lambda: tpd.GaussianHead(2, True, low=[0] * 3, high=1), ValueError, "one number, or 2"),
        (lambda: tpd.GaussianHead(2, True, low=0), ValueError, "go together"),
        (lambda: tpd.GaussianHead(2, low=0, high=1), ValueError, "need `tanh_squash=True`"),
        (lambda: tpd.GaussianHead(4)(X, action_mask=X), ValueError, "for discrete actions"),
        (lambda: tpd.GaussianHead(4)(X, deterministic=None), TypeError, "Received None"),
        (lambda: tpd.GaussianHead(4)(X, deterministic=[1, 0]), TypeError, "must be a bool"),
        (lambda: tpd.GaussianHead(4)(X, deterministic=[True] * 3), ValueError, "one per row"),
        (lambda: tpd.GaussianHead(4)([X, X]), ValueError, "must be one tensor"),
        (lambda: tpd.GaussianHead(4).distribution(X), ValueError, "`params` must have width 8"),
    ],
)
def test_bad_input(action, error, message):
    with pytest.raises(error, match=message):
        action()
