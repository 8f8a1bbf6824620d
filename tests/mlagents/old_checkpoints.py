"""Checkpoints that ML-Agents 0.15.0 saved, and variations on them."""

import functools
import json
from pathlib import Path

import numpy as np
import tensorflow as tf

import tf_policy_dists as tpd

FOLDER = Path(__file__).with_name("checkpoints")
NAMES = ["continuous_ppo", "continuous_sac", "discrete_ppo"]


@functools.cache
def expected(name):
    """What the original graph was fed, and what it gave."""
    content = json.loads((FOLDER / name / "expected.json").read_text(encoding="utf-8"))
    return {
        key: np.array(entry["data"], entry["dtype"]).reshape(entry["shape"])
        for key, entry in (content["inputs"] | content["outputs"]).items()
    }


@functools.cache
def loaded(name):
    return tpd.mlagents.load_checkpoint(FOLDER / name)


def model_inputs(name):
    given = expected(name)
    if "action_masks" in given:
        return [given["observations"], given["action_masks"]]
    return given["observations"]


def variables(name):
    reader = tf.train.load_checkpoint(str(FOLDER / name))
    return {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}


def save(prefix, values):
    """Writes a checkpoint in TensorFlow 1's format, with no `checkpoint` file beside it."""
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(values),
        shape_and_slices=[""] * len(values),
        tensors=[tf.constant(value) for value in values.values()],
    )
