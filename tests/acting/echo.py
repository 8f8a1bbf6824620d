"""Policies that return their own inputs, to show what `Policy` fed them."""

import tempfile
from pathlib import Path

import keras

import tf_policy_dists as tpd


def loaded(model):
    """`model` as a `Policy`, by the quickest public route."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(file := Path(folder, "policy.keras"))
        return tpd.load_policy(file)


def echoing(shapes, head, **outputs):
    """A policy with a float input of each name and shape. Its output `echo/NAME` is that input."""
    inputs = {name: keras.Input(shape) for name, shape in shapes.items()}
    first = next(iter(inputs.values()))
    flat = keras.layers.Flatten() if None not in first.shape[1:] else keras.layers.GRU(1)
    echoes = {name: keras.layers.Identity()(x) for name, x in inputs.items()}
    outputs = {output: inputs[name] * 1 for output, name in outputs.items()}
    return loaded(keras.Model(inputs, {**head(flat(first)), "echo": echoes, **outputs}))


def echoes(outputs):
    """The inputs that one `run` of such a policy was fed, as lists."""
    prefix = "echo/"
    return {k.removeprefix(prefix): x.tolist() for k, x in outputs.items() if k.startswith(prefix)}
