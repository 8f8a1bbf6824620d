"""Keras's class weights, metrics, callbacks and arrays mean for a policy what they do elsewhere."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import stats

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.model import models
from tests.model.test_cloning import ACTIONS, INPUTS, bias_policy, evaluate
from tests.model.test_cloning_bounds import policy_of

pytestmark = pytest.mark.filterwarnings("ignore:Left out")
slow = pytest.mark.slow

ZEROS, BITS = np.zeros((4, 1), np.float32), np.array([[1, 1], [1, 1], [0, 1], [0, 0]])


@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=slow)])
def test_class_weight_weighs_each_branch_by_the_class_that_it_took(xla):
    head = tpd.MultiCategoricalHead([2, 2])
    policy = policy_of(head, keras.optimizers.SGD(1.0), jit_compile=xla)
    options = {"class_weight": {0: 1, 1: 0}, "validation_data": (ZEROS, BITS[[0] * 4])}
    history = policy.fit(ZEROS, BITS, verbose=0, **options).history
    # Each 0 adds onehot - p = (0.5, -0.5) to its branch, in a mean over four rows.
    assert_close(head.bias, np.array([2, -2, 1, -1]) / 8)
    assert_close(history["val_loss"], [np.log1p(np.exp([0.5, 0.25])).sum()])


def test_class_weight_serves_data_sets_and_single_batches_and_only_its_own_call():
    policy = policy_of(tpd.BernoulliHead(2), keras.optimizers.SGD(0.0))
    rows = tf.data.Dataset.from_tensor_slices((ZEROS, BITS)).batch(4)
    losses = [
        *policy.fit(rows, class_weight={1: 3}, shuffle=False, verbose=0).history["loss"],
        policy.train_on_batch(ZEROS, BITS, class_weight={np.int64(1): np.array(5.0)})[0],
        policy.train_on_batch(ZEROS, BITS)[0],
    ]
    assert_close(losses, (3 + 5 * np.array([3, 5, 1])) / 4 * np.log(2))


def test_class_weight_that_has_no_meaning_is_refused():
    policy = policy_of(tpd.GaussianHead(2), run_eagerly=True)
    with pytest.raises(ValueError, match="give `sample_weight`"):
        policy.train_on_batch(ZEROS, np.float32(BITS), class_weight={0: 2})
    for wrong in ({0: np.inf}, {"left": 1}, [1, 2]):
        with pytest.raises(ValueError, match="must map indices to finite numbers"):
            policy.fit(ZEROS, BITS, class_weight=wrong)


@pytest.mark.parametrize(
    ("monitor", "best"), [("val_log_prob", max), ("val_accuracy", max), ("forbidden_share", min)]
)
def test_callbacks_know_which_way_a_metric_improves(monitor, best, tmp_path):
    class Script(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs[monitor] = [0.5, 0.75, 0.25][epoch]

    callbacks = [
        keras.callbacks.EarlyStopping(monitor, patience=9),
        keras.callbacks.ReduceLROnPlateau(monitor),
        keras.callbacks.ModelCheckpoint(
            tmp_path / "best.weights.h5", monitor, save_best_only=True, save_weights_only=True
        ),
    ]
    policy, _ = bias_policy(run_eagerly=True)
    policy.fit(INPUTS, ACTIONS, epochs=3, callbacks=[Script(), *callbacks], verbose=0)
    assert [callback.best for callback in callbacks] == [best(0.75, 0.25)] * 3


@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=slow)])
def test_metrics_and_weighted_metrics_count_only_the_rows_that_the_loss_does(xla):
    policy, _ = bias_policy(
        metrics=["mae", "accuracy", keras.metrics.SparseCategoricalAccuracy("hits")],
        weighted_metrics=["mse", "accuracy", keras.metrics.RootMeanSquaredError("rms")],
        jit_compile=xla,
    )
    # The errors are 0, 3 in the forbidden row, which is left out, and otherwise 1.
    options = {"sample_weight": np.array([3, 1, 50, 1]), "batch_size": 2}
    metrics = evaluate(policy, INPUTS, np.array([2, 0, 4, 1]), **options)
    names = "mae", "accuracy", "hits", "mse", "weighted_accuracy", "rms"
    assert_close([metrics[name] for name in names], [2 / 3, 1 / 3, 1 / 3, 0.4, 0.6, 0.4**0.5])


def test_metrics_for_each_part_of_a_nested_action():
    policy = tpd.PolicyModel(models.two_heads())
    policy.compile(metrics={"move": "accuracy", "aim": "mae"}, run_eagerly=True)
    actions = {"move": np.array([1, 0, 1]), "aim": np.float32([[1, 1], [3, 3], [np.nan, 0]])}
    metrics = evaluate(policy, np.zeros((3, 2)), actions)
    assert_close([metrics["move_accuracy"], metrics["aim_mae"]], [0.5, 2])


def test_a_weighted_metric_of_a_scalar_action():
    head = tpd.head_for_space(spaces.Discrete(4))  # Its greedy action for features of 0 is 0.
    policy = policy_of(head, weighted_metrics=["mse"], run_eagerly=True)
    metrics = evaluate(policy, ZEROS, np.arange(4), sample_weight=np.array([1, 0, 2, 1]))
    assert_close(metrics["mse"], (2 * 4 + 9) / 4)


def test_large_integers_in_a_float64_array_are_not_rounded():
    time = keras.Input((1,), dtype="int64")
    elapsed = keras.ops.cast(time - 1_700_000_000, "float32")
    policy = tpd.PolicyModel(keras.Model(time, tpd.DeterministicHead(1, project=False)(elapsed)))
    seconds = np.array([[10.0], [50.0]])
    assert_close(policy.predict(1.7e9 + seconds, verbose=0)["sample"], seconds)


def test_a_metric_that_needs_probabilities_is_refused():
    for metric in ("sparse_categorical_crossentropy", keras.metrics.TopKCategoricalAccuracy()):
        with pytest.raises(ValueError, match="needs probabilities"):
            bias_policy(metrics=[metric])


@slow
def test_a_saved_policy_keeps_its_metrics_and_a_numpy_bonus(tmp_path):
    options = {"weighted_metrics": ["accuracy", keras.metrics.MeanSquaredError("mse")]}
    policy, _ = bias_policy(entropy_bonus=np.array(0.5), **options)
    policy.save(tmp_path / "policy.keras")
    loaded = keras.saving.load_model(tmp_path / "policy.keras")
    metrics = evaluate(loaded, INPUTS, ACTIONS, sample_weight=np.array([3, 1, 50, 1]))
    assert_close([metrics["accuracy"], metrics["mse"]], [0.6, 0.4])
    assert loaded.get_compile_config()["entropy_bonus"] == 0.5


@slow
def test_float64_arrays_are_not_rounded():
    time = keras.Input((1,), dtype="float64")
    elapsed = keras.layers.Rescaling(1.0, -(2.0**31), dtype="float64")(time)
    head = tpd.GaussianHead(1, condition_sigma=False, project=False)
    policy = tpd.PolicyModel(keras.Model(time, head(elapsed)))
    policy.compile(keras.optimizers.SGD(0.0))
    seconds = np.array([[10.0], [50.0], [20.0], [30.0]])
    inputs, actions = 2.0**31 + seconds, seconds + (seconds == 30)
    at_mean, one_off = stats.norm.logpdf([0, 1])
    history = policy.fit(inputs, actions, 2, validation_split=0.25, verbose=0).history
    assert_close([*history["log_prob"], *history["val_log_prob"]], [at_mean, one_off])
    metrics = evaluate(policy, inputs, actions, sample_weight=np.array([0, 0, 0, 4]))
    assert_close(metrics["loss"], -one_off)
    assert_close(policy.predict(inputs, verbose=0)["params"][:, :1], seconds)


def test_a_stored_configuration_with_a_refused_metric_still_opens():
    policy, _ = bias_policy(run_eagerly=True)
    stored = {"metrics": ["binary_crossentropy", "mae"]}
    policy.compile_from_config(policy.get_compile_config() | stored)
    metrics = evaluate(policy, INPUTS, ACTIONS)
    # The kept actions are 2, 0 and 1, where the greedy ones are 2, 1 and 2.
    assert_close([metrics["accuracy"], metrics["mae"]], [1 / 3, 2 / 3])


def test_float64_arrays_reach_a_subclassed_model_that_does_not_autocast():
    class Clock(keras.Model):
        def __init__(self):
            super().__init__(autocast=False)
            self.head = tpd.GaussianHead(1, condition_sigma=False, project=False)

        def call(self, time):
            return self.head(time - 2.0**31)

    policy = tpd.PolicyModel(Clock())
    policy.compile(run_eagerly=True)
    seconds = np.array([[10.0], [50.0]])
    assert_close(evaluate(policy, 2.0**31 + seconds, seconds)["log_prob"], stats.norm.logpdf(0))
