"""Keras's activations and usual layers give the Keras model's values in every format."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_policy_dists as tpd
from tests.serving import models

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*does not support masking")]

ROWS = 5


def activations():
    x = keras.Input((8,), name="x")
    names = {name for name in dir(keras.activations) if not name.startswith("_")}
    names -= {"get", "serialize", "deserialize", "gelu", "glu", "threshold"}
    outputs = {name: layers.Activation(name)(x) for name in sorted(names)}
    # LiteRT finds gelu as a pattern of ops, which it misses if another activation shares one.
    outputs["gelu"] = layers.Dense(8, "gelu")(x)
    outputs["glu"] = keras.activations.glu(x)
    outputs["threshold"] = keras.activations.threshold(x, 0.5, -1.0)
    outputs["tanh_gelu"] = keras.ops.gelu(x, approximate=True)
    outputs["capped_relu"] = layers.ReLU(6.0, negative_slope=0.1, threshold=0.5)(x)
    outputs["prelu"] = layers.PReLU()(x)
    return {"x": x}, outputs


def vectors():
    x, index = keras.Input((8,), name="x"), keras.Input((2,), dtype="int32", name="index")
    other = layers.Dense(8)(x)
    outputs = applied(
        x,
        layers.AlphaDropout(0.2),
        layers.BatchNormalization(),
        layers.Discretization([-1.0, 0.0, 2.0]),
        layers.Dropout(0.2),
        layers.EinsumDense("ab,bcd->acd", (2, 3), bias_axes="d"),
        layers.GaussianDropout(0.2),
        layers.GaussianNoise(0.2),
        layers.GroupNormalization(2),
        layers.LayerNormalization(),
        layers.Normalization(mean=1.0, variance=4.0),
        layers.RepeatVector(2),
        layers.RMSNormalization(),
        layers.SpectralNormalization(layers.Dense(3)),
        layers.UnitNormalization(),
    )
    merges = (layers.Add, layers.Average, layers.Maximum, layers.Minimum, layers.Multiply)
    outputs |= applied([x, other], *(merge() for merge in merges), layers.Dot(1, normalize=True))
    outputs |= applied(index, layers.Embedding(4, 3), layers.CategoryEncoding(4, "one_hot"))
    outputs["one_hot_out_of_range"] = keras.ops.one_hot(index - 2, 3)
    return {"x": x, "index": index}, outputs


def images():
    x = keras.Input((6, 6, 4), name="x")
    return {"x": x}, applied(
        x,
        layers.AveragePooling2D(3, 2, "same"),
        layers.BatchNormalization(),
        layers.CenterCrop(4, 4),
        layers.Conv2D(2, 3, strides=2, padding="same"),
        layers.Conv2D(2, 2, dilation_rate=2),
        layers.Conv2D(4, 2, groups=2),
        layers.Conv2DTranspose(2, 3, strides=2),
        layers.Cropping2D(1),
        layers.DepthwiseConv2D(3, depth_multiplier=2),
        layers.GlobalAveragePooling2D(),
        layers.GlobalMaxPooling2D(),
        layers.MaxPooling2D(),
        layers.Permute((3, 1, 2)),
        layers.RandomFlip(),
        layers.RandomTranslation(0.1, 0.1),
        layers.Resizing(4, 4),
        layers.SeparableConv2D(2, 3),
        layers.SpatialDropout2D(0.2),
        layers.UpSampling2D(),
        layers.ZeroPadding2D(),
        keras.Sequential([layers.Reshape((3, 3, 4, 4)), layers.Conv3D(2, 2)]),
    )


def channels_first():
    x, first = keras.Input((4, 5, 6), name="x"), {"data_format": "channels_first"}
    outputs = applied(
        x,
        layers.BatchNormalization(axis=1),
        layers.Conv2D(2, 3, strides=2, padding="same", activation="softmax", **first),
        layers.Conv2D(4, 2, groups=2, **first),
        layers.Conv2DTranspose(2, 3, strides=2, **first),
        layers.DepthwiseConv2D(3, **first),
        layers.MaxPooling2D(**first),
        layers.SeparableConv2D(2, 3, **first),
    )
    outputs["1d"] = layers.Conv1D(2, 2, padding="causal", **first)(layers.Reshape((4, 30))(x))
    outputs["3d"] = layers.Conv3D(2, 2, **first)(layers.Reshape((2, 2, 5, 6))(x))
    outputs["lstm"] = layers.ConvLSTM1D(2, 2, dropout=0.2, **first)(x[:, :2])
    return {"x": x}, outputs


def sequences():
    x = keras.Input((2, 4), name="x")
    dropout = {"dropout": 0.2, "recurrent_dropout": 0.2}
    outputs = applied(
        x,
        layers.AveragePooling1D(2),
        layers.Bidirectional(layers.LSTM(2, **dropout)),
        layers.Conv1D(2, 2, padding="causal"),
        layers.GlobalAveragePooling1D(),
        layers.MaxPooling1D(2),
        layers.RNN([layers.GRUCell(2, **dropout), layers.SimpleRNNCell(2, **dropout)]),
        layers.TimeDistributed(layers.Dense(2)),
        keras.Sequential([layers.Masking(), layers.GRU(2, return_sequences=True, dropout=0.2)]),
    )
    outputs |= applied([x, x], layers.Attention(), layers.AdditiveAttention())
    outputs["heads"] = layers.MultiHeadAttention(2, 3, dropout=0.2)(x, x, use_causal_mask=True)
    outputs["groups"] = layers.GroupQueryAttention(3, 2, 1)(x, x)
    return {"x": x}, outputs


def applied(x, *some_layers):
    return {layer.name: layer(x) for layer in some_layers}


@functools.cache
def case(group):
    """A model with each of the group's layers as an output, a batch, and those layers' outputs."""
    inputs, outputs = group()
    first = layers.Flatten()(inputs["x"])[:, :1]
    model = keras.Model(inputs, {"layer": outputs, "head": models.plain_head()(first)})
    rng = np.random.default_rng(0)
    # Fresh scales, biases and moving statistics are 1 or 0, which would hide their loss.
    for weight in model.weights:
        weight.assign(weight + rng.uniform(0, 0.3, weight.shape))
    batch = {
        name: rng.normal(0, 2, (ROWS, *x.shape[1:])).astype(x.dtype)
        if x.dtype == "float32"
        else rng.integers(4, size=(ROWS, *x.shape[1:]), dtype=x.dtype)
        for name, x in inputs.items()
    }
    batch["x"][0, -1] = 0  # A step that `Masking` skips, and the corner of many activations.
    batch["x"][1] *= 15  # Where a careless exponential overflows.
    # A CPU runs some channels-first convolutions only through XLA.
    call = tf.function(model, jit_compile=True) if group is channels_first else model
    return tpd.PolicyModel(model), batch, call(batch, training=False)["layer"]


@pytest.mark.parametrize("suffix", models.EXPORTERS)
@pytest.mark.parametrize("group", [activations, vectors, images, channels_first, sequences])
def test_every_layer_gives_the_keras_models_values(group, suffix, tmp_path):
    model, batch, expected = case(group)
    path = models.EXPORTERS[suffix](model, tmp_path / f"policy{suffix}")
    actual = models.greedy_in_stock_runtime(path, batch)
    wrong = [
        name
        for name, array in expected.items()
        if actual[f"layer/{name}"].shape != array.shape
        or not np.allclose(actual[f"layer/{name}"], array, rtol=1e-4, atol=1e-4)
    ]
    assert not wrong
