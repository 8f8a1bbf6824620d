"""The low-overhead call of a SavedModel keeps what an ordinary call gives."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_policy_dists as tpd
from tests.checks import run_python
from tests.serving import models
from tf_policy_dists.serving.runtime.saved_model import SavedModelRuntime

SAVED_MODEL = models.FORMAT_1 / "saved_model" / "1"


def test_a_machine_with_a_gpu_feeds_the_same_graph(monkeypatch):
    logits = np.zeros((20, 5))
    expected = tpd.load_policy(SAVED_MODEL).act(logits, [True] * 5, seed=range(20))
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["a GPU"])
    np.testing.assert_array_equal(
        tpd.load_policy(SAVED_MODEL).act(logits, [True] * 5, seed=range(20)), expected
    )


def test_ctrl_c_during_a_call_stays_a_keyboard_interrupt():
    class Interrupted(dict):
        def __getitem__(self, name):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        SavedModelRuntime(SAVED_MODEL).run(Interrupted(), ["sample"])


@pytest.mark.parametrize("name", ["saved_model", "policy.tflite", "policy.onnx"])
def test_threads_share_one_policy(name):
    policy = tpd.load_policy(models.FORMAT_1 / name)

    def acts_rightly(index):
        logits = np.tile(np.eye(5)[index % 3], (1 + index % 4, 1))
        actions = policy.act(logits, [True] * 5, deterministic=True)[:, 0]
        return actions.tolist() == [index % 3] * len(logits)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(acts_rightly, range(1000)))


@pytest.mark.slow
def test_a_lookup_table_is_filled_and_no_output_shares_the_callers_memory(tmp_path):
    code, state = keras.Input((), dtype="int64"), keras.Input((1,), name="state")
    logits = keras.layers.IntegerLookup(vocabulary=[70, 30], output_mode="one_hot")(code)
    outputs = tpd.MultiCategoricalHead([3], project=False)(keras.ops.cast(logits, "float32"))
    model = keras.Model([code, state], outputs | {"next_state": keras.layers.Identity()(state)})
    policy = tpd.load_policy(tpd.export_saved_model(model, tmp_path))
    policy.state["state"] = given = np.ones((3, 1), np.float32)
    assert policy.act([30, 70, 5], deterministic=True).tolist() == [[2], [1], [0]]
    assert not np.shares_memory(policy.state["state"], given)


@pytest.mark.slow
def test_a_program_with_op_determinism_still_draws():
    program = """
import sys
import tensorflow as tf, tf_policy_dists as tpd

tf.config.experimental.enable_op_determinism()
policy = tpd.load_policy(sys.argv[1])
for deterministic in (False, False, True):
    print(len(set(policy.act([[0] * 5] * 100, [True] * 5, deterministic=deterministic)[:, 0])))
"""
    assert run_python("-c", program, SAVED_MODEL).split() == ["3", "3", "1"]
