"""LiteRT and ONNX files, each run in its real runtime."""

import functools
import itertools

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from scipy import special, stats

import tf_policy_dists as tpd
from tests.serving import models

pytestmark = pytest.mark.parametrize("suffix", [".tflite", ".onnx"])

DRAWS = 20_000


def three_heads():
    """Two equal Gaussians and a categorical, whose parameters are the observation's logarithm."""
    observation, mask = keras.Input((7,), name="observation"), keras.Input((5,), name="action_mask")
    params = keras.ops.log(observation)
    outputs = {
        "left": tpd.GaussianHead(1, project=False)(params[:, :2]),
        "right": tpd.GaussianHead(1, project=False)(params[:, :2]),
        "move": tpd.MultiCategoricalHead([3, 2], project=False)(params[:, 2:], action_mask=mask),
    }
    return keras.Model([observation, mask], outputs)


def op_names(path):
    if path.suffix == ".onnx":
        model = onnx.load(path)
        onnx.checker.check_model(model, full_check=True)
        return {f"CUSTOM {n.op_type}" if n.domain else n.op_type for n in model.graph.node}
    names = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    codes = schema.ModelT.InitFromPackedBuf(path.read_bytes()).operatorCodes
    return {names[max(code.builtinCode, code.deprecatedBuiltinCode)] for code in codes}


@pytest.mark.slow
def test_only_built_in_ops_are_used(suffix, agent_export):
    assert not [name for name in op_names(agent_export(suffix)) if name.startswith("CUSTOM")]


def test_greedy_outputs_equal_the_live_models_at_any_batch_size(suffix, agent, agent_export):
    policy = tpd.load_policy(agent_export(suffix))
    for rows in (1, 33, 1, 5):
        inputs = models.agent_inputs(rows, seed=rows)
        outputs = policy.run(inputs, deterministic=True)
        live = models.live_outputs(agent, models.nested(inputs), deterministic=True)
        assert not outputs.pop("log_propensity").any()
        assert set(outputs) == set(live) - {"move/entropy", "aim/entropy"}
        models.assert_outputs_match(outputs, live)


@pytest.mark.slow
@pytest.mark.parametrize("noise_input", [False, True])
def test_samples_follow_their_distributions_and_are_independent(suffix, exports, noise_input):
    policy = exports(three_heads).load(suffix, noise_input=noise_input)
    row = np.exp([1.0, np.log(2), 30.0, 2.0, 0.0, 0.0, 1.0])
    outputs = policy.run(np.tile(row, (DRAWS, 1)), [0, 1, 1, 1, 1])
    left, right, move = (outputs[f"{head}/sample"] for head in ("left", "right", "move"))
    assert stats.kstest(left[:, 0], stats.norm(1, 2).cdf).pvalue > models.SMALLEST_P_VALUE
    np.testing.assert_allclose(outputs["left/log_probs"], stats.norm(1, 2).logpdf(left), atol=1e-4)
    assert move[:, 0].min() == 1
    # The joint law of both branches and of each Gaussian's side of its mean.
    cells = np.column_stack([move[:, 0] - 1, move[:, 1], left > 1, right > 1]) @ [8, 4, 2, 1]
    law = np.kron(np.kron(special.softmax([2.0, 0.0]), special.softmax([0.0, 1.0])), [0.25] * 4)
    assert (
        stats.chisquare(np.bincount(cells, minlength=16), DRAWS * law).pvalue
        > models.SMALLEST_P_VALUE
    )


@pytest.mark.slow
def test_supplied_noise_replaces_the_random_op_and_may_touch_its_limits(suffix, exports):
    path = exports(three_heads).path(suffix, noise_input=True)
    assert not [name for name in op_names(path) if "random" in name.lower()]
    entry = tpd.load_policy(path).description["signatures"]["serving_default"]["noise"]
    inputs = {
        "observation": np.ones((3, 7), np.float32),
        "action_mask": np.tile(np.float32([0, 1, 0, 1, 1]), (3, 1)),
        "deterministic": np.zeros(3, bool),
        "noise": np.tile(np.float32([[0], [1], [0]]), entry["shape"][1]),
    }
    outputs = models.run_in_stock_runtime(path, inputs)
    assert outputs["move/sample"][:, 0].tolist() == [1, 1, 1]
    assert all(np.isfinite(array).all() for array in outputs.values())
    assert outputs["left/sample"][0] == outputs["left/sample"][2] != outputs["left/sample"][1]


@pytest.mark.slow
def test_parameters_that_are_not_numbers_make_a_row_invalid(suffix, exports):
    observations = np.ones((3, 7))
    observations[1, 1] = observations[2, 3] = -1  # NaN from a finite input, which no check sees.
    outputs = exports(three_heads).load(suffix, noise_input=False).run(observations, np.ones(5))
    assert outputs["left/valid"].tolist() == [True, False, True]
    assert outputs["move/valid"].tolist() == [True, True, False]


def test_a_free_log_sigma_is_clipped_and_not_split_off_again(suffix, tmp_path):
    head = tpd.GaussianHead(1, condition_sigma=False, project=False)
    model = keras.Sequential([keras.Input((1,)), head])
    head.log_sigma.assign([5.0])
    path = models.EXPORTERS[suffix](model, tmp_path / f"policy{suffix}")
    assert not [name for name in op_names(path) if "split" in name.lower()]
    outputs = tpd.load_policy(path).run([[3.0], [np.inf]])
    assert outputs["valid"].tolist() == [True, False]
    expected = stats.norm(3, np.exp(2)).logpdf(outputs["sample"][0])
    np.testing.assert_allclose(outputs["total_log_probs"][0], expected, atol=1e-4)


