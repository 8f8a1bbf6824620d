"""The heads against ML-Agents 0.15: equal where it is right, and exact where it is not."""

import numpy as np
import pytest
import tensorflow as tf

import tf_policy_dists as tpd
from tests import golden
from tests.checks import assert_close


class RecordedNoise(tpd.Noise):
    def __init__(self, values):
        self.values = values

    def uniform(self, like, width):
        raise NotImplementedError

    def normal(self, like, width):
        return tf.constant(self.values)


def gaussian_head(data):
    config, weights = dict(data["config"]), data["weights"]
    head = tpd.GaussianHead(config.pop("act_size")[0], **config)
    head.build(data["inputs"]["hidden"].shape)
    head.set_weights([joined(weights, "kernel"), joined(weights, "bias")])
    return head


def joined(weights, kind):
    return np.concatenate([weights[f"mu/{kind}"], weights[f"log_std/{kind}"]], -1)


@pytest.mark.parametrize("name", ["plain", "tanh", "log_sigma_clipped", "tiny_sigma"])
def test_gaussian(name):
    data = golden.load(f"gaussian_{name}")
    original, exact, head = data["outputs"], data["exact"], gaussian_head(data)
    with tf.GradientTape() as tape:
        out = head(data["inputs"]["hidden"], seed=RecordedNoise(original["noise"]))
    assert_close(out["params"], np.concatenate([original["mu"], original["log_sigma"]], -1))
    assert_close(out["sample"], original["sample"])
    assert_close(out["log_probs"], exact["log_probs_from_noise"])
    assert_close(tpd.Gaussian.from_params(out["params"]).entropy(), exact["gaussian_entropy"])
    if name in ("plain", "tanh"):
        np.testing.assert_allclose(out["log_probs"], original["log_probs"], atol=5e-4)
        np.testing.assert_allclose(out["total_log_probs"], original["total_log_probs"], atol=5e-4)
        kernel = tape.gradient(out["total_log_probs"], head.kernel)
        assert_close(kernel, joined(data["grad_of_summed_total_log_probs"], "kernel"), 5e-4)


@pytest.mark.parametrize("name", ["unmasked", "masked", "branch_fully_masked"])
def test_categorical(name):
    data = golden.load(f"categorical_{name}")
    original, exact, inputs = data["outputs"], data["exact"], data["inputs"]
    head = tpd.MultiCategoricalHead(data["config"]["act_size"], use_bias=False)
    head.build(inputs["hidden"].shape)
    head.set_weights([np.concatenate(list(data["weights"].values()), -1)])
    out = head(inputs["hidden"], inputs["action_masks"], given_action=original["sample"])
    out = {key: value.numpy() for key, value in out.items()}

    rows = out["valid"]
    allowed = (inputs["action_masks"] > 0) & rows[:, None]
    assert np.flatnonzero(~rows).tolist() == ([2, 5] if name == "branch_fully_masked" else [])
    assert all(np.isfinite(value).all() for value in out.values())
    assert_close(np.exp(out["log_probs"][rows]), exact["probs"][rows])
    assert_close(out["total_log_probs"][rows], exact["total_log_probs"][rows])
    assert_close(out["entropy"][rows], exact["entropy"][rows])
    assert np.array_equal(out["sample_onehot"][rows], original["sample_onehot"][rows])
    np.testing.assert_allclose(out["log_probs"][allowed], original["log_probs"][allowed], atol=5e-4)
    np.testing.assert_allclose(out["entropy"][rows], original["entropy"][rows], atol=5e-5)
