"""Runs share programs only where they compute the same, and use XLA only where it works."""

import contextlib
import ctypes
import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_policy_dists as tpd
from tests.training.demonstrations.writers import write_minari
from tests.training.toy_tasks import Aim, Guess, config, saved, sequential
from tf_policy_dists.training.gradients import compilation
from tf_policy_dists.training.gradients.compilation import XLA_MIN_ROWS, compiled


def repeated(variable, operation, factor, jit_compile):
    """Applies `operation` to the variable and x * factor, three times, inside a loop's body."""

    def body(index, x):
        variable.assign(operation(variable, x * factor))
        return index + 1, x

    def function(steps):
        tf.while_loop(lambda index, _: index < 3, body, (0, steps["x"]))
        return {"value": variable + 0, "absent": steps["absent"]}

    return compiled(function, in_xla=jit_compile)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_each_function_keeps_its_own_variables_operations_and_constants(jit_compile):
    cases = [
        (1.0, tf.add, 1.0, 1 + 3 * 2),
        (5.0, tf.add, 1.0, 5 + 3 * 2),
        (1.0, tf.add, 2.0, 1 + 3 * 4),
        (1.0, tf.multiply, 1.0, 2**3),
        (1.0, tf.subtract, 1.0, 1 - 3 * 2),
        (1.0, lambda a, b: b - a, 1.0, 1),
    ]
    variables = [tf.Variable(start) for start, *_ in cases]
    for variable, (_, operation, factor, expected) in zip(variables, cases, strict=True):
        program = repeated(variable, operation, factor, jit_compile)
        result = program({"x": tf.constant(2.0), "absent": None})
        assert result == {"value": expected, "absent": None}
    assert [variable.numpy() for variable in variables] == [case[-1] for case in cases]


def test_the_same_operations_on_a_variable_of_another_shape_see_that_shape():
    def shape_of(variable):
        # Unlike tf.shape, the raw op isn't replaced by a constant when it is traced.
        return compiled(lambda: tf.raw_ops.Shape(input=variable + 1), in_xla=True)()

    for size in (2, 3):
        assert shape_of(tf.Variable(tf.zeros(size))).numpy().tolist() == [size]


def test_without_xla_a_sum_keeps_its_order_whichever_term_is_free():
    def total(x, y, z):
        # Only the third term isn't needed elsewhere, so TensorFlow's AddN would start from it.
        return tf.add_n([x, y, z * z, y - y])

    def in_a_loop(*terms):
        step = lambda index, _: (index + 1, total(*terms))  # noqa: E731
        return tf.while_loop(lambda index, _: index < 2, step, (0, terms[0]))[1]

    terms = [tf.constant([value] * 8) for value in (1e8, -1e8, 1.0)]
    for function in (total, in_a_loop):
        assert compiled(function, in_xla=False)(*terms).numpy().tolist() == [1] * 8


def test_a_function_is_traced_once_for_each_shape_and_may_call_python():
    shapes = []

    def doubled(x):
        shapes.append(x.shape)
        return tf.numpy_function(lambda array: 2 * array, [x], tf.float64)

    program = compiled(doubled, in_xla=False)
    for size in (1, 2, 1, 2):
        assert program(np.ones(size)).numpy().tolist() == [2] * size
        gc.collect()
    assert shapes == [(1,), (2,)]


def megabytes_allocated():
    """What malloc has handed out. Unlike the resident size, it doesn't vary with fragmentation."""
    try:
        mallinfo = ctypes.CDLL("libc.so.6").mallinfo2
    except (OSError, AttributeError):
        pytest.skip("needs glibc 2.33")

    class Statistics(ctypes.Structure):
        _fields_ = [("values", ctypes.c_size_t * 10)]

    mallinfo.restype = Statistics
    gc.collect()
    values = mallinfo().values
    mapped, in_heap = values[4], values[7]
    return (mapped + in_heap) / 2**20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "task", "other", "jit_compile"),
    [("ppo", Guess, {}, True), ("sac", Aim, {"tau": 1}, True), ("sac", Aim, {"tau": 1}, False)],
)
def test_a_further_run_keeps_little_memory_and_repeats_a_seed(
    train, trainer, task, other, jit_compile
):
    keys = {"max_steps": 128, "jit_compile": jit_compile}
    settings = config(trainer, **keys)
    train(task, settings, run_id="first")
    before = megabytes_allocated()
    train(task, settings, run_id="again")
    train(task, config(trainer, gamma=0.9, hyper=other, **keys), run_id="other", seed=1)
    assert (megabytes_allocated() - before) / 2 < 10
    np.testing.assert_equal(saved("results/again")[1], saved("results/first")[1])


