"""The text of `tf-policy-dists inspect`: what an export takes and gives, and a request for it."""

import base64
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tf_policy_dists.masks.inputs import MaskReader
from tf_policy_dists.serving.runtime.loading import find_export, load_policy
from tf_policy_dists.serving.runtime.saved_model import read_description
from tf_policy_dists.specs.action_spaces import ArraySpace, Space, subspaces, unit_axes_of
from tf_policy_dists.specs.description import Description
from tf_policy_dists.specs.input_slot import InputSlot
from tf_policy_dists.storage import PathLike

_FILE_FORMATS = {".tflite": "LiteRT", ".onnx": "ONNX", ".keras": "Keras"}
# The size of an open axis in the example request, for an export that has no `example_shape`.
_EXAMPLE_SIZE = 64
# Linux passes a program no argument of more than 128 kB.
_LONGEST_ARGUMENT = 100_000


def describe_export(path: PathLike) -> str:
    """Returns a report on what `load_policy(path)` would open, or raises as that would."""
    source = find_export(path)
    is_saved_model = source.is_dir()
    description = read_description(source) if is_saved_model else load_policy(source).description
    kind = "SavedModel" if is_saved_model else _FILE_FORMATS[source.suffix.lower()]
    inputs, libraries = description["inputs"], description.get("libraries", {})
    versions = ", ".join(f"{name} {version}" for name, version in libraries.items() if version)
    sections: dict[str, Sequence[tuple[str, ...]]] = {
        "Inputs": [(*_tensor(name, entry), _role(entry)) for name, entry in inputs.items()],
        "Outputs": [_tensor(name, entry) for name, entry in description["outputs"].items()],
        "Signatures, with the inputs that each adds": list(_signatures(description)),
        "Observation space": [
            (name, _observation_space(entry))
            for name, entry in inputs.items()
            if entry["role"] == "observation"
        ],
        "Action space": list(_action_space(description["action_space"], "action")),
    }
    if features := description.get("example_features"):
        title = "Features of each tf.Example, which serve_examples takes in place of the inputs"
        sections[title] = list(features.items())
    lines = [f"{kind}: {source}"]
    if kind != "Keras":  # For a .keras file, `libraries` holds the versions that loaded it.
        lines.append(f"Written with {versions}")
    if "int8" in description:
        figures = (
            f"{name} {value:g}" for name, value in description["int8"].items() if value is not None
        )
        lines.append(f"Quantised to int8. Against the float model: {', '.join(figures)}")
    for title, rows in sections.items():
        lines += ["", title, *_table(rows)]
    if is_saved_model:
        row = _example_row(description)
        if features:
            lines += ["", *_request(source, "serve_examples", _as_example(row, features))]
        instance = {name: array.tolist()[0] for name, array in row.items()}
        lines += ["", *_request(source, "serving_default", instance)]
    return "\n".join(map(_printable, lines))


def _tensor(name: str, entry: Mapping[str, Any]) -> tuple[str, str, str]:
    sizes = ["batch", *("any" if size is None else str(size) for size in entry["shape"][1:])]
    return name, entry["dtype"], f"[{', '.join(sizes)}]"


def _role(entry: Mapping[str, Any]) -> str:
    if entry["role"] == "state":
        return f"recurrent state: zeros at first, then the output {entry['next']}"
    return f"mask of {entry['part']}" if entry.get("part") else entry["role"]


def _signatures(description: Description) -> Iterator[tuple[str, ...]]:
    for signature, added in description["signatures"].items():
        if not added:
            yield signature, "none"
        for index, (name, entry) in enumerate(added.items()):
            yield "" if index else signature, *_tensor(name, entry)


def _observation_space(entry: Mapping[str, Any]) -> str:
    """Names an input's space. Exports record the range of a discrete input, but not of a Box."""
    if entry["dtype"] == "string":
        return f"strings of shape {tuple(entry['shape'][1:])}"
    if "bounds" not in entry:
        return f"{entry['dtype']} of shape {tuple(entry['shape'][1:])}, with no bounds recorded"
    low, high = np.array(entry["bounds"]["low"]), np.array(entry["bounds"]["high"])
    return _discrete(high - low + 1, low)


