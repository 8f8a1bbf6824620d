"""`Targets`: learning from rewards, propensities and value targets in `fit`."""

import functools

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import special, stats

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.layers.cases import FEATURES, all_cases
from tests.layers.shared.suite import spread_weights
from tests.model import models
from tests.model.test_cloning import (
    ACTIONS,
    ALL,
    INPUTS,
    KEPT_LOG_PROBS,
    KEPT_PROBS,
    LOGITS,
    bias_policy,
    evaluate,
    strategy_with,
)
from tests.model.test_cloning_bounds import policy_of

pytestmark = pytest.mark.filterwarnings("error:Left out")
slow = pytest.mark.slow

PROPENSITIES, REWARDS = np.array([0.5, 0.25, 0.2, 0.4]), np.array([1.0, -2.0, 7.0, 3.0])
TARGETS = tpd.Targets(ACTIONS, {"logged": np.log(PROPENSITIES), "reward": REWARDS})
# Each row's weighted reward. The policy can't take the third action.
GAINS = np.insert(np.exp(KEPT_LOG_PROBS), 2, 0) / PROPENSITIES * REWARDS
# The gradient of a row's gain is the gain times (onehot - p).
GRADIENTS = GAINS[:, None] * np.insert(np.eye(3)[[2, 0, 1]] - KEPT_PROBS, 2, 0, axis=0)


def ips(targets, outputs):
    log_prob, extras = outputs["total_log_probs"][..., 0], targets.extras
    return tpd.losses.importance_weighted(log_prob, extras["logged"], extras["reward"])


@pytest.mark.parametrize(
    ("replicas", "options"),
    [
        (1, {"run_eagerly": True}),
        (1, {}),
        pytest.param(1, {"jit_compile": True}, marks=slow),
        pytest.param(2, {}, marks=slow),
    ],
    ids=str,
)
def test_one_step_follows_the_weighted_reward_and_a_forbidden_action_weighs_0(replicas, options):
    with strategy_with(replicas).scope():
        policy, head = bias_policy(loss=ips, metrics=["mae"], **options)
    weights = np.array([2, -1, 7, 0.5])
    history = policy.fit(INPUTS, TARGETS, sample_weight=weights, verbose=0).history
    assert_close(head.bias, LOGITS + weights @ GRADIENTS / 4)
    assert_close(history["loss"], [-weights @ GAINS / 4])
    metrics = [history[name] for name in ("forbidden_share", "log_prob", "mae")]
    assert_close(np.ravel(metrics), [1 / 4, KEPT_LOG_PROBS.mean(), 2 / 3])


def test_every_kind_of_data_keeps_the_extras_with_their_rows():
    policy, _ = bias_policy(0.0, loss=ips, run_eagerly=True)
    inputs, loss = tuple(INPUTS), -GAINS.mean()
    sliced = tf.data.Dataset.from_tensor_slices((inputs, TARGETS)).shuffle(4).batch(3)
    mapped = tf.data.Dataset.from_tensor_slices((inputs, *TARGETS)).batch(3)
    mapped = mapped.map(lambda x, action, extras: (x, tpd.Targets(action, extras)))
    in_table = tpd.Targets(pd.Series(ACTIONS), pd.DataFrame(TARGETS.extras))
    in_lists = tf.nest.map_structure(np.ndarray.tolist, TARGETS)
    for data in ([sliced], [mapped], [(x for x in [(inputs, TARGETS)])], [inputs, in_lists]):
        assert_close(evaluate(policy, *data)["loss"], loss)
    for method in (policy.train_on_batch, policy.test_on_batch):
        assert_close(method(inputs, in_table, return_dict=True)["loss"], loss)

    fit = functools.partial(policy.fit, inputs, batch_size=3, epochs=2, verbose=0)
    history = fit(in_table, validation_data=(inputs, TARGETS, np.full(4, 2))).history
    assert_close([history["loss"], history["val_loss"]], [[loss] * 2, [2 * loss] * 2])
    history = fit(TARGETS, validation_split=0.25).history
    assert_close([history["loss"][0], history["val_loss"][0]], [-GAINS[:3].mean(), -GAINS[3]])


