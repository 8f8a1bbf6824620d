"""An export adjusts a copy of the model's layers, and never the layers themselves."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_policy_dists as tpd

STEPS = np.random.default_rng(0).normal(size=(3, 2, 3)).astype(np.float32)
LIVELY = {"kernel_initializer": "glorot_uniform"}


class Memory(keras.layers.Layer):
    """Has no `get_config`, and holds its recurrent layer in a dict and through a bound method."""

    def __init__(self, force_training=False):
        super().__init__()
        self.parts = {"rnn": keras.layers.SimpleRNN(2, dropout=0.2)}
        self.force_training, self.scale, self.step = force_training, 1.0, self._step

    def _step(self, x):
        return self.parts["rnn"](x, training=self.force_training)

    def call(self, x):
        return self.scale * self.step(x)


class Watcher(keras.layers.Layer):
    """Can't be rebuilt, since its argument is a function."""

    def __init__(self, watch, inner=None):
        super().__init__()
        self.watch, self.inner = watch, inner

    def call(self, x):
        self.watch()
        return x if self.inner is None else self.inner(x)


def behind(*layers):
    return keras.Sequential([keras.Input((2, 3)), *layers, tpd.GaussianHead(1, **LIVELY)])


def assert_converts(model, folder, **options):
    policy = tpd.load_policy(tpd.export_litert(model, folder / "policy.tflite", **options))
    actual, expected = policy.run(STEPS), keras.tree.flatten_with_path(model(STEPS))
    params = [value for path, value in expected if path[-1] == "params"]
    exported = [value for name, value in actual.items() if name.endswith("params")]
    np.testing.assert_allclose(exported, params, atol=1e-5)


@pytest.mark.slow
def test_the_model_is_unchanged_even_while_it_is_being_converted(tmp_path):
    gru, seen = keras.layers.GRU(2, dropout=0.2, dtype="mixed_bfloat16"), []
    watcher = Watcher(lambda: seen.append((gru.unroll, gru.cell.dropout, gru.cell.compute_dtype)))
    halve = keras.layers.Lambda(lambda x: keras.ops.divide(x, 2), dtype="mixed_bfloat16")
    model = behind(gru, halve, watcher)
    seen.clear()
    tpd.export_litert(model, tmp_path / "policy.tflite")
    assert set(seen) == {(False, 0.2, "bfloat16")}


@pytest.mark.slow
def test_a_subclassed_model_is_rebuilt_with_its_weights_and_the_names_of_its_heads(tmp_path):
    class Agent(keras.Model):
        def __init__(self):
            super().__init__()
            self.memory = Memory()
            self.heads = [tpd.GaussianHead(1, **LIVELY), tpd.GaussianHead(1, **LIVELY)]

        def call(self, x):
            features = self.memory(x)
            return [head(features) for head in self.heads]

    model = Agent()
    model(STEPS)
    assert_converts(model, tmp_path, input_signature=keras.Input((2, 3)))


@pytest.mark.slow
def test_a_compiled_model_with_a_layer_that_it_calls_twice_converts(tmp_path):
    steps, shared = keras.Input((2, 3)), keras.layers.GRU(2)
    features = shared(steps) - shared(keras.layers.Masking()(steps * 2))
    model = keras.Model(steps, tpd.GaussianHead(1, **LIVELY)(features))
    model.compile("adam", {"params": lambda wanted, params: params - wanted})
    assert_converts(model, tmp_path)


@pytest.mark.slow
def test_a_layer_that_keras_cannot_rebuild_is_refused_until_it_needs_no_change(tmp_path):
    gru = keras.layers.GRU(2, name="memory")
    model = behind(Watcher(lambda: None, gru))
    with pytest.raises(ValueError, match=r"`get_config`.* give 'memory' unroll=True"):
        tpd.export_litert(model, tmp_path / "policy.tflite")
    gru.unroll = True
    assert_converts(model, tmp_path)


@pytest.mark.slow
def test_a_rebuilt_normalization_keeps_the_statistics_that_it_was_adapted_to(tmp_path):
    normalization = keras.layers.Normalization(dtype="mixed_bfloat16")
    normalization.adapt(np.float32([[6], [10]]))
    head = tpd.DeterministicHead(1, project=False)
    model = keras.Sequential([keras.Input((1,)), normalization, head])
    assert tpd.load_policy(tpd.export_onnx(model, tmp_path / "policy.onnx")).act([9]) == [0.5]


@pytest.mark.slow
def test_an_op_for_which_keras_asks_for_xla_is_exported_without_it(tmp_path):
    pooled = behind(keras.layers.GlobalAveragePooling1D(dtype="mixed_float16"))
    exported = tpd.load_policy(tpd.export_saved_model(pooled, tmp_path / "pooled"))
    np.testing.assert_allclose(exported.run(STEPS)["params"], pooled(STEPS)["params"], atol=2e-3)


