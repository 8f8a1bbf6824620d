"""Makes a SavedModel faster in a session, which is how TF Serving runs it.

TensorFlow saves a signature as one function call that reads variables. A request then computes
every output, whichever it fetches, and spends about as long on a small network's variables as on
the network. So each signature is pointed at other nodes. `tf.saved_model.load` ignores those nodes,
and still calls the functions.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

# Past this size, reading variables is a small part of a request, and not worth a second copy.
_MOST_CONSTANT_BYTES = 4 * 2**20


def optimize_for_sessions(folder: Path, functions: Mapping[str, Any]) -> None:
    """Rewrites the SavedModel in `folder`.

    Args:
        functions: For each signature, the concrete function that it calls. That function takes
            one dict of tensors and returns another, with the signature's keys.
    """
    file = folder / "saved_model.pb"
    saved_model = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    (meta_graph,) = saved_model.meta_graphs
    _unpin_from_gpus(meta_graph.graph_def)
    constant_names: dict[int, str] = {}
    for name, function in functions.items():
        values = _captured_values(function)
        if values is None:
            _separate_outputs(meta_graph, name)
            continue
        for capture, value in zip(function.captured_inputs, values, strict=True):
            if id(capture) not in constant_names:  # The signatures share one copy.
                constant_names[id(capture)] = f"session/constants/{len(constant_names)}"
                _add_constant(meta_graph, constant_names[id(capture)], value)
        constants = [constant_names[id(capture)] for capture in function.captured_inputs]
        _inline(meta_graph, name, function, constants)
    file.write_bytes(saved_model.SerializeToString(deterministic=True))


def _unpin_from_gpus(graph: Any) -> None:
    """A `tf.device` inside the model would stop a server without that GPU from loading it."""
    for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
        for node in nodes:
            if "GPU" in node.device:
                node.device = ""


def _captured_values(function: Any) -> list[np.ndarray] | None:
    """The value of each tensor that `function` captures, or None if it can't run on constants.

    It can't if it calls another function (a loop does), or uses a resource other than by reading
    it whole (a lookup table does).
    """
    if function.graph.as_graph_def().library.function:
        return None
    values, captures = [], function.captured_inputs
    placeholders = function.inputs[len(function.inputs) - len(captures) :]
    for capture, placeholder in zip(captures, placeholders, strict=True):
        if capture.dtype == tf.resource:
            readers = placeholder.consumers()
            if {op.type for op in readers} != {"ReadVariableOp"}:
                return None
            capture = tf.raw_ops.ReadVariableOp(resource=capture, dtype=readers[0].outputs[0].dtype)
        if not (capture.dtype.is_numeric or capture.dtype.is_bool):
            return None
        values.append(capture)
    size = sum(value.shape.num_elements() * value.dtype.size for value in values)
    return [value.numpy() for value in values] if size <= _MOST_CONSTANT_BYTES else None


def _add_constant(meta_graph: Any, name: str, value: np.ndarray) -> None:
    node = meta_graph.graph_def.node.add(name=name, op="Const")
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
    node.attr["dtype"].type = node.attr["value"].tensor.dtype


def _inline(meta_graph: Any, name: str, function: Any, constants: list[str]) -> None:
    """Copies the ops of `function` into the graph, with `constants` for what it captures."""
    signature, prefix = meta_graph.signature_def[name], f"session/{name}/"
    (specs,), _ = function.structured_input_signature
    fed = [signature.inputs[key].name.removesuffix(":0") for key in sorted(specs)]
    sources = dict(zip((x.op.name for x in function.inputs), fed + constants, strict=True))
    op_defs = {op.name: op for op in meta_graph.meta_info_def.stripped_op_list.op}

    def renamed(reference: str) -> str:
        source = reference.removeprefix("^")
        return "^" * (source != reference) + sources.get(source, prefix + source)

    for node in function.graph.as_graph_def().node:
        if node.name in sources:
            continue
        node.name, node.device = prefix + node.name, ""
        node.input[:] = [renamed(reference) for reference in node.input]
        if node.op == "ReadVariableOp":
            node.op, node.attr["T"].type = "Identity", node.attr["dtype"].type
            del node.attr["dtype"]
        # As TensorFlow does, leave out defaults, which an older server may not know of.
        attrs = op_defs[node.op].attr
        defaults = {a.name: a.default_value for a in attrs if a.HasField("default_value")}
        for key in list(node.attr):
            if key == "_class" or defaults.get(key) == node.attr[key]:
                del node.attr[key]
        meta_graph.graph_def.node.append(node)
    for key, output in zip(sorted(function.structured_outputs), function.outputs, strict=True):
        signature.outputs[key].name = prefix + output.name


def _separate_outputs(meta_graph: Any, name: str) -> None:
    """Fetches each output through its own node, so that a session inlines and prunes the call."""
    outputs = [output for _, output in sorted(meta_graph.signature_def[name].outputs.items())]
    add_node = meta_graph.graph_def.node.add
    # A call that reads variables is inlined only if a node has a control dependency on it.
    calls = sorted({"^" + output.name.split(":")[0] for output in outputs})
    done = add_node(name=f"session/{name}/done", op="NoOp", input=calls)
    for index, output in enumerate(outputs):
        inputs = [output.name, f"^{done.name}"]
        node = add_node(name=f"session/{name}/{index}", op="Identity", input=inputs)
        node.attr["T"].type = output.dtype
        output.name = f"{node.name}:0"
