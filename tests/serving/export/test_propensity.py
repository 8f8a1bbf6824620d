"""`log_propensity` is the log-prob that a request returned its action, in every format."""

import keras
import numpy as np
import pytest
from scipy import special, stats

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.serving.c_api import Session

ROWS = 64
OBSERVATION = np.random.default_rng(0).normal(size=(ROWS, 4)).astype(np.float32)
IS_GREEDY = np.arange(ROWS) % 3 == 0


def two_heads():
    """Three logits, then the mean of a unit normal. The model returns only the samples."""
    x = keras.Input((4,), name="x")
    move = tpd.MultiCategoricalHead([3], project=False)(x[:, :3])
    aim = tpd.GaussianHead(1, project=False)(keras.ops.pad(x[:, 3:], [[0, 0], [0, 1]]))
    return keras.Model(x, {"move": {"sample": move["sample"]}, "aim": {"sample": aim["sample"]}})


def log_prob_of(outputs):
    logits = special.log_softmax(OBSERVATION[:, :3], axis=1)
    of_move = np.take_along_axis(logits, outputs["move/sample"], axis=1)[:, 0]
    return of_move + stats.norm.logpdf(outputs["aim/sample"][:, 0], OBSERVATION[:, 3])


def assert_logs_its_propensity(policy):
    for greedy in (False, True, IS_GREEDY):
        outputs = policy.run(OBSERVATION, deterministic=greedy)
        assert outputs["log_propensity"].shape == (ROWS,)
        assert_close(outputs["log_propensity"], np.where(greedy, 0, log_prob_of(outputs)))
    assert policy.run(OBSERVATION[0], deterministic=True)["log_propensity"] == 0


def test_a_live_model_sums_its_heads_and_gives_0_when_greedy():
    assert_logs_its_propensity(tpd.PolicyModel(two_heads()))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["", ".tflite", ".onnx"])
def test_an_export_sums_its_heads_and_gives_0_when_greedy(suffix, exports):
    assert_logs_its_propensity(exports(two_heads).load(suffix))


@pytest.mark.slow
def test_each_signature_gives_it_to_a_server(exports):
    session, inputs = Session(exports(two_heads).path()), {"x": OBSERVATION}
    drawn = session.run("serving_default", inputs)
    assert_close(drawn["log_propensity"], log_prob_of(drawn))
    assert session.run("deterministic", inputs)["log_propensity"].tolist() == [0] * ROWS
    given = {f"given_action/{head}": drawn[f"{head}/sample"] for head in ("move", "aim")}
    assert_close(session.run("evaluate", inputs | given)["log_propensity"], log_prob_of(drawn))


def test_heads_with_other_leading_axes_and_precisions_sum_to_one_number_for_each_row():
    x = keras.Input((None, 2))
    by_step = tpd.MultiCategoricalHead([2], project=False)(x)
    once = tpd.MultiCategoricalHead([2], project=False, dtype="float64")(x[:, 0])
    outputs = tpd.PolicyModel(keras.Model(x, [by_step, once])).run(np.zeros((3, 5, 2)))
    assert outputs["log_propensity"].dtype == np.float64
    assert_close(outputs["log_propensity"], np.full(3, 6 * np.log(0.5)))


def test_a_model_keeps_its_own_output_of_that_name():
    x = keras.Input((2,))
    model = keras.Model(x, tpd.MultiCategoricalHead([2])(x) | {"log_propensity": x + 1})
    assert tpd.PolicyModel(model).run([1, 2])["log_propensity"].tolist() == [2, 3]
