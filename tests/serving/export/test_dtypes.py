"""No value changes on its way into or out of a model, live or in any format."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import stats

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.serving import models

pytestmark = pytest.mark.slow

# For each dtype, a number near which the next narrower dtype would round or wrap.
ORIGINS = {
    "float64": 1.7e9,
    "int64": 2**60,
    "uint64": 2**64 - 100,
    "uint32": 2**32 - 100,
    "uint8": 200,
    "float16": 1000,
    "bfloat16": 128,
}


def around_origin(dtype):
    return np.array(ORIGINS[dtype], dtype) + np.array([10, 50], dtype)


class Echo(keras.Model):
    """Returns each input, and how far it lies from its origin."""

    def __init__(self):
        super().__init__(autocast=False)
        self.head = tpd.BernoulliHead(1)

    def call(self, inputs):
        offsets = {
            dtype: tf.cast(x - tf.constant(np.array(ORIGINS[dtype], dtype)), tf.float32)
            for dtype, x in inputs.items()
        }
        return self.head(offsets["int64"]) | {"offset": offsets, "echo": inputs}


def echo(dtypes, is_functional=True):
    inputs = {dtype: keras.Input((2,), dtype=dtype, name=dtype) for dtype in dtypes}
    if not is_functional:
        return tpd.PolicyModel(Echo(), input_signature=inputs)
    return keras.Model(inputs, Echo()(inputs))


def loaded(model, path):
    models.EXPORTERS.get(path.suffix, keras.saving.save_model)(model, path)
    return tpd.load_policy(path)


@pytest.mark.parametrize(
    ("suffix", "dtypes", "is_functional"),
    [
        ("", list(ORIGINS), False),
        (".onnx", ["float64", "int64", "uint64", "uint32"], True),
        (".tflite", ["int64"], True),
    ],
)
def test_every_dtype_keeps_its_values_in_and_out(tmp_path, suffix, dtypes, is_functional):
    policy = loaded(echo(dtypes, is_functional), tmp_path / f"policy{suffix}")
    outputs = policy.run({dtype: around_origin(dtype) for dtype in dtypes})
    for dtype in dtypes:
        assert outputs[f"offset/{dtype}"].tolist() == [10, 50], dtype
        assert outputs[f"echo/{dtype}"].tolist() == around_origin(dtype).tolist(), dtype


def test_litert_refuses_to_compute_in_float64_and_takes_it_for_a_float32_layer(tmp_path):
    with pytest.raises(ValueError, match=r"LiteRT lacks tf\.Sub.*float64.*float32 model"):
        tpd.export_litert(echo(["int64", "float64"]), tmp_path / "policy.tflite")
    x = keras.Input((2,), dtype="float64")
    model = keras.Model(x, tpd.DeterministicHead(2, project=False)(x))
    assert_close(loaded(model, tmp_path / "policy.tflite").run([0.5, 2])["params"], [0.5, 2])


class Clock(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.head = tpd.MultiCategoricalHead([2], project=False)

    def call(self, x):
        return self.head(tf.cast(x - 1_700_000_000, tf.float32))


@pytest.mark.parametrize("options", [{"autocast": False}, {"dtype": "float64"}])
@pytest.mark.parametrize("is_called_through_the_wrapper", [True, False])
def test_an_undeclared_float64_input_stays_float64(options, is_called_through_the_wrapper):
    policy, times = tpd.PolicyModel(Clock(**options)), 1.7e9 + np.array([[10, 50]])
    (policy if is_called_through_the_wrapper else policy.model)(times)
    assert_close(policy.log_prob(times, [0]), [-40])


def test_a_float64_model_keeps_float64_after_a_first_batch_of_float32():
    policy = tpd.PolicyModel(Clock(dtype="float64"))
    policy(np.zeros((1, 2), np.float32))
    assert_close(policy.log_prob(1.7e9 + np.array([10, 50]), [0]), -40)


def test_a_model_without_autocast_may_need_float32():
    class Scaled(Clock):
        def call(self, x):
            return self.head(x * tf.constant(2.0))

    model = Scaled(autocast=False)
    model(np.zeros((1, 2), np.float32))
    assert_close(tpd.PolicyModel(model).log_prob(np.array([5.0, 25.0]), [0]), -40)


@pytest.mark.parametrize("is_exported", [False, True])
def test_an_undeclared_integer_input_is_not_rounded(tmp_path, is_exported):
    model, times = Clock(), 1_700_000_000 + np.array([[10, 50]])
    model(times)
    policy = tpd.PolicyModel(model)
    policy = loaded(policy, tmp_path / "policy") if is_exported else policy
    with pytest.raises(ValueError, match=r'would round.*dtype="int64"'):
        policy.act(times)


OUTSIDE = {"uint8": 256, "int8": -129, "uint32": -1, "float16": 1e5}
MASK_DTYPES = ("int8", "uint8", "int64", "float16", "float64")


def narrow_inputs():
    """An observation in each dtype of `OUTSIDE`, and a branch for each dtype of a mask."""
    inputs = {dtype: keras.Input((1,), dtype=dtype, name=dtype) for dtype in OUTSIDE}
    masks = {f"mask_{x}": keras.Input((2,), dtype=x, name=f"mask_{x}") for x in MASK_DTYPES}
    features = keras.ops.concatenate([keras.ops.cast(x, "float32") for x in inputs.values()], -1)
    head = tpd.MultiCategoricalHead([2] * len(masks))
    return keras.Model(
        inputs | masks, head(keras.ops.tanh(features), action_mask=[*masks.values()])
    )


@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
def test_a_number_outside_the_models_dtype_is_refused_or_invalid(exports, suffix):
    policy, path = exports(narrow_inputs).load(suffix), exports(narrow_inputs).path(suffix)
    for dtype, value in OUTSIDE.items():
        with pytest.raises(ValueError, match=f"numbers that fit {dtype}"):
            policy.act(dict.fromkeys(OUTSIDE, 0) | {dtype: value}, np.ones(10))
    request = {dtype: x * np.eye(5)[:, [row]] for row, (dtype, x) in enumerate(OUTSIDE.items())}
    request |= {f"mask_{dtype}": np.ones((5, 2)) for dtype in MASK_DTYPES}
    entries = policy.description["inputs"]
    request = {name: array.astype(entries[name]["dtype"]) for name, array in request.items()}
    assert models.greedy_in_stock_runtime(path, request)["valid"].tolist() == [False] * 4 + [True]


@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
def test_mask_inputs_may_have_any_dtype(exports, suffix):
    observation, mask = dict.fromkeys(OUTSIDE, np.zeros((20, 1))), np.eye(2)[[1, 0, 1, 1, 0]]
    actions = exports(narrow_inputs).load(suffix).act(observation, mask.ravel())
    assert actions.tolist() == [[1, 0, 1, 1, 0]] * 20


def test_a_float64_action_is_drawn_and_scored_in_float64():
    x, space = keras.Input((1,)), spaces.Box(1.7e9, 1.7e9 + 100, (1,), np.float64)
    policy = tpd.PolicyModel(keras.Model(x, tpd.head_for_space(space, "uniform")(x)))
    assert len(np.unique(policy.act(np.zeros((20, 1))))) == 20
    scores = policy.log_prob(np.zeros((2, 1)), [[1.7e9 + 99], [1.7e9 - 1]])
    assert_close(scores, [-np.log(100), -1e30])


def test_a_server_doesnt_wrap_a_given_action_into_a_narrow_space(tmp_path):
    x = keras.Input((1,), name="x")
    model = keras.Model(x, tpd.head_for_space(spaces.Box(0, 3, (1,), np.uint8))(x))
    evaluate = tf.saved_model.load(tpd.export_saved_model(model, tmp_path)).signatures["evaluate"]
    reply = evaluate(x=tf.zeros((2, 1)), given_action=tf.constant([[1], [257]]))
    assert_close(reply["total_log_probs"][:, 0], [-np.log(4), -1e30])


def test_float64_beta_and_dirichlet_actions_keep_their_precision_in_onnx(tmp_path):
    x = keras.Input((2,), dtype="float64")
    options = {"project": False, "dtype": "float64", "min_concentration": 0.5}
    heads = {
        "beta": tpd.BetaHead(1, low=1e8, high=1e8 + 1, **options),
        "shares": tpd.DirichletHead(2, **options),
    }
    model = keras.Model(x, {name: head(x) for name, head in heads.items()})
    drawn = loaded(model, tmp_path / "policy.onnx").run(np.tile([1.0, 3.0], (5000, 1)))
    for name, values in (
        ("beta", drawn["beta/sample"][:, 0] - 1e8),
        ("shares", drawn["shares/sample"][:, 0]),
    ):
        law = stats.beta(*(np.logaddexp(0, [1, 3]) + 0.5))
        assert stats.kstest(values, law.cdf).pvalue > models.SMALLEST_P_VALUE
        assert_close(drawn[f"{name}/total_log_probs"][:, 0], law.logpdf(values), 1e-4)
    assert np.abs(drawn["shares/sample"].sum(1) - 1).max() < 1e-14


def test_litert_names_a_float64_head_and_the_remedy(tmp_path):
    model = keras.Sequential([keras.Input((2,)), tpd.BetaHead(1, dtype="float64")])
    with pytest.raises(ValueError, match=r"^BetaHead.* float64.* float32.*export_onnx"):
        tpd.export_litert(model, tmp_path / "policy.tflite")
