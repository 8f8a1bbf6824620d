import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import tf_policy_dists as tpd
from tests.checks import assert_close, assert_follows

GOLDEN_GAMMA, MULTIPLIERS = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


class NoiseProbe(tpd.Distribution):
    """Its draw is whatever `use(noise, params)` returns."""

    def __init__(self, params, use):
        self.params, self.use = params, use

    def draw_from(self, noise, pathwise):
        return self.score(self.use(noise, self.params))

    def deterministic_draw(self):
        return self.score(self.params)

    def score(self, action):
        return tpd.Draw(action, action, tf.zeros_like(action))


def splitmix64(state, position):
    """The generator's output number `position`, in Python's integers."""
    bits = (state + position * GOLDEN_GAMMA) % 2**64
    for shift, multiplier in zip((30, 27), MULTIPLIERS, strict=True):
        bits = (bits ^ bits >> shift) * multiplier % 2**64
    return bits ^ bits >> 31


def state_before(bits):
    """The state whose first output is `bits`."""
    for shift, multiplier in zip((31, 27, 30), (*MULTIPLIERS[::-1], 1), strict=True):
        bits = (bits ^ bits >> shift ^ bits >> 2 * shift) * pow(multiplier, -1, 2**64) % 2**64
    return (bits - GOLDEN_GAMMA) % 2**64


def standard_normal(*rows):
    return tpd.Gaussian(tf.zeros([*rows, 2]), 0.0)


@pytest.mark.parametrize(("dtype", "kept"), [(tf.float32, 23), (tf.float64, 52)])
def test_uniforms_are_the_top_bits_of_splitmix64(compiled, dtype, kept):
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    published += [4593380528125082431, 16408922859458223821]
    assert [splitmix64(1234567, position) for position in range(1, 6)] == published
    # A stream starts at the hash of its seed.
    seed = tf.constant(state_before(1234567), tf.uint64)
    probe = NoiseProbe(tf.zeros([1], dtype), lambda noise, like: noise.uniform(like, 5))
    values = compiled(lambda seed: probe.sample(seed=seed))(seed).numpy().tolist()
    assert values == [((bits >> 64 - kept) + 0.5) / 2**kept for bits in published]


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
def test_extreme_bits_give_finite_symmetric_normals(compiled, dtype):
    def extremes(seeds):
        return tpd.Gaussian(tf.zeros([2, 1], dtype), 0.0).sample(seed=seeds)[:, 0]

    seeds = tf.constant([state_before(state_before(bits)) for bits in (0, 2**64 - 1)], tf.uint64)
    edge = stats.norm.ppf(2.0**-24 if dtype == tf.float32 else 2.0**-53)
    assert_close(compiled(extremes)(seeds), [edge, -edge])


def test_consecutive_seeds_and_requests_are_independent():
    def two_requests(noise, like):
        return tf.concat([noise.uniform(like, 2), noise.uniform(like, 1)], 1)

    values = NoiseProbe(tf.zeros([50_000, 1]), two_requests).sample(seed=np.arange(50_000)).numpy()
    assert_follows(values, stats.uniform.cdf)
    correlations = np.corrcoef(np.concatenate([values[:-1], values[1:]], 1).T)
    assert np.abs(correlations - np.eye(6)).max() < 4.5 / np.sqrt(50_000)


@pytest.mark.parametrize("seed", [7, -7, 2**64 + 1, [1, 2, 3], np.arange(12).reshape(3, 4)])
def test_no_two_places_share_noise(seed):
    values = standard_normal(3, 4).sample((2, 5), seed).numpy()
    assert values.shape == (2, 5, 3, 4, 2)
    assert len(np.unique(values)) == values.size
    assert np.array_equal(values, standard_normal(3, 4).sample((2, 5), seed))


def test_a_sequence_keeps_its_noise_in_any_batch():
    together = standard_normal(3, 4).sample(2, seed=[5, 6, 7])
    assert np.array_equal(together[:, 2:], standard_normal(1, 4).sample(2, seed=[7]))


def test_seeds_may_be_a_column_or_int32():
    expected = standard_normal(2).sample(seed=np.array([-5, 6], np.int64))
    assert np.array_equal(standard_normal(2).sample(seed=np.int32([[-5], [6]])), expected)


