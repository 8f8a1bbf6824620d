"""Runs a LiteRT file over representative data: for its activations' ranges, and for its actions."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from tf_policy_dists.acting.actions import output_names
from tf_policy_dists.acting.runtime import Arrays
from tf_policy_dists.extras import import_extra
from tf_policy_dists.serving.export.int8.ops import Ranges
from tf_policy_dists.specs.description import Description

# Calibration keeps every activation of a batch in memory.
_BATCH_SIZE = 64
# Zeros, the usual state in a user's data, say nothing of the range that the state grows into.
_RECURRENT_STEPS = 32


def measure_ranges(
    content: bytes, description: Description, data: Arrays, tensors: Collection[int]
) -> Ranges:
    """The lowest and the highest value that each of `tensors` takes in the float file `content`."""
    litert = import_extra("ai_edge_litert.interpreter", "litert")
    interpreter = litert.Interpreter(
        model_content=content,
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    extremes: dict[int, list[float]] = {index: [] for index in tensors}
    # Both ways of acting: a later layer may read an earlier head's action.
    for deterministic in (True, False):
        for _ in _play(interpreter, description, data, deterministic):
            for index, found in extremes.items():
                values = interpreter.get_tensor(index)
                found += [values.min(), values.max()]
    if not np.isfinite(list(extremes.values())).all():
        raise ValueError(
            "The network computes NaN or an infinity from `representative_data`, so it has no int8 "
            "range. Check the weights, and the size of the observations."
        )
    return {index: (float(min(found)), float(max(found))) for index, found in extremes.items()}


def measure_agreement(
    float_content: bytes, int8_content: bytes, description: Description, data: Arrays
) -> dict[str, Any]:
    """Compares the greedy actions of two files, where the float file has a valid action.

    Returns:
        `rows`, the size of `data`. For discrete actions `agreement`, the share of decisions in
        which all of them are equal. For continuous ones `mean_error` and `max_error`, absolute.
    """
    expected, actual = (
        _greedy_outputs(content, description, data) for content in (float_content, int8_content)
    )
    is_valid = np.all([expected[name].all(axis=1) for name in description["valid"]], axis=0)
    if not is_valid.any():
        raise ValueError(
            "No row of `representative_data` has a valid action. In a mask, 1 means allowed."
        )
    same, errors = [], []
    for name in output_names(description["action"]):
        ours, theirs = actual[name][is_valid], expected[name][is_valid]
        if ours.dtype.kind == "f":
            errors.append(np.abs(ours - theirs))
        else:
            same.append(ours == theirs)
    report: dict[str, Any] = {"rows": len(next(iter(data.values())))}
    if same:
        report["agreement"] = float(np.hstack(same).all(axis=1).mean())
    if errors:
        report["mean_error"] = float(np.hstack(errors).mean())
        report["max_error"] = float(np.hstack(errors).max())
    return report


def _greedy_outputs(content: bytes, description: Description, data: Arrays) -> Arrays:
    """The actions and `valid` flags of all decisions, each as [decisions, width]."""
    names = [*output_names(description["action"]), *description["valid"]]
    litert = import_extra("ai_edge_litert.interpreter", "litert")
    interpreter = litert.Interpreter(model_content=content)
    steps = [
        [outputs[name].reshape(len(outputs[name]), -1) for name in names]
        for outputs in _play(interpreter, description, data, deterministic=True)
    ]
    return dict(zip(names, map(np.concatenate, zip(*steps, strict=True)), strict=True))


def _play(
    interpreter: Any, description: Description, data: Arrays, deterministic: bool
) -> Iterator[Arrays]:
    """Yields the outputs of each run. A recurrent policy hands its state on from row to row."""
    run = interpreter.get_signature_runner()
    states = {name: x["next"] for name, x in description["inputs"].items() if "next" in x}
    noise = description["signatures"]["serving_default"].get("noise")
    generator = np.random.default_rng(0)
    for start in range(0, len(next(iter(data.values()))), _BATCH_SIZE):
        inputs = {name: array[start : start + _BATCH_SIZE] for name, array in data.items()}
        rows = len(next(iter(inputs.values())))
        inputs["deterministic"] = np.full(rows, deterministic)
        for _ in range(_RECURRENT_STEPS if states else 1):
            if noise:
                inputs["noise"] = generator.random((rows, noise["shape"][1]), np.float32)
            outputs = run(**inputs)
            yield outputs
            for name, output in states.items():
                inputs[name] = np.roll(outputs[output], 1, axis=0).astype(inputs[name].dtype)