@pytest.mark.slow
@pytest.mark.parametrize(("max_steps", "in_xla"), [(62_000, False), (62_500, True)])
def test_only_a_run_that_learns_from_250_000_rows_is_compiled(
    train, monkeypatch, max_steps, in_xla
):
    class Probe(keras.Layer):
        def call(self, x):
            return through_text(x)

        def compute_output_shape(self, shape):
            return shape

    class StopAfterAnUpdate(tpd.Callback):
        def on_update(self, run, metrics):
            run.stop()

    monkeypatch.setattr(compilation, "XLA_MIN_ROWS", XLA_MIN_ROWS)
    model = sequential(1, Probe(), tpd.MultiCategoricalHead([2]))
    settings = config(hyper={"num_epoch": 4}, max_steps=max_steps)
    refusal = pytest.raises(ValueError, match=r"XLA can't compile.*`jit_compile: false`.*AsString")
    with refusal if in_xla else contextlib.nullcontext():
        train(Guess, settings, model=model, callbacks=[StopAfterAnUpdate()])


def through_text(x):
    """`x`, by way of ops that XLA lacks."""
    return x + tf.stop_gradient(tf.strings.to_number(tf.strings.as_string(x)) - x)


class TextLayer(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_jit = False

    def call(self, x):
        return through_text(x)


class Holder(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.parts = {"inner": [TextLayer()]}

    def call(self, x):
        return self.parts["inner"][0](x)


class TextHead(tpd.MultiCategoricalHead):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.supports_jit = False

    def make_distribution(self, params, action_mask):
        return super().make_distribution(through_text(params), action_mask)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "part"), [("ppo", "model"), ("sac", "head"), ("poca", "model")]
)
def test_a_layer_that_xla_cannot_compile_trains_clones_and_is_evaluated(train, trainer, part):
    custom = (
        TextHead([2]) if part == "head" else sequential(1, Holder(), tpd.MultiCategoricalHead([2]))
    )
    demos = write_minari(".", Guess(), lambda env: (1 + env.sign) // 2)
    settings = config(
        trainer,
        max_steps=256,
        behavioral_cloning={"demo_path": demos, "batch_size": 8, "strength": 10},
        evaluation={"interval": 256, "episodes": 8},
    )
    train(Guess, settings, **{part: custom})
    assert saved("results/Guess", "best")[0]["mean_return"] == 1


class CallsPython(keras.Layer):
    def call(self, x):
        return tf.ensure_shape(tf.numpy_function(np.negative, [x], tf.float32), x.shape)


class Noisy(keras.Layer):
    def call(self, x):
        return x + tf.random.normal(tf.shape(x))


@pytest.mark.slow
@pytest.mark.parametrize("layer", [CallsPython, Noisy])
def test_a_policy_with_an_op_that_is_unfit_for_xla_trains_and_repeats(train, layer):
    def weights(run_id):
        keras.utils.set_random_seed(0)
        model = sequential(1, layer(), tpd.MultiCategoricalHead([2]))
        return train(Guess, config(max_steps=128), model=model, run_id=run_id).model.get_weights()

    np.testing.assert_equal(weights("first"), weights("again"))


@pytest.mark.slow
def test_a_float64_layer_trains_with_clipped_gradients(train):
    layer = keras.layers.Dense(2, kernel_initializer="zeros", dtype="float64")
    model = sequential(1, layer, tpd.MultiCategoricalHead([2]))
    settings = config(hyper={"max_gradient_norm": 0.1}, max_steps=128, jit_compile=False)
    train(Guess, settings, model=model)
    assert layer.kernel.numpy().all()
