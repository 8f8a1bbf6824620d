"""The low-overhead call of a SavedModel keeps what an ordinary call gives."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import tf_policy_dists as tpd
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


@pytest.mark.parametrize("name", ["policy.tflite", "policy.onnx"])
def test_a_later_call_changes_neither_a_reply_nor_its_observation(name):
    policy, logits = tpd.load_policy(models.FORMAT_1 / name), np.eye(5, dtype=np.float32)
    actions = [policy.act(row, [True] * 5, deterministic=True) for row in logits[:3]]
    assert [action[0] for action in actions] == [0, 1, 2]
    assert np.array_equal(logits, np.eye(5))


@pytest.mark.slow
def test_a_lookup_table_is_filled_and_no_output_shares_the_callers_memory(exports):
    policy = exports(models.lookup_model).load()
    observation = dict.fromkeys(("arm/x", "arm0", "Left hand", "速度"), np.zeros((3, 1)))
    policy.state["state"] = given = np.ones((3, 1), np.float32)
    action = policy.act(observation | {"_tile": [80, 70, 5]}, deterministic=True)
    assert action["left arm"].tolist() == [[6], [5], [4]]
    assert not np.shares_memory(policy.state["state"], given)