def test_each_epoch_has_every_row_once_in_a_new_order():
    seen = []

    def loss(targets, outputs):
        seen.extend(targets.extras["id"].numpy().tolist())
        return -outputs["total_log_probs"]

    policy = policy_of(tpd.BernoulliHead(1), loss=loss, run_eagerly=True)
    rows = list(range(20))
    targets = tpd.Targets(np.zeros(20, int), {"id": rows})
    policy.fit(np.zeros((20, 1)), targets, batch_size=12, epochs=2, verbose=0)
    assert sorted(seen[:20]) == sorted(seen[20:]) == rows
    assert rows != seen[:20] != seen[20:]


def test_targets_without_a_loss_and_extras_of_another_length_are_refused():
    policy, _ = bias_policy(run_eagerly=True)
    with pytest.raises(ValueError, match="Only a `loss` reads the `extras`"):
        policy.fit(INPUTS, TARGETS, verbose=0)
    with pytest.raises(ValueError, match=r"as many rows.*'extras/reward': 3"):
        policy.fit(INPUTS, tpd.Targets(ACTIONS, {"reward": np.ones(3)}), verbose=0)


def test_a_bad_extra_costs_only_its_row_even_if_the_loss_divides_by_it():
    def loss(targets, outputs):
        probability = tf.exp(outputs["total_log_probs"][:, 0])
        return -probability / targets.extras["propensity"] * targets.extras["reward"]

    policy, head = bias_policy(loss=loss, run_eagerly=True)
    extras = {"propensity": [0.5, np.nan, 0.2, 0.4], "reward": [1, -2, 7, np.inf]}
    with pytest.warns(UserWarning, match="Left out 2 of the 4 .* `extras` is NaN or infinite"):
        policy.fit(INPUTS, tpd.Targets(ACTIONS, extras), verbose=0)
    assert_close(head.bias, LOGITS + GRADIENTS[0] / 2)


def test_an_impossible_action_is_still_left_out_if_it_swamps_the_loss_or_is_nan():
    policy, _ = bias_policy(loss=lambda _, outputs: -outputs["total_log_probs"], run_eagerly=True)
    with pytest.warns(UserWarning, match="Left out 1 of the 4 .* masked"):
        assert_close(evaluate(policy, INPUTS, TARGETS)["loss"], -KEPT_LOG_PROBS.mean())

    policy = policy_of(tpd.BetaHead(1), loss=ips, run_eagerly=True)
    with pytest.warns(UserWarning, match="Left out 1 of the 4 .* bounds"):
        evaluate(policy, INPUTS[0], TARGETS._replace(action=[0.5, 9.0, 9.0, np.nan]))
    with pytest.warns(UserWarning, match="can take the logged action in none of the 4"):
        evaluate(policy, INPUTS[0], TARGETS._replace(action=[9.0] * 4))


@pytest.mark.parametrize(
    ("source", "weights", "options"),
    [
        ("outputs", [1, 1, 1e-28, 1], {"run_eagerly": True}),
        ("outputs", [1e-13] * 4, {}),
        pytest.param("outputs", [1, 1, 1e-28, 1], {"jit_compile": True}, marks=slow),
        ("distribution", [1e-25] * 4, {"run_eagerly": True}),
    ],
    ids=str,
)
def test_a_tiny_weight_does_not_hide_an_impossible_log_prob(source, weights, options):
    def loss(targets, outputs, distribution):
        if source == "distribution":
            return -distribution.log_prob(targets.action) * targets.extras
        return -outputs["total_log_probs"][:, 0] * targets.extras

    policy, _ = bias_policy(loss=loss, **options)
    with pytest.warns(UserWarning, match="Left out 1 of the 4 .* masked"):
        history = policy.fit(INPUTS, tpd.Targets(ACTIONS, np.float32(weights)), verbose=0).history
    assert_close(history["loss"][0] / weights[0], -KEPT_LOG_PROBS.mean())