@pytest.mark.parametrize("difference", ["wiring", "order of weights"])
def test_a_copy_with_the_same_ops_and_weights_in_other_places_is_refused(difference, tmp_path):
    class Pair(keras.layers.Layer):
        def __init__(self, names=("a", "b"), **kwargs):
            super().__init__(**kwargs)
            self.parts = {name: keras.layers.SimpleRNN(2, dropout=0.2) for name in names}
            self.order = ("a", "b")

        def call(self, x):
            first, second = (self.parts[name](x) for name in self.order)
            return first - second

        def get_config(self):
            return {**super().get_config(), "names": sorted(self.parts)}

    pair = Pair(("b", "a") if difference == "order of weights" else ("a", "b"))
    if difference == "wiring":
        pair.order = ("b", "a")
    with pytest.raises(ValueError, match="computes something else"):
        tpd.export_saved_model(behind(pair), tmp_path)


@pytest.mark.slow
def test_a_rebuilt_layer_keeps_an_unregistered_function_and_is_freed_afterwards(tmp_path):
    def count_of_layers():
        gc.collect()
        return sum(isinstance(x, keras.layers.SimpleRNN) for x in gc.get_objects())

    steps = keras.Input((2, 3))
    features = 1 + keras.layers.SimpleRNN(2, lambda x: x * keras.ops.sigmoid(x))(steps)
    model, before = keras.Model(steps, tpd.GaussianHead(1, **LIVELY)(features)), count_of_layers()
    assert_converts(model, tmp_path)
    assert count_of_layers() <= before


@pytest.mark.slow
def test_layers_that_are_called_by_keyword_or_twice_or_hold_functions_convert(tmp_path):
    def ones(shape, dtype=None):
        return keras.ops.ones(shape, dtype)

    steps, relu = keras.Input((2, 3)), keras.layers.ReLU()
    attended = keras.layers.MultiHeadAttention(1, 2)(query=steps, value=steps)
    each_step = keras.layers.TimeDistributed(keras.layers.Dense(2), dtype="mixed_bfloat16")
    memory = keras.layers.RNN(keras.layers.SimpleRNNCell(2, kernel_initializer=ones))
    features = keras.Sequential([memory, relu, keras.layers.Dense(2), relu])(attended)
    outputs = tpd.GaussianHead(1, **LIVELY)(features) | {"other": each_step(steps)}
    assert_converts(keras.Model(steps, outputs), tmp_path)


def test_a_users_head_whose_copy_would_have_another_greedy_action_is_refused(tmp_path):
    class Shifted(tpd.Gaussian):
        def deterministic_draw(self):
            return self.score(self.mu + self.shift)

    class ShiftedHead(tpd.GaussianHead):
        shift = 0.0

        def make_distribution(self, params, action_mask):
            distribution = Shifted.from_params(params)
            distribution.shift = self.shift
            return distribution

    head = ShiftedHead(1, dtype="mixed_bfloat16")
    head.shift = 1.0
    with pytest.raises(ValueError, match="computes something else"):
        tpd.export_onnx(keras.Sequential([keras.Input((2,)), head]), tmp_path / "policy.onnx")


def test_a_copy_that_would_compute_something_else_is_refused(tmp_path):
    memory = Memory()
    memory.scale = 2.0
    with pytest.raises(ValueError, match="computes something else"):
        tpd.export_saved_model(behind(memory), tmp_path)


@pytest.mark.slow
def test_recurrent_dropout_that_is_forced_on_is_refused_and_not_dropped(tmp_path):
    with pytest.raises(ValueError, match="changes a variable"):
        tpd.export_saved_model(behind(Memory(force_training=True)), tmp_path)


def test_acting_follows_the_weights_of_a_layer_that_an_export_would_copy():
    layer = keras.layers.SimpleRNN(1, None, dropout=0.2, kernel_initializer="zeros")
    head = tpd.DeterministicHead(1, project=False)
    policy = tpd.PolicyModel(keras.Sequential([keras.Input((1, 3)), layer, head]))
    for bias in (0.0, 0.5):
        layer.cell.bias.assign([bias])
        assert policy.act(np.ones((1, 3))) == [bias]


@pytest.mark.slow
def test_a_users_channels_first_convolution_keeps_its_axes(tmp_path):
    class Centered(keras.layers.Conv2D):
        def call(self, x):
            y = super().call(x)
            return y - keras.ops.mean(y, axis=1, keepdims=True)

    # Each of the two filters doubles its own channel, so the result is the channels' difference.
    layer = Centered(2, 1, data_format="channels_first")
    head = tpd.DeterministicHead(4, project=False)
    model = keras.Sequential([keras.Input((2, 1, 2)), layer, keras.layers.Flatten(), head])
    layer.kernel.assign(2 * np.eye(2)[None, None])
    image, expected = [[[1, 2]], [[4, 7]]], [-3, -5, 3, 5]
    try:
        action = tpd.PolicyModel(model).act(image)
    except tf.errors.OpError as error:  # Before Keras used XLA for it, only some CPUs could.
        pytest.skip(error.message)
    np.testing.assert_allclose(action, expected)
    try:
        version = tpd.export_saved_model(model, tmp_path)
    except ValueError as error:
        refusal = str(error)
    else:  # Only some CPUs convolve channels first without XLA.
        np.testing.assert_allclose(tpd.load_policy(version).act(image), expected)
        return
    assert "runs only under XLA" in refusal
    assert not list(tmp_path.iterdir())
