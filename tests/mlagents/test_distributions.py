"""The drop-in classes, in TensorFlow 1 graphs and on Keras tensors."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

from tests import golden
from tests.checks import assert_close, assert_follows, assert_frequencies
from tests.mlagents import old_checkpoints
from tf_policy_dists.mlagents import (
    DiscreteOutputDistribution,
    GaussianDistribution,
    MultiCategoricalDistribution,
    OutputDistribution,
)

v1 = tf.compat.v1
PROPERTIES = ["sample", "log_probs", "total_log_probs", "entropy"]
CATEGORICAL_FILES = ["categorical_unmasked", "categorical_masked"]


def tensors(dist):
    names = PROPERTIES + ["sample_onehot"] * isinstance(dist, DiscreteOutputDistribution)
    return {name: getattr(dist, name) for name in names}


def build(data, make_input):
    inputs = [make_input(value.shape[1]) for value in data["inputs"].values()]
    if len(inputs) == 1:
        return inputs, GaussianDistribution(*inputs, **data["config"])
    return inputs, MultiCategoricalDistribution(inputs[0], data["config"]["act_size"], inputs[1])


def run_in_graph(data, repeats=1, fed_sample=None):
    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(0)
        inputs, dist = build(data, lambda width: v1.placeholder(tf.float32, [None, width]))
        variables = {variable.op.name: variable for variable in v1.global_variables()}
        assert variables.keys() == data["weights"].keys()
        session.run([variables[name].assign(value) for name, value in data["weights"].items()])
        values = [np.tile(value, [repeats, 1]) for value in data["inputs"].values()]
        feed = dict(zip(inputs, values, strict=True))
        if fed_sample is not None:
            feed[dist.sample] = fed_sample
        return session.run(tensors(dist), feed)


def run_in_keras(data, repeats=1):
    inputs, dist = build(data, lambda width: keras.Input((width,)))
    model = keras.Model(inputs, tensors(dist))
    assert {weight.path for weight in model.weights} == data["weights"].keys()
    for weight in model.weights:
        weight.assign(data["weights"][weight.path])
    values = [np.tile(value, [repeats, 1]) for value in data["inputs"].values()]
    outputs = model(values if len(values) > 1 else values[0])
    return {name: tensor.numpy() for name, tensor in outputs.items()}


each_mode = pytest.mark.parametrize("run", [run_in_graph, run_in_keras])


def assert_same_layout(out, original):
    for name, value in out.items():
        assert (value.shape[1:], value.dtype) == (original[name].shape[1:], original[name].dtype)


@each_mode
@pytest.mark.parametrize("name", ["gaussian_plain", "gaussian_log_sigma_clipped"])
def test_gaussian_has_the_original_layout_and_the_true_entropy(run, name):
    data = golden.load(name)
    out = run(data)
    assert_same_layout(out, data["outputs"])
    assert_close(out["entropy"], data["exact"]["gaussian_entropy"])
    assert_close(out["total_log_probs"], out["log_probs"].sum(1, keepdims=True))


@each_mode
@pytest.mark.parametrize("name", ["gaussian_plain", "gaussian_tanh"])
def test_gaussian_draws_and_scores_the_original_law(run, name):
    data, repeats = golden.load(name), 200
    out = run(data, repeats)
    mu, sigma = (np.tile(data["outputs"][key], [repeats, 1]) for key in ("mu", "sigma"))
    sample = out["sample"].astype(np.float64)
    raw, slope, kept = sample, 1.0, np.ones(sample.shape, bool)
    if data["config"]["tanh_squash"]:
        sample = sample.clip(-1 + 1e-9, 1 - 1e-9)
        # Nearer to the bounds, a float32 sample no longer tells its raw value.
        raw, slope, kept = np.arctanh(sample), 1 - sample**2, np.abs(sample) < 0.99
    assert_follows((raw - mu) / sigma, stats.norm.cdf)
    exact = stats.norm.logpdf(raw, mu, sigma) - np.log(slope)
    assert_close(out["log_probs"][kept], exact[kept])


@each_mode
def test_a_tiny_sigma_keeps_the_spread_of_the_log_probs(run):
    data, repeats = golden.load("gaussian_tiny_sigma"), 100
    log_sigma = np.tile(data["outputs"]["log_sigma"], [repeats, 1]).astype(np.float64)
    squared_noise = -2 * (run(data, repeats)["log_probs"] + log_sigma) - np.log(2 * np.pi)
    assert_follows(squared_noise, stats.chi2(1).cdf)


@pytest.mark.parametrize("name", ["gaussian_plain", "gaussian_tanh", *CATEGORICAL_FILES])
def test_a_fed_sample_is_scored_as_the_original_scored_it(name):
    data = golden.load(name)
    original = data["outputs"]
    out = run_in_graph(data, fed_sample=original["sample"])
    assert_close(out["total_log_probs"], original["total_log_probs"], 5e-4)
    if "sample_onehot" in out:
        np.testing.assert_array_equal(out["sample_onehot"], original["sample_onehot"])


@each_mode
@pytest.mark.parametrize("name", CATEGORICAL_FILES)
def test_categorical_matches_the_original(run, name):
    data, repeats = golden.load(name), 500
    out, original = run(data, repeats), data["outputs"]
    allowed = data["inputs"]["action_masks"] > 0
    assert_same_layout(out, original)
    assert_close(out["log_probs"][:8][allowed], original["log_probs"][allowed], 5e-4)
    assert not np.exp(out["log_probs"][:8][~allowed]).any()
    assert_close(out["entropy"][:8], original["entropy"], 5e-5)
    chosen = (out["sample_onehot"] * out["log_probs"]).sum(1, keepdims=True)
    assert_close(out["total_log_probs"], chosen)
    assert_frequencies(out["sample"][::8, 2], data["exact"]["probs"][0, 5:])


@each_mode
def test_a_wholly_masked_branch_stays_finite_and_in_range(run):
    data = golden.load("categorical_branch_fully_masked")
    out = run(data)
    assert all(np.isfinite(value).all() for value in out.values())
    assert (out["sample"] < data["config"]["act_size"]).all()


@pytest.mark.parametrize("name", old_checkpoints.NAMES)
def test_a_saver_restores_an_old_checkpoint_into_the_graph(name):
    original = old_checkpoints.expected(name)
    with tf.Graph().as_default(), v1.Session() as session:
        hidden = tf.constant(original["hidden"])
        with v1.variable_scope("policy"):
            if name == "discrete_ppo":
                dist = MultiCategoricalDistribution(hidden, [3, 2, 4], original["action_masks"])
            else:
                dist = GaussianDistribution(hidden, [2], tanh_squash=name == "continuous_sac")
        v1.train.Saver().restore(session, str(old_checkpoints.FOLDER / name / "model-60.ckpt"))
        sample = original.get("sample", original["action"])
        total = session.run(dist.total_log_probs, {dist.sample: sample})
    assert_close(total, original["total_log_probs"], 5e-4)


@pytest.mark.parametrize("kind", ["fed", "score function", "pathwise", "cloning", "discrete"])
def test_a_v1_optimiser_moves_the_policy_to_the_best_action(kind):
    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(0)
        hidden, advantage = tf.ones([256, 1]), v1.placeholder(tf.float32, [None, 1])
        if kind == "discrete":
            dist = MultiCategoricalDistribution(hidden, [3], tf.ones([256, 3]))
        else:
            dist = GaussianDistribution(hidden, [1], reparameterize=kind == "pathwise")
        cost = tf.square(tf.cast(dist.sample, tf.float32) - 2)
        if kind in ("fed", "discrete"):
            loss = -advantage * dist.total_log_probs
        elif kind == "score function":
            loss = tf.stop_gradient(cost - tf.reduce_mean(cost)) * dist.total_log_probs
        else:
            loss = cost
        update = v1.train.AdamOptimizer(0.03).minimize(tf.reduce_mean(loss))
        session.run(v1.global_variables_initializer())
        for _ in range(200):
            sample, costs = session.run([dist.sample, cost])
            is_fed = kind in ("fed", "discrete")
            session.run(
                update, {dist.sample: sample, advantage: costs.mean() - costs} if is_fed else {}
            )
    assert costs.mean() < 0.2


@pytest.mark.parametrize("reparameterize", [False, True])
def test_reparameterize_chooses_the_gradient_of_the_log_prob(reparameterize):
    with tf.Graph().as_default(), v1.Session() as session:
        dist = GaussianDistribution(tf.zeros([1, 2]), [3], reparameterize, tanh_squash=True)
        (bias,) = v1.global_variables("mu/bias")
        session.run(v1.global_variables_initializer())
        sample, (slope,) = session.run([dist.sample, tf.gradients(dist.total_log_probs, bias)])
    # With mu = 0 and sigma = 1, the score is the noise, and the pathwise slope is the squash's.
    assert_close(slope, 2 * sample[0] if reparameterize else np.arctanh(sample[0]))


def test_a_free_sigma_and_the_initial_weights_are_the_originals():
    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(0)
        dist = GaussianDistribution(tf.zeros([2, 400]), [3, 9], condition_sigma=False)
        session.run(v1.global_variables_initializer())
        weights = session.run({each.op.name: each for each in v1.global_variables()})
        entropy = session.run(dist.entropy)
    assert weights.keys() == {"mu/kernel", "mu/bias", "log_std"}
    assert weights["log_std"].tolist() == weights["mu/bias"].tolist() == [0, 0, 0]
    law = stats.truncnorm(-2, 2)
    assert_follows(weights["mu/kernel"] / np.sqrt(0.01 / 400) * law.std(), law.cdf)
    assert_close(entropy, [3 * stats.norm.entropy()] * 2)


def test_a_second_gaussian_needs_a_scope_of_its_own():
    with tf.Graph().as_default():
        GaussianDistribution(tf.zeros([1, 2]), [2])
        with v1.variable_scope("other"):
            GaussianDistribution(tf.zeros([1, 2]), [2])
        with pytest.raises(ValueError, match="log_std/kernel already exists"):
            GaussianDistribution(tf.zeros([1, 2]), [2])


def test_a_keras_model_with_several_heads_survives_a_file(tmp_path):
    hidden = keras.Input((4,))
    dists = [
        GaussianDistribution(hidden, [2]),
        GaussianDistribution(hidden, [1], condition_sigma=False),
        MultiCategoricalDistribution(hidden, [3, 2], None),
    ]
    model = keras.Model(hidden, [dist.entropy for dist in dists])
    model.save(tmp_path / "model.keras")
    x = np.random.default_rng(0).normal(scale=9, size=(3, 4))
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(x), model(x), 0)


def test_eager_tensors_give_values():
    dist = MultiCategoricalDistribution(np.zeros((1, 4), np.float32), [3], [[1, 0, 1]])
    assert isinstance(dist, OutputDistribution)
    assert_close(np.exp(dist.log_probs), special.softmax([[0, -np.inf, 0]]))


@pytest.mark.parametrize("abstract", [OutputDistribution, DiscreteOutputDistribution])
def test_the_bases_are_abstract(abstract):
    with pytest.raises(TypeError, match="total_log_probs"):
        abstract()


@pytest.mark.parametrize(
    ("shape", "arguments", "error", "message"),
    [
        ([None, 4], [2], TypeError, r"`act_size` must be a list"),
        ([None, 4], [[]], ValueError, "at least one size"),
        ([None, 4], [[0]], ValueError, r"act_size\[0\]"),
        ([None, None], [[2]], ValueError, "known width"),
        (None, [[2]], ValueError, "last hidden layer"),
        ([None, 4], [[2], False, False, True], TypeError, "pass it by keyword"),
        ([None, 4], [[2], False, False, 2, -20], ValueError, "swapped"),
    ],
)
def test_bad_arguments_are_refused(shape, arguments, error, message):
    with tf.Graph().as_default(), pytest.raises(error, match=message):
        GaussianDistribution(v1.placeholder(tf.float32, shape), *arguments)