@pytest.mark.filterwarnings("error:The logged action")
@pytest.mark.parametrize(
    "make",
    [lambda: tpd.MultiCategoricalHead([3]), lambda: tpd.PointerHead(project=False)],
    ids=["categorical", "pointer"],
)
def test_many_actions_outside_the_space_are_warned_of_and_masked_ones_are_not(make):
    logits, mask = keras.Input((3,)), keras.Input((3,))
    head, x = make(), [np.zeros((60, 3)), np.tile([1, 1, 0], (60, 1))]
    actions, extras = np.arange(60) % 3, {"logged": np.zeros(60), "reward": np.ones(60)}
    masked = tpd.PolicyModel(keras.Model([logits, mask], head(logits, action_mask=mask)))
    plain = tpd.PolicyModel(keras.Model(logits, make()(logits)))
    for policy, inputs in ((masked, x), (plain, x[0])):
        policy.compile(loss=ips, run_eagerly=True)
        evaluate(policy, inputs, tpd.Targets(actions, extras))
        evaluate(policy, inputs, tpd.Targets(actions + (np.arange(60) < 30), extras))  # Ten.
        with pytest.warns(UserWarning, match="outside the action space in 20 of the 60"):
            evaluate(policy, inputs, tpd.Targets(actions + 1, extras))


def test_one_part_of_a_masked_nested_action_can_be_outside_the_space():
    either = spaces.OneOf([spaces.Discrete(2), spaces.Box(-1, 1, (2,))])
    head = tpd.head_for_space(spaces.Dict(move=spaces.Discrete(2, start=1), tool=either))
    x, mask = keras.Input((1,)), keras.Input((2,))
    policy = tpd.PolicyModel(keras.Model([x, mask], head(x, action_mask={"move": mask})))
    policy.compile(loss=ips, run_eagerly=True)
    inputs, extras = [np.ones((60, 1)), np.tile([1, 0], (60, 1))], np.zeros(60)
    action = policy(inputs)["sample"] | {"move": np.arange(60) % 3}  # Outside, allowed, masked.
    with pytest.warns(UserWarning, match="outside the action space in 20 of the 60"):
        evaluate(policy, inputs, tpd.Targets(action, {"logged": extras, "reward": extras}))


@pytest.mark.parametrize("run_eagerly", [True, False])
def test_common_slips_get_their_remedy(run_eagerly):
    policy, _ = bias_policy(
        loss=lambda y, outputs: -outputs["total_log_probs"][:, 0] * y.extras["click"],
        run_eagerly=run_eagerly,
    )
    for targets, message in [
        (ACTIONS, r"reads `.extras`.* tpd.Targets\(actions, extras\)"),
        (tpd.Targets(ACTIONS, None), "`extras` is None"),
        (tpd.Targets(ACTIONS, {"click": None}), r"`extras\['click'\]` is None"),
        (tpd.Targets(None, {"click": REWARDS}), "`action` is None"),
        (tpd.Targets(list("abcd"), {"click": REWARDS}), "Received strings.* index"),
        (np.array(list("abcd")), "Received strings.* index"),
        (tpd.Targets(ACTIONS, {"click": ACTIONS}), r"extras/click.* `tf.cast`"),
    ]:
        with pytest.raises(TypeError, match=message):
            evaluate(policy, INPUTS, targets)


# With several steps in one execution, Keras traces for an unknown batch size.
@pytest.mark.parametrize(("batch_size", "steps"), [(1, 1), (4, 1), (3, 2)])
def test_a_column_times_a_reward_is_right_or_refused(batch_size, steps):
    policy, _ = bias_policy(
        loss=lambda y, outputs: tf.exp(outputs["total_log_probs"]) * y.extras["reward"],
        steps_per_execution=steps,
    )
    if batch_size == 1:
        rows = tf.data.Dataset.from_tensor_slices((tuple(INPUTS), TARGETS)).batch(1, True)
        assert_close(evaluate(policy, rows)["loss"], np.mean(GAINS * PROPENSITIES))
        return
    with pytest.raises(ValueError, match=r"\[B, 1\] times \[B\] is \[B, B\]"):
        evaluate(policy, INPUTS, TARGETS, batch_size)