@pytest.mark.slow
def test_an_output_named_like_an_input_works_or_is_refused_by_name(suffix, tmp_path):
    observation, memory = keras.Input((1,), name="observation"), keras.Input((1,), name="memory")
    total = observation + memory
    model = keras.Model([observation, memory], models.plain_head()(total) | {"memory": total})
    export = functools.partial(
        models.EXPORTERS[suffix], model, tmp_path / f"p{suffix}", state={"memory": "memory"}
    )
    if suffix == ".onnx":
        with pytest.raises(ValueError, match=r"both have \['memory'\].*'next_memory'"):
            export()
    else:
        policy = tpd.load_policy(export())
        assert [policy.run([2])["memory"].item() for _ in range(2)] == [2, 4]


def test_an_lstm_layer_carries_its_state(suffix, tmp_path):
    history = keras.Input((None, 3), name="observation")
    state = [keras.Input((4,)), keras.Input((4,))]
    lstm = keras.layers.LSTM(4, return_state=True)
    features, *next_state = lstm(history, initial_state=state)
    outputs = tpd.DeterministicHead(2, **models.LIVELY)(features) | {"next_state": next_state}
    model = keras.Model({"observation": history, "state": state}, outputs)
    one_step = {"observation": keras.Input((1, 3)), "state": state}
    path = models.EXPORTERS[suffix](model, tmp_path / f"lstm{suffix}", input_signature=one_step)
    assert not lstm.unroll
    policy = tpd.load_policy(path)
    steps = np.random.default_rng(0).normal(size=(2, 3, 3)).astype(np.float32)
    actions = [policy.act(steps[:, [step]], deterministic=True) for step in range(3)]
    at_once = {"observation": steps, "state": [np.zeros((2, 4), np.float32)] * 2}
    live = models.live_outputs(model, at_once, deterministic=True)
    np.testing.assert_allclose(actions[-1], live["sample"], atol=1e-4)


@pytest.mark.slow
def test_a_mixed_precision_model_is_exported_in_float32(suffix, tmp_path):
    def build(dtype):
        normalizer = keras.layers.Normalization(mean=0.5, variance=4.0, dtype=dtype)
        layers = [normalizer, keras.layers.Dense(4, dtype=dtype), tpd.GaussianHead(1, dtype=dtype)]
        return keras.Sequential([keras.Input((3,)), *layers])

    mixed, plain = build("mixed_bfloat16"), build("float32")
    plain.set_weights(mixed.get_weights())
    policy = tpd.load_policy(models.EXPORTERS[suffix](mixed, tmp_path / f"mixed{suffix}"))
    assert {layer.compute_dtype for layer in mixed.layers} == {"bfloat16"}
    observation = np.float32([[10.1, -20.2, 30.3]])
    live = models.live_outputs(plain, observation, deterministic=True)
    models.assert_outputs_match(policy.run(observation, deterministic=True), live)


class BesselHead(tpd.GaussianHead):
    def make_distribution(self, params, action_mask):
        return super().make_distribution(tf.math.bessel_i0e(params), action_mask)


@pytest.mark.slow
def test_what_cannot_convert_is_refused_by_name_and_nothing_is_written(suffix, tmp_path):
    observation = keras.Input((3,))
    heads = [models.plain_head(3), tpd.CompositeHead([BesselHead(1)], name="odd")]
    model = keras.Model(observation, [head(observation) for head in heads])
    with pytest.raises(ValueError, match=r"^CompositeHead 'odd' \(of BesselHead\) can't be"):
        models.EXPORTERS[suffix](model, tmp_path / "new" / f"p{suffix}")
    layers = [
        observation,
        keras.layers.Lambda(tf.math.bessel_i0e),
        tpd.DeterministicHead(1, name="fine"),
    ]
    with pytest.raises(ValueError, match=r"^A layer before DeterministicHead 'fine'.*BesselI0e"):
        models.EXPORTERS[suffix](keras.Sequential(layers), tmp_path / f"p{suffix}")
    assert not list(tmp_path.iterdir())


def test_a_graph_that_runs_but_scores_wrongly_is_refused(suffix, tmp_path):
    # Each trace gets another logit, so the file differs from the graph that it is compared with.
    logits = itertools.count()
    unsteady = keras.layers.Lambda(lambda x: x + next(logits), output_shape=(1,))
    model = keras.Sequential([keras.Input((1,)), unsteady, tpd.BernoulliHead(1, project=False)])
    with pytest.raises(ValueError, match="it gives 'total_log_probs' as"):
        models.EXPORTERS[suffix](model, tmp_path / f"p{suffix}")


def test_a_wrong_suffix_or_a_recurrent_layer_over_open_time_is_refused(suffix, tmp_path):
    model = keras.Sequential([keras.Input((None, 3)), keras.layers.GRU(2), tpd.GaussianHead(1)])
    with pytest.raises(ValueError, match=f"ends in {suffix}"):
        models.EXPORTERS[suffix](model, tmp_path / "policy")
    with pytest.raises(ValueError, match="input_signature"):
        models.EXPORTERS[suffix](model, tmp_path / f"policy{suffix}")
