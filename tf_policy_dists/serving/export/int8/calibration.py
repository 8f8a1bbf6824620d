"""Reads the user's `representative_data`, and runs LiteRT files over it.

The float file gives the range of each activation. The int8 file is then compared with it.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.acting.actions import output_names
from tf_policy_dists.acting.observations import ObservationReader
from tf_policy_dists.acting.runtime import Arrays
from tf_policy_dists.extras import import_extra
from tf_policy_dists.masks.inputs import MaskReader
from tf_policy_dists.model.contract import describe_specs
from tf_policy_dists.model.served import ServedModel, check_inputs
from tf_policy_dists.serving.export.checks import repeated
from tf_policy_dists.serving.export.int8.ops import Ranges
from tf_policy_dists.specs.columns import is_table, stack_cells
from tf_policy_dists.specs.description import Description
from tf_policy_dists.specs.input_slot import InputSlot

# Calibration keeps every activation of a batch in memory.
_BATCH_SIZE = 64
# A user's data usually holds a state of zeros, so a recurrent policy is run for this many steps to
# let its state reach the range that it has in play.
_RECURRENT_STEPS = 32


def read_representative_data(data: Any, served: ServedModel, example: Arrays) -> Arrays:
    """Returns one batch of every input, by flat name.

    Args:
        data: A batch nested like the model's argument, or a dict by flat name, or the one
            observation input.
        example: One row of inputs, which stands in for an absent state.
    """
    contract, specs = served.contract, served.input_specs
    observations = contract.roles.observations
    if is_table(data):
        data, _, others = ObservationReader(contract.describe()).read(data, is_batch=True)
        data |= {k: stack_cells(np.asarray(x), k) for k, x in others.items() if k in specs}
    if isinstance(data, Mapping) and data.keys() <= specs.keys():
        given = dict(data)
    elif len(observations) == 1 and hasattr(data, "shape"):
        given = {observations[0]: data}
    else:
        names = contract.nest({name: name for name in (*specs, *contract.control_inputs)})
        given = _by_name(names, data, served)
    if missing := [name for name in observations if name not in given]:
        raise _mismatch(served, f"It lacks {missing}")
    batch = {name: _array(x, specs[name], served) for name, x in given.items() if name in specs}

    sizes = {name: len(array) for name, array in batch.items()}
    if len(set(sizes.values())) > 1:
        raise _mismatch(served, f"Its parts have different numbers of rows, {sizes}")
    if not any((batch[name] != batch[name][:1]).any() for name in observations):
        raise ValueError(
            "`representative_data` sets the range of each activation, so it must hold observations "
            f"that differ. Received {sizes[observations[0]]} rows, none unlike another. Collect a "
            "few hundred while the policy plays."
        )
    masks = MaskReader(contract.describe())
    if masks.slots.keys() - batch.keys():  # The data decides a mask's open sizes.
        batch = masks.read(None, batch, {name: batch[name] for name in observations}) | batch
    batch = repeated(example, sizes[observations[0]]) | batch
    _, usable = check_inputs(contract, {name: tf.constant(x) for name, x in batch.items()})
    if usable is not None and not np.all(usable):
        raise ValueError(
            "`representative_data` holds NaN, an infinity or an index outside its space in the "
            f"rows {np.flatnonzero(~usable.numpy())[:10].tolist()}. Remove those rows."
        )
    return batch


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
    # A layer may read an earlier head's action, so measure with greedy and with sampled actions.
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


def _by_name(names: Any, data: Any, served: ServedModel) -> dict[str, Any]:
    """Pairs each part of `data` with the input name at the same place in the nested `names`."""
    if data is None:
        return {}
    if isinstance(names, str):
        return {names: data}
    if isinstance(names, Mapping) and isinstance(data, Mapping):
        if unknown := [key for key in data if key not in names]:
            raise _mismatch(served, f"Received the keys {unknown}")
        pairs = [(names[key], part) for key, part in data.items()]
    elif isinstance(names, list | tuple) and isinstance(data, list | tuple):
        if len(names) != len(data):
            raise _mismatch(served, f"Received {len(data)} parts for a list of {len(names)}")
        pairs = list(zip(names, data, strict=True))
    else:
        raise _mismatch(served, f"Received a {type(data).__name__}")
    return {name: x for pair in pairs for name, x in _by_name(*pair, served).items()}


def _array(value: Any, spec: tf.TensorSpec, served: ServedModel) -> np.ndarray:
    """Returns `value` as a batch for the input `spec`, or says why it isn't one."""
    if spec.dtype == tf.string:
        return InputSlot(spec.name, describe_specs({"": spec})[""]).read_batch(value)
    try:
        array = np.asarray(value)
    except ValueError:
        raise _mismatch(served, f"The rows of {spec.name!r} differ in shape") from None
    if array.dtype.kind not in "biuf":
        raise _mismatch(served, f"{spec.name!r} is a {type(value).__name__}, not only numbers")
    if array.ndim == 1 and spec.shape.as_list()[1:] == [1]:  # A table's column.
        array = array[:, None]
    if not array.ndim or not spec.shape.is_compatible_with(array.shape):
        raise _mismatch(served, f"{spec.name!r} has shape {array.shape}")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(spec.dtype.as_numpy_dtype)
    if not spec.dtype.is_floating and (cast != array).any():
        raise _mismatch(served, f"{spec.name!r} has values that {spec.dtype.name} can't hold")
    return cast


def _mismatch(served: ServedModel, finding: str) -> ValueError:
    expected = ", ".join(f"{name!r} {spec.shape}" for name, spec in served.input_specs.items())
    return ValueError(
        "`representative_data` must be one batch of arrays, nested like the model's argument: "
        f"{expected}. {finding}."
    )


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