def _action_space(space: Space, place: str) -> Iterator[tuple[str, str]]:
    parts = subspaces(space)
    units = f" for each unit, with unit_axes={axes}" if (axes := unit_axes_of(space)) else ""
    yield place, (space["type"] if parts else _array_space(space)) + units
    for key, part in parts.items():
        yield from _action_space(part, f"{place}[{key!r}]")


def _array_space(space: Space) -> str:
    if space["type"] == "MultiBinary":
        return f"MultiBinary({space['n']})"
    if (members := ArraySpace(space)).is_pointer:
        return f"{members.size} of the candidates, by index"
    if space["type"] != "Box":
        return _discrete(
            np.array(space.get("nvec", space.get("n"))), np.array(space.get("start", 0))
        )
    low, high = (
        _numbers(bound[0] if (bound == bound[0]).all() else bound)
        for bound in (members.low, members.high)
    )
    return f"Box({low}, {high}, shape={members.shape}, dtype={members.dtype})"


def _discrete(counts: np.ndarray, start: np.ndarray) -> str:
    kind = "MultiDiscrete" if counts.ndim else "Discrete"
    return f"{kind}({_numbers(counts)}" + (f", start={_numbers(start)})" if start.any() else ")")


def _numbers(values: Any) -> str:
    """Returns a number or an array on one line, without the middle of a long array."""
    formats: Any = {"float": "{:g}".format, "int": str}
    text = np.array2string(np.asarray(values), separator=", ", threshold=32, formatter=formats)
    return " ".join(text.split())


def _table(rows: Sequence[tuple[str, ...]]) -> list[str]:
    widths = [max((len(row[i]) for row in rows if i < len(row)), default=0) for i in range(4)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _request(folder: Path, signature: str, instance: dict[str, Any]) -> list[str]:
    """Returns the lines of a title, and of a shell command that asks TF Serving for one action."""
    folder = folder.resolve()
    # The name goes into a URL and a shell command, so it keeps only what is plain in both.
    name = (folder.parent if folder.name.isdigit() else folder).name
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", name) or "policy"
    request = {"signature_name": signature, "instances": [instance]}
    body, curl = json.dumps(request), f"curl http://localhost:8501/v1/models/{name}:predict"
    kind = "Request" if signature == "serving_default" else f"Request to {signature}"
    title = f"{kind}, for TF Serving with MODEL_NAME={name}"
    if len(body) > _LONGEST_ARGUMENT:
        return [title, f"{curl} -d @- <<'END'", body, "END"]
    return [title, f"{curl} -d {shlex.quote(body)}"]


def _example_row(description: Description) -> dict[str, np.ndarray]:
    """Returns inputs that the model accepts: known keys or values near 0, and open masks."""
    arrays = {}
    for name, entry in description["inputs"].items():
        sizes = entry.get("example_shape", entry["shape"])[1:]
        shape = [1, *(_EXAMPLE_SIZE if size is None else size for size in sizes)]
        bounds = entry.get("bounds", {"low": 0, "high": 0})
        value = entry.get("example_value", np.clip(0, bounds["low"], bounds["high"]))
        arrays[name] = np.full(shape, value, InputSlot(name, entry).dtype)
    for name, slot in MaskReader(description).slots.items():
        arrays[name][...] = slot.allow_all
    return arrays


def _as_example(row: dict[str, np.ndarray], features: dict[str, str]) -> dict[str, str]:
    """Returns `row` as a `tf.Example`, in the form that the REST API has for bytes."""
    from tf_policy_dists.serving.export.examples import serialized_example  # It loads TensorFlow.

    return {"b64": base64.b64encode(serialized_example(row, features)).decode()}


def _printable(line: str) -> str:
    """Escapes what a terminal would act on, such as a newline in the name of a folder."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