def test_a_broadcast_that_looks_like_sequences_of_one_step_fails_when_run():
    layers = [keras.Input((1, 1)), tpd.MultiCategoricalHead([2])]
    policy = tpd.PolicyModel(keras.Sequential(layers))
    policy.compile(loss=lambda y, outputs: outputs["total_log_probs"] * y.extras["reward"])
    targets = tpd.Targets(np.zeros((4, 1), int), {"reward": np.ones((4, 1))})
    with pytest.raises(
        (ValueError, tf.errors.InvalidArgumentError), match=r"(?i)broadcast|\[B, B\]"
    ):
        evaluate(policy, np.zeros((4, 1, 1)), targets)


def test_sequences_have_extras_and_weights_by_step_or_by_sequence():
    def loss(targets, outputs):
        reward = targets.extras["of_step"] * targets.extras["of_sequence"][:, None]
        return -outputs["total_log_probs"][..., 0] * reward

    head = tpd.MultiCategoricalHead([3], project=False)
    policy = tpd.PolicyModel(
        keras.Sequential([keras.Input((None, 3)), keras.layers.Masking(), head])
    )
    policy.compile(loss=loss)
    logits = np.float32([[LOGITS, LOGITS], [LOGITS, [0, 0, 0]], [LOGITS, LOGITS]])
    extras = {"of_step": [[1, np.nan], [2, np.nan], [1, 1]], "of_sequence": [1, 3, np.nan]}
    targets = tpd.Targets(np.array([[0, 1], [2, -1], [0, 0]]), extras)
    with pytest.warns(UserWarning, match="Left out 3 of the 5"):
        metrics = evaluate(
            policy, logits, targets, sample_weight=np.array([[5, 1], [1, 1], [1, 1]])
        )
    assert_close(metrics["loss"], -np.log(ALL) @ [5, 0, 6] / 2)


@pytest.mark.parametrize("arrange", [dict, list])
def test_the_distribution_gives_the_whole_log_prob_of_several_heads(arrange):
    policy = tpd.PolicyModel(models.two_heads(arrange))
    policy.compile(
        loss=lambda y, _, distribution: distribution.log_prob(y.action) * y.extras["reward"],
        run_eagerly=True,
    )
    action = {"move": np.array([1, 0]), "aim": np.float32([[0, 1], [0, 1]])}
    action = action if arrange is dict else tuple(action.values())
    targets = tpd.Targets(action, {"reward": [3.0, -1.0]})
    log_probs = special.log_softmax([0, 1])[[1, 0]] + stats.norm.logpdf([0, 1]).sum()
    metrics = evaluate(policy, np.zeros((2, 2)), targets, sample_weight=np.array([1, 2]))
    assert_close(metrics["loss"], log_probs @ [3, -2] / 2)


def test_a_float64_model_gets_its_extras_unrounded():
    head = tpd.MultiCategoricalHead([2], dtype="float64")
    policy = policy_of(head, loss=lambda y, _: y.extras["time"] - 2.0**31, run_eagerly=True)
    targets = tpd.Targets(np.zeros(2, int), {"time": 2.0**31 + np.array([10, 50])})
    assert evaluate(policy, np.zeros((2, 1)), targets)["loss"] == 30


def log_ratios(policy, x):
    """The mean |log| of PPO's ratio on a fresh batch: by `raw_sample`, and by the action."""
    old = policy(x, seed=np.arange(len(x)))
    targets = tpd.Targets(old["sample"], {"raw": old["raw_sample"], "old": old["total_log_probs"]})
    for loss in (
        lambda y, _, distribution: (
            distribution.raw_log_prob(y.extras["raw"]) - y.extras["old"][:, 0]
        ),
        lambda y, outputs, distribution: outputs["total_log_probs"] - y.extras["old"],
    ):
        policy.compile(
            loss=lambda y, out, distribution, loss=loss: tf.abs(loss(y, out, distribution)),
            run_eagerly=True,
        )
        yield policy.test_on_batch(x, targets, return_dict=True)["loss"]


