"""The mixture head and the binned head: how they start, fit a space, and clone."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import stats

import tf_policy_dists as tpd
from tests.checks import assert_close


def start_of(head, width=4):
    return head.distribution(head(tf.zeros([1, width]))["params"])


def policy_of(head, width):
    return tpd.PolicyModel(keras.Sequential([keras.Input((width,)), head]))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_bias": False},
        {"kernel_initializer": "zeros", "condition_sigma": False},
        {"log_sigma_clip": "smooth", "tanh_squash": True},
    ],
    ids=str,
)
def test_components_start_apart_with_equal_weights(options):
    dist = start_of(tpd.MixtureGaussianHead(2, 3, **options))
    # Stored weights are relative to these means, so the order is pinned too.
    assert_close(dist.mu[0], [[-0.5, 0], [0, 0.5], [0.5, -0.5]], 0)
    assert_close(dist.choice.probs(), np.full([1, 3], 1 / 3))


def test_spread_scales_the_start_and_is_saved(tmp_path):
    head = tpd.MixtureGaussianHead(1, 2, spread=7.0, use_bias=False)
    keras.Sequential([keras.Input((4,)), head]).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").layers[-1]
    assert_close(start_of(loaded).mu[0], [[-7], [7]], 0)
    assert not np.any(start_of(tpd.MixtureGaussianHead(1, 2, spread=0)).mu)
    assert not np.any(start_of(tpd.MixtureGaussianHead(2, 1)).mu)


def test_without_a_projection_the_input_is_the_parameters_and_only_log_sigma_is_clipped():
    head = tpd.MixtureGaussianHead(1, 2, project=False, log_sigma_min=-3.0)
    out = head(tf.constant([[-30.0, 9, -40, 50, -60, 70]]), deterministic=True)
    assert out["params"].numpy().tolist() == [[-30, 9, -40, 50, -3, 2]]
    assert out["sample"] == 50
    assert "entropy" not in out


def test_a_free_log_sigma_has_a_row_for_each_component():
    start = keras.initializers.Constant([[-1.0, -2.0], [-3.0, -4.0], [0.0, 9.0]])
    head = tpd.MixtureGaussianHead(2, 3, condition_sigma=False, log_sigma_initializer=start)
    assert_close(start_of(head).log_sigma[0], [[-1, -2], [-3, -4], [0, 2]], 0)
    assert head.kernel.shape == (4, 9)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tpd.MixtureGaussianHead(2, 0), "`components` must be at least 1"),
        (lambda: tpd.MixtureGaussianHead(2, 2, low=0, high=1), "tanh_squash=True"),
        (lambda: tpd.MixtureGaussianHead(2, 2, spread=-1), "`spread` must be"),
        (lambda: tpd.BinnedHead(2, [3], 0, 1), "one integer, or 2"),
        (lambda: tpd.BinnedHead(1, 256, 1e6, 1e6 + 1), 'dtype="float64"'),
        (lambda: tpd.BinnedHead(1, 2, 0, 1)(tf.zeros([1, 3]), action_mask=[1, 0]), "has none"),
        (lambda: tpd.head_for_space(spaces.Box(0, np.inf), "binned"), "`space`.*finite"),
        (lambda: tpd.head_for_space(spaces.Box(99, 100, (), np.float16), "binned"), "float16"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("family", "options", "width"),
    [
        ("mixture", {}, 5 * 9),
        ("mixture", {"components": 2}, 2 * 9),
        ("binned", {}, 4 * 31),
        ("binned", {"bins": [2, 3, 4, 5]}, 14),
    ],
)
def test_head_for_space(family, options, width, dtype):
    space = spaces.Box(0.1, 0.7, (2, 2), dtype)
    head = tpd.head_for_space(space, family, **options)
    out = head(tf.zeros([20, 3]))
    assert head.params_size == width
    assert all(action in space for action in out["sample"].numpy())
    dist = head.distribution(out["params"])
    assert_close(dist.raw_log_prob(out["raw_sample"]), out["total_log_probs"][:, 0])
    assert np.all(head.distribution(out["params"][0]).log_prob([space.low, space.high]) > -1e3)


def test_both_nest_in_a_choice_that_ignores_the_other_alternative():
    parts = [tpd.MixtureGaussianHead(1, 2), tpd.BinnedHead(2, 4, 0, 1)]
    head = tpd.ParameterizedHead(parts)
    action = ([0, 1], ([[0.5], [np.nan]], [[np.nan, 9.0], [0.3, 1.0]]))
    with tf.GradientTape() as tape:
        out = head(tf.zeros([2, 3]), given_action=action)
    expected = [np.mean(stats.norm.pdf(0.5, [-0.5, 0.5])) / 2, 1 / 32]
    assert_close(out["total_log_probs"][:, 0], np.log(expected))
    for gradient in tape.gradient(out["total_log_probs"], head.trainable_weights):
        assert np.isfinite(gradient).all()
    with tf.summary.create_noop_writer().as_default():
        tpd.write_diagnostics(head, out, step=0)


@pytest.mark.slow
def test_fit_finds_both_modes_and_their_weights():
    random = np.random.default_rng(0)
    sides = np.where(np.arange(1000) < 700, 1, -1)[:, None]
    actions = sides * [0.6, -0.3] + random.normal(scale=0.05, size=(1000, 2))
    policy, observations = policy_of(tpd.MixtureGaussianHead(2, 2, True), 1), np.zeros([1000, 1])
    batches = tf.data.Dataset.from_tensors((observations, actions)).repeat(500)
    policy.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 500)))
    policy.fit(batches, shuffle=False, verbose=0)
    assert_close(policy.act([0.0], deterministic=True), [0.6, -0.3], 0.02)
    assert_close(np.sort(policy.distribution(observations).choice.probs()[0]), [0.3, 0.7], 0.02)


@pytest.mark.slow
def test_fit_scores_actions_on_a_bound_by_the_outermost_bins():
    policy = policy_of(tpd.BinnedHead(1, 1000, 0.1, 0.7, project=False), 1000)
    policy.compile("adam")
    logits = np.zeros([4, 1000], np.float32)
    logits[:, [0, -1]] = np.log(499)  # The outermost bins have a quarter of the mass each.
    actions = np.array([[0.1], [0.7], [0.7000001], [0.1]])
    metrics = policy.evaluate(logits, actions, return_dict=True, verbose=0)
    assert_close(metrics["log_prob"], np.log(0.25))
    assert metrics["forbidden_share"] == 0
    assert "accuracy" not in metrics
    assert_close(policy.log_prob(logits[:2], actions[:2]), np.log([0.25, 0.25]))
    with pytest.raises(ValueError, match="give `sample_weight`"):
        policy.fit(logits, actions, class_weight={0: 2.0}, verbose=0)
