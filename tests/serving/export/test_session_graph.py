"""The graph that a session runs: pruned to the fetched outputs, and on constants if small."""

from collections import Counter

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import tf_policy_dists as tpd
from tests.checks import assert_close
from tests.serving import models
from tests.serving.c_api import Session

pytestmark = pytest.mark.slow


def ops_behind(version, inputs, outputs):
    """For each of `outputs`, how many ops of each type a session runs to fetch it alone."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], str(version))
        signature = meta_graph.signature_def["deterministic"]
        feeds = {info.name: inputs[name] for name, info in signature.inputs.items()}
        options, found = tf.compat.v1.RunOptions(output_partition_graphs=True), []
        for output in outputs:
            metadata = tf.compat.v1.RunMetadata()
            session.run(signature.outputs[output].name, feeds, options, metadata)
            found.append(Counter(x.op for graph in metadata.partition_graphs for x in graph.node))
    return found


@pytest.mark.parametrize("width", [4, 6000], ids=["small", "over_4_MB"])
def test_a_session_runs_only_what_is_fetched(tmp_path, width):
    rng = np.random.default_rng(0)
    # Normalization holds its statistics in a captured tensor, not in a variable.
    mean, observation = rng.normal(size=200), rng.normal(size=(2, 200)).astype(np.float32)
    normalize = keras.layers.Normalization(mean=mean, variance=np.full(200, 4.0))
    dense, head = keras.layers.Dense(width), tpd.MultiCategoricalHead([3], **models.LIVELY)
    # A kernel of this size is cut if it is a constant, and must stay whole if it is a variable.
    unchanged = keras.layers.Dense(200, kernel_initializer="identity")
    layers = [normalize, unchanged, dense, head]
    model = keras.Sequential([keras.Input((200,), name="observation"), *layers])
    version, inputs = tpd.export_saved_model(model, tmp_path), {"observation": observation}

    logits = (observation - mean) / 2 @ dense.kernel.numpy() @ head.kernel.numpy()
    reply = Session(version).run("deterministic", inputs)
    assert_close(reply["log_probs"], special.log_softmax(logits, -1))
    for_log_probs, for_params = ops_behind(version, inputs, ["log_probs", "params"])
    assert "Exp" in for_log_probs
    assert not for_params.keys() & {"Exp", "PartitionedCall", "StatefulPartitionedCall"}
    assert "SplitV" not in for_params
    assert ("ReadVariableOp" in for_params) == (width == 6000)


@pytest.mark.parametrize(
    ("features", "actions", "products"),
    [(128, 128, 1), (128, 362, 3), (128, 2048, 16), (128, 2049, 1), (513, 64, 1)],
)
def test_a_kernel_is_cut_into_small_unfused_products_if_a_few_will_do(
    tmp_path, features, actions, products
):
    head = tpd.MultiCategoricalHead([actions], bias_initializer="random_normal")
    model = keras.Sequential([keras.Input((features,), name="observation"), head])
    inputs = {"observation": np.random.default_rng(0).normal(size=(2, features)).astype("float32")}
    version = tpd.export_saved_model(model, tmp_path)
    (ops,) = ops_behind(version, inputs, ["params"])
    assert sum(count for op, count in ops.items() if "MatMul" in op) == products
    assert any("FusedMatMul" in op for op in ops) == (features * actions > 128 * 128 * products)
    assert "SplitV" not in ops
    expected = inputs["observation"] @ head.kernel.numpy() + head.bias.numpy()
    assert_close(Session(version).run("deterministic", inputs)["params"], expected)
    assert_close(tf.saved_model.load(version).deterministic(inputs)["params"], expected)


def test_a_product_of_transposes_with_no_bias_keeps_its_value(tmp_path):
    class Products(keras.Layer):
        def build(self, input_shape):
            self.kernel = self.add_weight((200, 200), "glorot_uniform")

        def call(self, x):
            first = tf.matmul(tf.transpose(x), self.kernel, transpose_a=True)
            return first * tf.matmul(first, self.kernel, transpose_b=True)

    layer, head = Products(), tpd.DeterministicHead(200, project=False)
    model = keras.Sequential([keras.Input((200,), name="observation"), layer, head])
    inputs = {"observation": np.ones((2, 200), np.float32)}
    reply = Session(tpd.export_saved_model(model, tmp_path)).run("deterministic", inputs)
    first = inputs["observation"] @ layer.kernel.numpy()
    assert_close(reply["params"], first * (first @ layer.kernel.numpy().T))


def test_a_layer_may_cut_its_kernels_and_biases_from_single_weights(tmp_path):
    class Paired(keras.Layer):
        def build(self, input_shape):
            self.kernel = self.add_weight((128, 208), "glorot_uniform")
            self.bias = self.add_weight((208,), "random_normal")

        def call(self, x):
            parts = (tf.split(weight, [8, 200], -1) for weight in (self.kernel, self.bias))
            return tf.concat([tf.nn.bias_add(x @ w, b) for w, b in zip(*parts, strict=True)], 1)

    paired, head = Paired(), tpd.DeterministicHead(208, project=False)
    model = keras.Sequential([keras.Input((128,), name="observation"), paired, head])
    inputs = {"observation": np.ones((2, 128), np.float32)}
    reply = Session(tpd.export_saved_model(model, tmp_path)).run("deterministic", inputs)
    expected = inputs["observation"] @ paired.kernel.numpy() + paired.bias.numpy()
    assert_close(reply["params"], expected)


def test_a_function_that_a_layer_caches_during_an_export_follows_later_training(tmp_path):
    cached = []

    class Scale(keras.Layer):
        def build(self, input_shape):
            self.factor = self.add_weight((), "ones")

        def call(self, x):
            function = tf.function(lambda x: x * self.factor, autograph=False)
            cached.append(function.get_concrete_function(tf.TensorSpec([None, 1])))
            return cached[-1](x)

    scale = Scale()
    model = keras.Sequential([keras.Input((1,)), scale, tpd.DeterministicHead(1, project=False)])
    tpd.export_saved_model(model, tmp_path)
    scale.factor.assign(3.0)
    assert {function(tf.ones([1, 1])).numpy().item() for function in cached} == {3}
