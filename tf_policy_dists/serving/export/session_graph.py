"""Edits a saved graph, so that a server's session runs it faster. The values stay the same.

This file is a trick, kept for its speed: no option of saving does either of these things, so
saved_model.pb is edited afterwards. `python -m benchmarks.served` times TFP with and without it.

- TensorFlow saves a signature as one function call, and a session runs the whole call whichever
  outputs are fetched. Once it is edited, the session computes only those.
- A session fuses a matrix product with its bias and activation. On CPUs where TensorFlow uses
  oneDNN, the fused op takes twice as long for a small layer, so such a layer is kept apart. A
  wide layer is kept fused even if its bias is zero, which a session would otherwise drop.
"""

from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

# Marks a function, and each call of it, that must be compiled.
XLA_ATTRIBUTE = "_XlaMustCompile"
# With a larger kernel, a product that isn't fused wakes other threads even for one row.
_MOST_UNFUSED_WEIGHTS = 128 * 128


def optimize_for_sessions(folder: Path) -> None:
    """Rewrites the SavedModel in `folder`, and drops what a CPU server would fail on."""
    file = folder / "saved_model.pb"
    saved_model = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    (meta_graph,) = saved_model.meta_graphs
    for name in sorted(meta_graph.signature_def):
        if name != "__saved_model_init_op":
            _separate_outputs(meta_graph, name)
    for function in meta_graph.graph_def.library.function:
        _choose_fusions(function)
    _drop_gpu_pins_and_xla(meta_graph.graph_def)
    file.write_bytes(saved_model.SerializeToString(deterministic=True))


def _separate_outputs(meta_graph: Any, name: str) -> None:
    """Gives each output of a signature its own node, so that a session can inline the call.

    `tf.saved_model.load` ignores these nodes.
    """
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


def _choose_fusions(function: Any) -> None:
    """Parts each small `MatMul` from its bias, and keeps the bias of each wide one."""
    products = {f"{x.name}:product:0": x for x in function.node_def if x.op == "MatMul"}
    for node in list(function.node_def):
        if node.op != "BiasAdd" or node.input[0] not in products:
            continue
        size = _shape_of(products[node.input[0]].input[1], function).num_elements()
        if size is not None and size <= _MOST_UNFUSED_WEIGHTS:
            # Unlike an `Identity`, this op isn't optimised away.
            index, op, type_attribute, shape = 0, "EnsureShape", "T", [None, None]
        else:
            # The optimiser can't see the value behind this op.
            index, op, type_attribute, shape = 1, "PlaceholderWithDefault", "dtype", [None]
        new = function.node_def.add(name=f"{node.name}/{op}", op=op, input=[node.input[index]])
        new.attr[type_attribute].CopyFrom(node.attr["T"])
        new.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())
        node.input[index] = f"{new.name}:output:0"


def _shape_of(tensor: str, function: Any) -> tf.TensorShape:
    """The shape that `function` records for one of its arguments, or for a node's only output."""
    arguments = [argument.name for argument in function.signature.input_arg]
    if tensor in arguments:
        shapes = _shapes(function, "_input_shapes")[arguments.index(tensor) :][:1]
    else:
        node = next(x for x in function.node_def if x.name == tensor.split(":")[0])
        shapes = _shapes(node, "_output_shapes")
    return tf.TensorShape(shapes[0] if len(shapes) == 1 else None)


def _shapes(item: Any, attribute: str) -> Any:
    # Reading an attribute that is missing would add it.
    return item.attr[attribute].list.shape if attribute in item.attr else []


def _drop_gpu_pins_and_xla(graph: Any) -> None:
    functions = graph.library.function
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    # A `tf.device` inside the model would stop a server without that GPU from loading it.
    for node in nodes:
        if "GPU" in node.device:
            node.device = ""
    # A server has no XLA by default. Keras asks for it in a few ops, as `jit_compile` does.
    for item in (*nodes, *functions):
        if XLA_ATTRIBUTE in item.attr:
            del item.attr[XLA_ATTRIBUTE]
