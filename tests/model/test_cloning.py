"""`PolicyModel.fit` and `evaluate`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import special, stats

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.layers.cases import FEATURES, all_cases
from tests.model import models

pytestmark = pytest.mark.filterwarnings("ignore:Left out")

# Under `bias_policy`, whatever the observation.
LOGITS = np.array([0.0, 1.0, 2.0])
ALL, NO_LAST = special.softmax(LOGITS), np.append(special.softmax(LOGITS[:2]), 0)
MASKS = np.float32([[1, 1, 1], [1, 1, 0], [1, 1, 0], [1, 1, 1]])
INPUTS = [np.zeros((4, 1), np.float32), MASKS]
ACTIONS = np.array([2, 0, 2, 1])  # The third is forbidden, and only the first is greedy.
KEPT_PROBS = np.array([ALL, NO_LAST, ALL])
KEPT_LOG_PROBS = np.log([ALL[2], NO_LAST[0], ALL[1]])
KEPT_ENTROPIES = stats.entropy(KEPT_PROBS, axis=1)


def bias_policy(rate=1.0, regularizer=None, **options):
    observation, mask = keras.Input((1,)), keras.Input((3,))
    head = tpd.MultiCategoricalHead(
        [3], bias_initializer=keras.initializers.Constant(LOGITS), bias_regularizer=regularizer
    )
    policy = tpd.PolicyModel(keras.Model([observation, mask], head(observation, mask)))
    policy.compile(keras.optimizers.SGD(rate), **options)
    return policy, head


def strategy_with(replicas):
    if replicas == 1:
        return tf.distribute.get_strategy()
    # The default, collective ops, reuses its keys in a second strategy of the same process.
    reduction = tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], cross_device_ops=reduction)


def evaluate(policy, *data, **options):
    return policy.evaluate(*data, verbose=0, return_dict=True, **options)


def assert_metrics(actual, **expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert_close(actual[name], value)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [4, 3, 1])
@pytest.mark.parametrize("actions", [ACTIONS, ACTIONS[:, None]], ids=["flat", "column"])
def test_metrics_leave_out_a_forbidden_action_and_count_it(actions, batch_size):
    assert_metrics(
        evaluate(bias_policy()[0], INPUTS, actions, batch_size=batch_size),
        loss=-KEPT_LOG_PROBS.mean(),
        log_prob=KEPT_LOG_PROBS.mean(),
        entropy=KEPT_ENTROPIES.mean(),
        forbidden_share=1 / 4,
        accuracy=1 / 3,
    )


def test_a_wholly_masked_row_and_an_index_out_of_range_are_forbidden_too():
    masks = np.float32([[1, 1, 1], [0, 0, 0], [1, 1, 1], [1, 1, 1]])
    metrics = evaluate(bias_policy()[0], [INPUTS[0], masks], np.array([2, 0, 3, -1]))
    assert_close([metrics["loss"], metrics["forbidden_share"]], [-np.log(ALL[2]), 3 / 4])


def expected_step(weights, bonus):
    """d log p(a) / d logits = onehot(a) - p, and d H / d logits = -p (log p + H)."""
    of_log_prob = np.eye(3)[[2, 0, 1]] - KEPT_PROBS
    of_entropy = special.entr(KEPT_PROBS) - KEPT_PROBS * KEPT_ENTROPIES[:, None]
    return (np.array(weights)[:, None] * of_log_prob + bonus * of_entropy).mean(0)


@pytest.mark.parametrize(
    "options",
    [{}, {"run_eagerly": True}, pytest.param({"jit_compile": True}, marks=pytest.mark.slow)],
    ids=["graph", "eager", "xla"],
)
def test_one_step_follows_the_weighted_gradient(options):
    policy, head = bias_policy(entropy_bonus=0.5, **options)
    history = policy.fit(INPUTS, ACTIONS, sample_weight=np.array([2, -1, 7, 0.5]), verbose=0)
    assert_close(head.bias, LOGITS + expected_step([2, -1, 0.5], 0.5))
    loss = -(KEPT_LOG_PROBS * [2, -1, 0.5] + 0.5 * KEPT_ENTROPIES).mean()
    assert_close(history.history["loss"], [loss])


@pytest.mark.slow
def test_replicas_take_the_step_of_the_whole_batch():
    with strategy_with(2).scope():
        policy, head = bias_policy(regularizer=keras.regularizers.L2(0.1), metrics=["mae"])
    history = policy.fit(INPUTS, ACTIONS, batch_size=4, shuffle=False, verbose=0).history
    assert_close(head.bias, LOGITS + expected_step([1, 1, 1], 0) - 0.2 * LOGITS)
    assert_close(history["loss"], [-KEPT_LOG_PROBS.mean() + 0.1 * LOGITS @ LOGITS])
    assert_close(history["forbidden_share"], [1 / 4])


def test_data_sets_validation_and_callbacks():
    policy, _ = bias_policy(rate=0.0)
    data = tf.data.Dataset.from_tensor_slices((tuple(INPUTS), ACTIONS, [1.0, 0, 0, 0])).batch(2)
    stop = keras.callbacks.EarlyStopping("val_log_prob", patience=1)
    history = policy.fit(
        data, validation_data=(INPUTS, ACTIONS), epochs=9, callbacks=[stop], shuffle=False
    ).history
    assert_close(history["loss"], [-KEPT_LOG_PROBS[0] / 3] * 2)
    assert_close(history["val_loss"], [-KEPT_LOG_PROBS.mean()] * 2)


def test_own_loss_and_metrics():
    policy, _ = bias_policy(
        loss=lambda actions, outputs: -tf.exp(outputs["total_log_probs"]),
        metrics=["accuracy", "mae"],
    )
    metrics = evaluate(policy, INPUTS, ACTIONS)
    assert_close(metrics["loss"], -np.exp(KEPT_LOG_PROBS).mean())
    assert_close([metrics["accuracy"], metrics["mae"]], [1 / 3, np.mean([0, 1, 1])])


def test_several_heads_and_a_critic_that_gets_no_gradient():
    inner = models.two_heads()
    critic = keras.layers.Dense(1)
    policy = tpd.PolicyModel(
        keras.Model(inner.input, inner.output | {"value": critic(inner.input)})
    )
    policy.compile(keras.optimizers.AdamW(0.1, weight_decay=0.5))
    kernel = critic.kernel.numpy()
    actions = {"move": np.array([1, 0]), "aim": np.float32([[0, 1], [0, 1]])}
    history = policy.fit(np.zeros((2, 2)), actions, verbose=0).history
    log_prob = special.log_softmax([0, 1]).mean() + stats.norm.logpdf([0, 1]).sum()
    assert_close([history["log_prob"], history["accuracy"]], [[log_prob], [0.5]])
    assert np.array_equal(critic.kernel, kernel)


@pytest.mark.slow
@pytest.mark.parametrize("arrange", [dict, list])
def test_a_nested_action_has_one_weight_for_each_row(arrange):
    policy = tpd.PolicyModel(models.two_heads(arrange))
    policy.compile("sgd")

    def nested(move, aim):
        return {"move": move, "aim": aim} if arrange is dict else (move, aim)

    inputs, weights = np.zeros((2, 2)), np.array([3.0, -1.0])
    actions = nested(np.array([1, 0]), np.float32([[0, 1], [0, 1]]))
    log_probs = special.log_softmax([0, 1])[[1, 0]] + stats.norm.logpdf([0, 1]).sum()
    history = policy.fit(inputs, actions, sample_weight=weights, verbose=0).history
    assert_close(history["loss"], [-np.mean(weights * log_probs)])


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
def test_each_part_of_an_action_may_have_its_own_weights(xla):
    space = spaces.Dict(move=spaces.Discrete(3), wait=spaces.Tuple([spaces.Discrete(2)]))
    head = tpd.head_for_space(space)
    policy = tpd.PolicyModel(keras.Sequential([keras.Input((1,)), head]))
    policy.compile("sgd", jit_compile=xla)
    actions = {"wait": (np.array([0, 1]),), "move": np.array([0, 1])}
    weights = {"wait": (np.array([1.0, 2.0]),), "move": np.array([0.0, 5.0])}
    metrics = evaluate(policy, np.zeros((2, 1)), actions, sample_weight=weights)
    assert_close(metrics["loss"], 1.5 * np.log(2) + 2.5 * np.log(3))


def test_a_continuous_action_has_no_accuracy_and_none_outside_its_bounds():
    head = tpd.GaussianHead(1, tanh_squash=True)
    policy = tpd.PolicyModel(keras.Sequential([keras.Input((1,)), head]))
    policy.compile("sgd")
    data = np.zeros((2, 1)), np.array([0.0, 1.5])
    metrics = evaluate(policy, *data)
    assert list(metrics) == ["entropy", "forbidden_share", "log_prob", "loss"]
    assert_close([metrics["log_prob"], metrics["forbidden_share"]], [stats.norm.logpdf(0), 0.5])
    policy.fit(*data, verbose=0)
    assert_close(head.bias, [0, -0.01])  # At the mean, d log p / d log sigma = -1.


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: tpd.GaussianHead(2),
        lambda: tpd.GaussianHead(2, tanh_squash=True),
        lambda: tpd.ClippedGaussianHead(2),
        lambda: tpd.BetaHead(2),
        lambda: tpd.DirichletHead(2),
    ],
    ids=["gaussian", "squashed", "clipped", "beta", "dirichlet"],
)
def test_an_action_that_is_no_finite_number_is_counted_and_teaches_nothing(make):
    def fit(actions):
        policy = tpd.PolicyModel(keras.Sequential([keras.Input((1,)), head := make()]))
        policy.compile("sgd")
        history = policy.fit(np.zeros((len(actions), 1)), np.array(actions), verbose=0).history
        return head.bias, history["forbidden_share"]

    bias, share = fit([[0.3, 0.7], [np.inf, 0.5], [-np.inf, 0.5], [np.nan, 0.5]])
    assert_close(bias, fit([[0.3, 0.7]])[0])
    assert_close(share, [0.75])


def test_accuracy_of_a_one_of_looks_only_at_the_chosen_alternative():
    head = tpd.head_for_space(spaces.OneOf([spaces.Discrete(2), spaces.Discrete(2)]))
    policy = tpd.PolicyModel(keras.Sequential([keras.Input((1,)), head]))
    policy.compile()
    # The greedy action is 0 in every part.
    actions = (np.array([0, 0, 1, 0]), (np.array([0, 1, 0, 0]), np.array([1, 0, 0, 1])))
    assert_close(evaluate(policy, np.zeros((4, 1)), actions)["accuracy"], 0.5)


def test_padded_steps_of_a_sequence_do_not_count():
    head = tpd.head_for_space(spaces.Discrete(3), project=False)
    policy = tpd.PolicyModel(
        keras.Sequential([keras.Input((None, 3)), keras.layers.Masking(), head])
    )
    policy.compile()
    logits = np.float32([[LOGITS, LOGITS], [LOGITS, [0, 0, 0]]])
    metrics = evaluate(policy, logits, np.array([[0, 1], [2, -1]]), sample_weight=np.array([1, 3]))
    assert_close(metrics["loss"], -np.log(ALL) @ [1, 1, 3] / 3)
    assert metrics["forbidden_share"] == 0
    # Which check comes first depends on whether Keras traces with a known batch size.
    with pytest.raises(ValueError, match=r"fewer leading axes|must have the shape of its sample"):
        policy.evaluate(logits, np.array([0, 1]), verbose=0)


@pytest.mark.slow
@pytest.mark.parametrize("case", [x for x in all_cases() if x.has_weights], ids=lambda x: x.name)
def test_fit_raises_the_log_prob_under_every_head_with_a_density(case):
    features = keras.Input((FEATURES,))
    model = keras.Model(features, case.make()(case.inputs(features)))
    policy = tpd.PolicyModel(model)
    policy.compile(keras.optimizers.Adam(0.01), run_eagerly=True)
    x = np.random.default_rng(0).normal(size=(16, FEATURES)).astype(np.float32)
    actions = tf.nest.map_structure(np.asarray, policy(x, seed=np.arange(16))["sample"])
    if not policy.distribution(x).has_density:
        with pytest.raises(ValueError, match="has no density"):
            policy.fit(x, actions, verbose=0)
        return
    history = policy.fit(x, actions, epochs=3, verbose=0).history
    assert history["log_prob"][0] < history["log_prob"][1] < history["log_prob"][2]
    assert history["forbidden_share"] == [0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("make", [models.MaskedSubclass, models.CompiledSubclass])
def test_an_unbuilt_subclassed_model_fits_and_resumes_from_its_file(make, tmp_path):
    batch = models.masked_batch(8)
    actions = np.array([0, 1, 2, 1, 0, 2, 2, 0])
    policy = tpd.PolicyModel(make())
    policy.compile(keras.optimizers.Adam(0.1), entropy_bonus=0.3)
    policy.fit(batch, actions, verbose=0)
    policy.save(tmp_path / "policy.keras")
    loaded = keras.saving.load_model(tmp_path / "policy.keras")
    for each in (policy, loaded):
        each.fit(batch, actions, shuffle=False, verbose=0)
    assert int(loaded.optimizer.iterations) == 2
    for ours, theirs in zip(policy.trainable_weights, loaded.trainable_weights, strict=True):
        assert_close(theirs, ours, 1e-6)


@pytest.mark.slow
def test_mixed_precision_scales_the_loss_and_takes_the_same_step():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        policy, head = bias_policy()
    finally:
        keras.mixed_precision.set_global_policy("float32")
    policy.fit(INPUTS, ACTIONS, verbose=0)
    assert isinstance(policy.optimizer, keras.optimizers.LossScaleOptimizer)
    assert_close(head.bias, LOGITS + expected_step([1, 1, 1], 0))


def test_what_cannot_be_fitted_is_refused():
    policy, _ = bias_policy()
    for loss in ("mse", keras.losses.MeanSquaredError(), keras.losses.mean_squared_error):
        with pytest.raises(TypeError, match="Leave out `loss`"):
            policy.compile("sgd", loss)
    with pytest.raises(ValueError, match="learns from logged actions"):
        policy.fit(INPUTS, verbose=0)
    with pytest.raises(ValueError, match="one index per branch"):
        policy.fit(INPUTS, np.eye(3)[ACTIONS], verbose=0)

    observation = keras.Input((1,))
    out = tpd.GaussianHead(1)(observation)
    scaled = tpd.PolicyModel(keras.Model(observation, out | {"sample": 2 * out["sample"]}))
    scaled.compile()
    with pytest.raises(ValueError, match="changes the `sample`"):
        scaled.fit(np.zeros((2, 1)), np.zeros((2, 1)), verbose=0)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"groups": 2}, {"data_format": "channels_first"}], ids=str)
def test_convolutions_that_need_xla_on_a_cpu_are_fitted(options):
    layers = [keras.layers.Conv2D(2, 2, **options), keras.layers.Flatten()]
    model = keras.Sequential([keras.Input((4, 4, 4)), *layers, tpd.MultiCategoricalHead([2])])
    policy = tpd.PolicyModel(model)
    policy.compile(keras.optimizers.SGD(0.1), jit_compile=False)
    history = policy.fit(np.ones((4, 4, 4, 4)), np.ones((4, 1), int), epochs=2, verbose=0).history
    assert history["loss"][1] < history["loss"][0]