@slow
@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_the_ratio_of_ppo_starts_at_1_under_every_head_with_a_density(case):
    features = keras.Input((FEATURES,))
    policy = tpd.PolicyModel(keras.Model(features, case.make()(case.inputs(features))))
    spread_weights(policy)
    x = np.random.default_rng(0).normal(size=(16, FEATURES)).astype(np.float32)
    if policy.distribution(x).has_density:
        assert max(log_ratios(policy, x)) < 1e-4


def test_the_ratio_starts_at_1_near_a_bound_and_by_raw_sample_where_tanh_saturates():
    head = tpd.GaussianHead(1, tanh_squash=True, project=False)
    policy = tpd.PolicyModel(keras.Sequential([keras.Input((2,)), head]))
    # These actions are within 1e-4 of the bound. Cloning would score 0.99, 50 sigmas away.
    by_raw, by_action = log_ratios(policy, np.tile(np.float32([5.2, -3]), (16, 1)))
    assert by_raw < 1e-4
    assert by_action < 0.05
    by_raw, _ = log_ratios(policy, np.tile(np.float32([12, 0]), (16, 1)))
    assert by_raw < 1e-4


def test_a_value_output_learns_beside_the_policy():
    def loss(targets, outputs):
        error = tpd.losses.value_loss(outputs["value"][:, 0], targets.extras["reward"])
        return ips(targets, outputs) + error

    inner, head = bias_policy()
    critic = keras.layers.Dense(1)
    outputs = inner.model.output | {"value": critic(inner.model.input[0])}
    policy = tpd.PolicyModel(keras.Model(inner.model.input, outputs))
    policy.compile(keras.optimizers.SGD(0.5), loss, run_eagerly=True)
    policy.train_on_batch(INPUTS, TARGETS)
    assert_close(critic.bias, [REWARDS.mean()])
    assert_close(head.bias, LOGITS + 0.5 * GRADIENTS.mean(0))


@pytest.mark.parametrize(
    "loss",
    [
        lambda *x: ips(*x),
        pytest.param(ips, marks=slow),
        pytest.param(functools.partial(ips), marks=slow),
    ],
    ids=["lambda", "function", "partial"],
)
def test_a_file_opens_without_its_loss_and_says_so_when_it_is_needed(loss, tmp_path):
    policy, _ = bias_policy(loss=loss, run_eagerly=True)
    policy.train_on_batch(INPUTS, TARGETS)
    policy.save(tmp_path / "policy.keras")
    loaded = keras.saving.load_model(tmp_path / "policy.keras")
    with pytest.raises(ValueError, match=r"compile\(policy.optimizer, loss="):
        loaded.train_on_batch(INPUTS, ACTIONS)
    loaded.compile(loaded.optimizer, loss, run_eagerly=True)
    loaded.train_on_batch(INPUTS, TARGETS)
    assert int(loaded.optimizer.iterations) == 2


@slow
def test_a_known_loss_is_restored_and_a_lambda_stops_no_export(tmp_path):
    policy, _ = bias_policy(loss=ips, run_eagerly=True)
    policy.save(path := tmp_path / "policy.keras")
    loaded = keras.saving.load_model(path, custom_objects={"ips": ips})
    assert_close(evaluate(loaded, INPUTS, TARGETS)["loss"], -GAINS.mean())
    policy.compile(loss=lambda *x: ips(*x))
    policy.save(path)
    for stored in (path, tpd.export_saved_model(policy, tmp_path / "export")):
        assert_close(tpd.load_policy(stored).log_prob([0.0], [1], [1, 1, 1]), np.log(ALL[1]))
