"""Exports a policy as an ONNX file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from tf_policy_dists.serving.conversion import FileFormat, export_file
from tf_policy_dists.serving.description import METADATA_KEY
from tf_policy_dists.serving.extras import import_extra
from tf_policy_dists.serving.runtimes import OnnxRuntime
from tf_policy_dists.serving.storage import PathLike

_OPSET = 17
_RANDOM_OPS = ("Random", "Multinomial")


def export_onnx(
    model: keras.Model,
    path: PathLike,
    *,
    input_signature: Any = None,
    state: Mapping[str, str] | None = None,
    noise_input: bool = False,
) -> Path:
    """Writes `model` as an ONNX file (opset 17), for any batch size. Needs the `onnx` extra.

    Its inputs, outputs, arguments and errors are those of `export_litert`. `path` must end in
    .onnx.

    >>> model = keras.Sequential([keras.Input((4,)), tpd.MultiCategoricalHead([2])])
    >>> tpd.export_onnx(model, "policy.onnx").name
    'policy.onnx'
    """
    for module in ("tf2onnx", "onnxruntime"):
        import_extra(module, "onnx")
    return export_file(_ONNX, model, path, input_signature, state, noise_input)


def convert_to_onnx(traced: Any, opset: int) -> Any:
    """Returns the `onnx.ModelProto` of a function from `graphs.trace` that returns a dict.

    Inputs take the names of their specs, and outputs those of their keys. tf2onnx merges random
    ops of one kind and shape, so draw each kind once, as `BlockNoise` does.
    """
    tf2onnx = import_extra("tf2onnx", "onnx")
    model, _ = tf2onnx.convert.from_function(traced, traced.input_signature, opset=opset)
    for node in model.graph.node:
        if node.op_type.startswith(_RANDOM_OPS):
            # tf2onnx writes "no seed" as the seed 0, which every process would replay.
            for attribute in [entry for entry in node.attribute if entry.name == "seed"]:
                node.attribute.remove(attribute)
    return model


def _convert(traced: Any, description: str) -> bytes:
    model = convert_to_onnx(traced, _OPSET)
    model.metadata_props.add(key=METADATA_KEY, value=description)
    return model.SerializeToString()


_ONNX = FileFormat("ONNX", ".onnx", _convert, OnnxRuntime)
