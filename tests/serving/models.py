"""The models that the serving tests export, and inputs for them."""

from dataclasses import replace
from pathlib import Path

import keras
import numpy as np

import tf_policy_dists as tpd
from tests.serving.c_api import Session
from tf_policy_dists.layers.interception import intercept_heads

# The default kernel is nearly zero, which would make every observation give the same policy.
LIVELY = {"kernel_initializer": "glorot_uniform"}
MEMORY = 4
# Exports of `logits_model([3, 2])`, as format 1 was first written. Never rewrite them.
FORMAT_1 = Path(__file__).parent / "format_1"
# The runtimes' noise can't be seeded, so a right sampler must almost never fail.
SMALLEST_P_VALUE = 1e-7
EXPORTERS = {"": tpd.export_saved_model, ".tflite": tpd.export_litert, ".onnx": tpd.export_onnx}


def logits_model(branches):
    """A masked categorical whose observation is its logits."""
    observation = keras.Input((sum(branches),), name="observation")
    mask = keras.Input((sum(branches),), name="action_mask")
    head = tpd.MultiCategoricalHead(branches, project=False)
    return keras.Model([observation, mask], head(observation, action_mask=mask))


def two_branches():
    """The model that `FORMAT_1` holds."""
    return logits_model([3, 2])


def lookup_model():
    """Odd input keys, a lookup table whose one-hot ends the logits, and a state passed through."""
    keys = ("arm/x", "arm0", "Left hand", "速度")
    inputs = {key: keras.Input((1,)) for key in keys} | {"_tile": keras.Input((), dtype="int64")}
    tile = keras.layers.IntegerLookup(vocabulary=[70, 80], output_mode="one_hot")(inputs["_tile"])
    features = keras.layers.Concatenate()([*(inputs[key] for key in keys), tile])
    head = tpd.CompositeHead({"left arm": tpd.MultiCategoricalHead([7], project=False)})
    state = keras.Input((1,), name="state")
    outputs = head(features) | {"next_state": keras.layers.Identity()(state)}
    return keras.Model(inputs | {"state": state}, outputs)


def plain_head(size=1):
    """The head that is quickest to export, for a test of the layers before it."""
    return tpd.DeterministicHead(size, project=False)


def agent_model():
    """A dict with an image, a normaliser, memory, a mask, two heads and a value."""
    image = keras.Input((6, 6, 3), dtype="uint8", name="image")
    vector = keras.Input((3,), name="vector")
    mask = keras.Input((5,), dtype="bool", name="action_mask")
    state = keras.Input((MEMORY,), name="state")
    seen = keras.layers.Conv2D(2, 3, activation="relu")(keras.layers.Rescaling(1 / 255)(image))
    felt = keras.layers.Normalization(mean=[1.0, 2.0, 3.0], variance=[4.0, 1.0, 9.0])(vector)
    features = keras.layers.Concatenate()([keras.layers.Flatten()(seen), felt])
    features, (next_state,) = keras.layers.GRUCell(MEMORY)(features, [state])
    outputs = {
        "move": tpd.MultiCategoricalHead([3, 2], **LIVELY)(features, action_mask=mask),
        "aim": tpd.GaussianHead(2, tanh_squash=True, low=0.0, high=10.0, **LIVELY)(features),
        "value": keras.layers.Dense(1)(features),
        "next_state": next_state,
    }
    inputs = {
        "observation": {"image": image, "vector": vector},
        "action_mask": mask,
        "state": state,
    }
    return keras.Model(inputs, outputs)


def agent_inputs(rows, seed=0):
    """Inputs for an export of `agent_model`, by their flat names."""
    rng = np.random.default_rng(seed)
    mask = rng.random((rows, 5)) < 0.6
    mask[:, [1, 3]] = True
    return {
        "observation/image": rng.integers(256, size=(rows, 6, 6, 3), dtype=np.int32),
        "observation/vector": rng.normal(size=(rows, 3)).astype(np.float32),
        "action_mask": mask,
        "state": rng.normal(size=(rows, MEMORY)).astype(np.float32),
    }


def nested(flat_inputs):
    """`agent_inputs`, as the live model takes them."""
    return {
        "observation": {
            "image": flat_inputs["observation/image"].astype(np.uint8),
            "vector": flat_inputs["observation/vector"],
        },
        "action_mask": flat_inputs["action_mask"],
        "state": flat_inputs["state"],
    }


def live_outputs(model, inputs, **controls):
    """The live model's outputs by flat name, with `controls` passed to each of its heads."""
    with intercept_heads(lambda call: replace(call, **controls)):
        outputs = model(keras.tree.map_structure(keras.ops.convert_to_tensor, inputs))
    return {
        "/".join(map(str, path)): np.asarray(tensor)
        for path, tensor in keras.tree.flatten_with_path(outputs)
    }


def run_in_stock_runtime(path, inputs):
    """Runs a .tflite or .onnx file with none of our code."""
    if path.suffix == ".tflite":
        from ai_edge_litert.interpreter import Interpreter

        return Interpreter(str(path)).get_signature_runner()(**inputs)
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def greedy_in_stock_runtime(path, inputs):
    """The greedy outputs of an export of any format, without the checks that `Policy` makes."""
    if path.is_dir():
        return Session(path).run("deterministic", inputs)
    rows = len(next(iter(inputs.values())))
    return run_in_stock_runtime(path, inputs | {"deterministic": np.ones(rows, bool)})


def assert_outputs_match(actual, expected):
    """Each of `actual` must equal its namesake to 1e-4. A live model has no propensity."""
    assert actual
    for name in actual.keys() - ({"log_propensity"} - expected.keys()):
        array = actual[name]
        assert array.shape == expected[name].shape, name
        np.testing.assert_allclose(array, expected[name], rtol=1e-4, atol=1e-4, err_msg=name)
