"""Exports a policy as an ONNX file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tf_policy_dists.extras import import_extra
from tf_policy_dists.model.graphs import FIND
from tf_policy_dists.notices import without_needless_notices
from tf_policy_dists.serving.export.conversion import Conversion, FileFormat, MissingOpsError
from tf_policy_dists.serving.export.onnx_rewrites import REWRITERS
from tf_policy_dists.serving.export.rewrites import ONNX_RULES
from tf_policy_dists.serving.export.tables import ONNX_STRING_OPS, filled_tables
from tf_policy_dists.serving.runtime.onnx import OnnxRuntime
from tf_policy_dists.specs.description import METADATA_KEY
from tf_policy_dists.storage import PathLike, write_atomically

_OPSET = 17
_RANDOM_OPS = ("Random", "Multinomial")
# These leave out tf2onnx's optimiser of reshapes. It writes an unknown size as "that of the input",
# and another optimiser may then change the input.
_OPEN_SIZE_OPTIMIZERS = (
    "TransposeOptimizer",
    "ConstFoldOptimizer",
    "MergeDuplicatedNodesOptimizer",
    "IdentityOptimizer",
    "BackToBackOptimizer",
    "EinsumOptimizer",
)


def export_onnx(
    model: keras.Model,
    path: PathLike,
    *,
    input_signature: Any = None,
    state: Mapping[str, str] | None = None,
    noise_input: bool = False,
) -> Path:
    """Writes `model` as an ONNX file (opset 17), for any batch size (extra: `onnx`).

    Its inputs, outputs, arguments and errors are those of `export_litert`, but it has no int8
    form. `path` must end in .onnx.

    >>> model = keras.Sequential([keras.Input((4,)), tpd.MultiCategoricalHead([2])])
    >>> tpd.export_onnx(model, "policy.onnx").name
    'policy.onnx'
    """
    for module in ("tf2onnx", "onnxruntime"):
        import_extra(module, "onnx")
    conversion = Conversion(_ONNX, model, path, input_signature, state, noise_input)
    write_atomically(conversion.target, conversion.convert())
    return conversion.target


@without_needless_notices()
def convert_to_onnx(traced: Any, opset: int) -> Any:
    """Returns the `onnx.ModelProto` of a function from `graphs.trace` that returns a dict.

    Inputs take the names of their specs, and outputs those of their keys. tf2onnx merges random
    ops of one kind and shape, so draw each kind once, as `BlockNoise` does.
    """
    tf2onnx = import_extra("tf2onnx", "onnx")
    function = traced.get_concrete_function()
    names = [spec.name for spec in tf.nest.flatten(function.structured_input_signature)]
    # tf2onnx's `convert.from_function` isn't used, because it would turn captured constants, such
    # as a normaliser's mean, into inputs.
    inputs = {tensor.name: name for tensor, name in zip(function.inputs, names, strict=False)}
    output_names = sorted(function.structured_outputs)
    if shared := sorted({*names} & {*output_names}):
        raise ValueError(
            f"ONNX allows no output the name of an input, but both have {shared}. "
            f"Rename the output, as in 'next_{shared[0]}'."
        )
    outputs = {
        tensor.name: name for tensor, name in zip(function.outputs, output_names, strict=True)
    }
    graph_def = tf2onnx.tf_loader.from_function(function, list(inputs), list(outputs))
    for node in graph_def.node:
        if node.op == FIND:  # TensorFlow can't infer that these lookups give a vector.
            node.attr["_output_shapes"].list.shape.add().dim.add(size=-1)
    with tf.Graph().as_default() as frozen:
        tf.import_graph_def(graph_def, name="")

    has_open_sizes = any(
        None in tensor.shape.as_list()[1:] for tensor in function.inputs[: len(names)]
    )
    optimizer, optimizers = import_extra("tf2onnx.optimizer", "onnx"), None
    if has_open_sizes:
        optimizers = {name: getattr(optimizer, name) for name in _OPEN_SIZE_OPTIMIZERS}

    def optimized(catch_errors: bool) -> Any:
        graph = tf2onnx.tfonnx.process_tf_graph(
            frozen,
            continue_on_error=True,
            opset=opset,
            custom_rewriter=REWRITERS,
            input_names=list(inputs),
            output_names=list(outputs),
            tensors_to_rename=inputs | outputs,
            initialized_tables=filled_tables(function),
        )
        return optimizer.optimize_graph(graph, catch_errors, optimizers)

    # To skip an optimiser that fails, tf2onnx copies the graph before every pass. That takes as
    # long as the rest of the conversion, so it is done only once an optimiser has failed.
    try:
        graph = optimized(catch_errors=False)
    except Exception:
        graph = optimized(catch_errors=True)
    model = graph.make_model("converted from policy")
    for node in model.graph.node:
        if node.op_type.startswith(_RANDOM_OPS):
            # tf2onnx writes "no seed" as the seed 0, which every process would replay.
            for attribute in [entry for entry in node.attribute if entry.name == "seed"]:
                node.attribute.remove(attribute)
        elif node.op_type == "Reshape" and has_open_sizes:
            # Otherwise a size of 0, as for no candidates, would mean "the input's size".
            node.attribute.append(
                import_extra("onnx", "onnx").helper.make_attribute("allowzero", 1)
            )
    return model


def _convert(traced: Any, description: str) -> bytes:
    model = convert_to_onnx(traced, _OPSET)
    is_known = import_extra("onnx", "onnx").defs.has
    unknown = {x.op_type: x.name for x in model.graph.node if not is_known(x.op_type, x.domain)}
    if unknown:
        uses = ", ".join(f"{op_type} (in {name})" for op_type, name in unknown.items())
        raise MissingOpsError(f"ONNX lacks {uses}.", unknown)
    model.metadata_props.add(key=METADATA_KEY, value=description)
    return model.SerializeToString()


_ONNX = FileFormat(
    "ONNX", ".onnx", _convert, OnnxRuntime, ONNX_RULES, ONNX_STRING_OPS, has_float64=True
)
