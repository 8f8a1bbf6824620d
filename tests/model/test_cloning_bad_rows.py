"""`fit` and `evaluate` leave out a few rows that they can't use, and refuse more."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.model.test_cloning import ALL, LOGITS, bias_policy, evaluate, strategy_with

slow = pytest.mark.slow


def data(rows, masked):
    masks = np.ones((rows, 3), np.float32)
    masks[:masked, 0] = 0
    return [np.zeros((rows, 1), np.float32), masks], np.zeros(rows, int)


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(pytest.param(x, marks=slow) for x in ({"jit_compile": True}, {"steps_per_execution": 3})),
    ],
    ids=str,
)
def test_a_small_share_is_reported_and_more_is_refused(options):
    policy, _ = bias_policy(0.0, **options)
    with pytest.warns(UserWarning, match="Left out 20 of the 200 training rows") as caught:
        history = policy.fit(*data(200, 20), 20, 2, verbose=0, shuffle=False).history
    assert sum("Left out" in str(warning.message) for warning in caught) == 1
    assert_close(history["forbidden_share"], [0.1, 0.1])
    with pytest.raises(ValueError, match=r"21 of the 200 training rows .* action is masked"):
        policy.fit(*data(200, 21), 20, verbose=0)


def test_every_method_refuses_a_wholly_masked_branch_before_a_callback_saves(tmp_path):
    policy, _ = bias_policy(run_eagerly=True)
    good, (inputs, actions) = data(4, 0), data(4, 0)
    inputs[1][:] = 0
    save = keras.callbacks.ModelCheckpoint(tmp_path / "policy.keras")
    for call in (
        lambda: policy.fit(inputs, actions, callbacks=[save], verbose=0),
        lambda: policy.fit(*good, validation_data=(inputs, actions), callbacks=save, verbose=0),
        lambda: policy.evaluate(inputs, actions, verbose=0),
        lambda: policy.train_on_batch(inputs, actions),
        lambda: policy.test_on_batch(inputs, actions),
    ):
        with pytest.raises(ValueError, match=r"4 of the 4 .* wholly masked"):
            call()
    assert not list(tmp_path.iterdir())
    assert policy.train_on_batch(*good, return_dict=True)["forbidden_share"] == 0


def test_actions_outside_the_bounds_and_data_that_is_all_padding_are_refused():
    layers = [keras.Input((2, 1)), keras.layers.Masking(), tpd.BetaHead(1)]
    policy = tpd.PolicyModel(keras.Sequential(layers))
    policy.compile(run_eagerly=True)
    with pytest.raises(ValueError, match="outside the head's bounds"):
        policy.fit(np.ones((2, 2, 1)), np.full((2, 2, 1), 5.0), verbose=0)
    with pytest.raises(ValueError, match="marks all 4 training rows as padding"):
        policy.fit(np.zeros((2, 2, 1)), np.full((2, 2, 1), 0.5), verbose=0)


@pytest.mark.filterwarnings("error:Left out")
def test_a_weight_of_zero_marks_padding_whatever_its_action():
    policy, _ = bias_policy(run_eagerly=True)
    metrics = evaluate(policy, *data(32, 24), sample_weight=np.float32(np.arange(32) >= 24))
    assert_close(metrics["loss"], -np.log(ALL[0]))


def small_policy(*layers, **options):
    keras.utils.set_random_seed(0)
    body = [layer() for layer in layers] + [keras.layers.Dense(4, "relu")]
    policy = tpd.PolicyModel(keras.Sequential([keras.Input((2,)), *body, tpd.GaussianHead(1)]))
    policy.compile(keras.optimizers.SGD(0.1), **options)
    return policy


def small_data():
    return np.random.default_rng(0).normal(size=(3, 8, 2)).astype(np.float32)


@pytest.mark.parametrize(
    "options",
    [{"run_eagerly": True}, *(pytest.param({"jit_compile": x}, marks=slow) for x in (False, True))],
    ids=str,
)
def test_a_row_with_a_bad_number_teaches_nothing_and_the_others_still_do(options):
    inputs, actions, weights = small_data()
    actions, weights = actions[:, :1], weights[:, 0]
    clean, policy = small_policy(run_eagerly=True), small_policy(**options)
    clean.train_on_batch(inputs[6:], actions[6:], weights[6:])
    inputs[:3, 0] = weights[3:6] = [np.nan, -np.inf, 3e38]
    with pytest.warns(UserWarning, match="In 3, an observation is .* In 3, the `sample_weight` is"):
        policy.fit(inputs, actions, sample_weight=weights, verbose=0)
    for ours, expected in zip(policy.trainable_weights, clean.trainable_weights, strict=True):
        assert_close(ours, expected, 1e-6)


def test_an_infinity_that_the_model_clips_is_no_bad_number():
    policy = small_policy(lambda: keras.layers.ReLU(max_value=5.0), run_eagerly=True)
    metrics = policy.train_on_batch(np.full((2, 2), np.inf), np.zeros((2, 1)), return_dict=True)
    assert metrics["forbidden_share"] == 0


def test_a_nan_that_the_model_would_clip_costs_only_its_own_row():
    policy = small_policy(lambda: keras.layers.Activation("tanh"), run_eagerly=True)
    inputs = np.ones((32, 2))
    inputs[3] = np.nan
    with pytest.warns(UserWarning, match="Left out 1 of the 32 .* an observation is NaN"):
        policy.fit(inputs, np.zeros((32, 1)), verbose=0)


@pytest.mark.parametrize(
    ("dtype", "replicas", "options"),
    [
        ("float32", 1, {"run_eagerly": True}),
        pytest.param("float32", 1, {"jit_compile": True}, marks=slow),
        pytest.param("mixed_float16", 1, {}, marks=slow),
        pytest.param("float32", 2, {}, marks=slow),
    ],
    ids=str,
)
def test_a_batch_that_overflows_inside_the_model_changes_no_weight(dtype, replicas, options):
    keras.mixed_precision.set_global_policy(dtype)
    try:
        with strategy_with(replicas).scope():
            layers = lambda: keras.layers.Activation("exponential"), keras.layers.BatchNormalization
            policy = small_policy(*layers, **options)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    inputs, actions, _ = small_data()
    inputs[[0, 7]] = 1000
    before = policy.get_weights()
    with pytest.raises(ValueError, match=r"8 of the 8 .* gradient is not finite"):
        policy.fit(inputs, actions[:, :1], shuffle=False, verbose=0)
    assert all(map(np.array_equal, before, policy.get_weights()))


def test_a_nan_gradient_of_a_finite_loss_is_not_applied():
    def loss(actions, outputs):
        return tf.sqrt(0 * outputs["total_log_probs"])

    policy, head = bias_policy(loss=loss, run_eagerly=True)
    with pytest.raises(ValueError, match="gradient is not finite"):
        policy.train_on_batch(*data(2, 0))
    assert_close(head.bias, LOGITS)


@pytest.mark.parametrize(
    ("dtype", "bad", "options"),
    [
        ("int32", [3 * 10**9, 2**32 + 1, -(2**31) - 1], {}),
        ("int32", [1.5, np.nan, 2.0**31], {"run_eagerly": True}),
        ("uint8", [-1, 256, 257], {"run_eagerly": True}),
        pytest.param(
            "int64", [np.inf, 2.0**63, 0.5], {"jit_compile": True}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_an_id_that_its_input_cannot_hold_costs_its_row_and_is_named(dtype, bad, options):
    inputs = {name: keras.Input((), dtype=dtype, name=name) for name in ("shop", "user")}
    logits = keras.ops.one_hot(keras.ops.cast(inputs["shop"] + inputs["user"], "int32"), 3)
    head = tpd.MultiCategoricalHead([3], kernel_initializer="identity")
    policy = tpd.PolicyModel(keras.Model(inputs, head(logits)))
    policy.compile(keras.optimizers.SGD(0.0), **options)
    batch = {"shop": np.zeros(5, int), "user": np.array([1, 2, *bad])}, np.array([1, 2, 0, 0, 0])
    rows = tf.data.Dataset.from_tensors(batch)
    cause = rf"a value doesn't fit the input 'user' \({dtype}\):"
    for data in (rows, (x for x in rows)):
        with pytest.warns(UserWarning, match=f"Left out 3 of the 5 .* {cause}"):
            history = policy.fit(data, shuffle=False, verbose=0).history
        assert_close(history["loss"], [np.log(np.e + 2) - 1])
    with pytest.raises(ValueError, match=f"12 of the 20 .* {cause}"):
        policy.evaluate(rows.repeat(4), verbose=0)


@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=slow)])
def test_an_id_in_a_tensor_that_its_input_cannot_hold_is_refused_by_predict(jit_compile):
    user = keras.Input((), dtype="int32", name="user")
    head = tpd.MultiCategoricalHead([3], project=False)
    policy = tpd.PolicyModel(keras.Model({"user": user}, head(keras.ops.one_hot(user, 3))))
    policy.compile(jit_compile=jit_compile)

    def predict(batch):
        return policy.predict(tf.data.Dataset.from_tensors(batch), verbose=0)

    assert_close(predict({"user": tf.constant([1, 2], tf.int64)})["params"], np.eye(3)[1:])
    for ids in (tf.constant([1, 2**32 + 2], tf.int64), tf.constant([1, 1.5])):
        for call in (predict, policy.predict, policy.predict_on_batch, policy, policy.distribution):
            with pytest.raises(tf.errors.InvalidArgumentError, match=r"`user` .* that fit int32"):
                call({"user": ids})