def test_a_noise_source_serves_several_draws_per_row():
    probe = NoiseProbe(
        tf.zeros([4, 1]), lambda noise, _: standard_normal(500).sample((4, 2), noise)
    )
    values = probe.sample(seed=3)
    assert values.shape == (4, 2, 500, 2)
    assert_follows(values, stats.norm.cdf)


def test_a_models_seed_reaches_a_distribution_that_is_given_none():
    class DrawsForItself(keras.layers.Layer):
        def call(self, x):
            return tpd.Gaussian(x, 0.0).sample()

    layers = [keras.Input((2,)), DrawsForItself(), tpd.DeterministicHead(2, project=False)]
    model, x = tpd.PolicyModel(keras.Sequential(layers)), tf.zeros([4, 2])
    assert np.array_equal(model(x, seed=3)["sample"], standard_normal(4).sample(seed=3))


@pytest.mark.slow
@pytest.mark.parametrize("through_heads", [False, True])
def test_global_seed_repeats_a_program_whose_draws_all_differ(compiled, through_heads):
    def program(seed):
        keras.utils.set_random_seed(seed)
        heads = [tpd.GaussianHead(2), tpd.GaussianHead(2)]

        @compiled
        def draw(x):
            if through_heads:
                return [head(x)["sample"] for head in heads]
            return [tpd.Gaussian(x, 0.0).sample() for _ in heads]

        return np.array([draw(tf.zeros([3, 2])) for _ in range(2)])

    values = program(1)
    assert len(np.unique(values)) == values.size
    assert np.array_equal(program(1), values)
    assert not np.isin(program(2), values).any()


def test_replicas_of_a_distribution_draw_apart():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    step = tf.function(lambda: strategy.run(lambda: standard_normal(3).sample()))
    first, second = strategy.experimental_local_results(step())
    assert not np.isin(first, second).any()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"seed": 1.5}, TypeError, "`seed` must be an integer"),
        ({"seed": [1, 2]}, ValueError, r"one per row of the leading shape \(3,\)"),
        ({"seed": [1]}, ValueError, "one per row"),
        ({"sample_shape": -1}, ValueError, "`sample_shape` must be at least 1"),
        ({"sample_shape": 2.0}, TypeError, "`sample_shape` must be an integer"),
        ({"sample_shape": None}, TypeError, "`sample_shape` must be an integer"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        standard_normal(3).sample(**arguments)


def test_a_sample_shape_may_be_a_constant_tensor():
    dist = standard_normal(3)
    for shape in (tf.constant(2), tf.constant([2]), [tf.constant(2)], tf.TensorShape([2])):
        np.testing.assert_array_equal(dist.sample(shape, seed=1), dist.sample(2, seed=1))
    with pytest.raises(TypeError, match="`sample_shape` must be known"):
        tf.function(lambda count: dist.sample(count))(tf.constant(2))


def test_one_seed_in_a_list_is_never_shared_by_a_batch_of_unknown_size():
    specs = [tf.TensorSpec([None, 2]), tf.TensorSpec([None], tf.int64)]
    draw = tf.function(lambda mu, seed: tpd.Gaussian(mu, 0.0).sample(seed=seed), specs)
    with pytest.raises(tf.errors.InvalidArgumentError):
        draw(tf.zeros([3, 2]), tf.constant([1], tf.int64))


class PerItem(tpd.Distribution):
    """Shows the noise of each item as its sample."""

    def __init__(self, params):
        self.params = params

    def draw_from(self, noise, pathwise):
        values = noise.for_items(self.params).uniform(self.params[..., None], 2)
        return tpd.Draw(values, values, values[..., 0])

    deterministic_draw = score = None


@pytest.mark.parametrize("sample_shape", [(), (2,)])
@pytest.mark.parametrize("seed", [3, [3, 4], [[3, 4, 5], [6, 7, 8]], [[[3]] * 3, [[4]] * 3]])
def test_an_items_noise_ignores_the_items_after_it(seed, sample_shape):
    short, long = (PerItem(tf.zeros([2, 3, n])).sample(sample_shape, seed) for n in (4, 9))
    assert np.array_equal(short, long[..., :4, :])
    if np.ndim(seed) < 3:
        assert len(np.unique(long)) == np.size(long)
