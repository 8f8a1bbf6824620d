"""Edits a saved graph, so that a server's session runs it faster. The values stay the same.

This file is a trick, kept for its speed: no option of saving does either of these things, so
saved_model.pb is edited afterwards. `python -m benchmarks.served` measures both.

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
    """Gives each output of a signature its own node, so that a session can inline the call."""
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
    nodes = {node.name: node for node in function.node_def}
    arguments = (argument.name for argument in function.signature.input_arg)
    shapes = dict(zip(arguments, _shapes(function, "_input_shapes"), strict=False))
    shapes |= {name: x for name, node in nodes.items() for x in _shapes(node, "_output_shapes")[:1]}
    for node in nodes.values():
        product = nodes.get(_source(node, 0)) if node.op == "BiasAdd" else None
        if product is None or product.op != "MatMul":
            continue
        size = tf.TensorShape(shapes.get(_source(product, 1))).num_elements()
        if size is not None and size <= _MOST_UNFUSED_WEIGHTS:
            # Unlike an `Identity`, this op isn't optimised away.
            gap = _insert_before(function, node, 0, "EnsureShape", "T")
            gap.attr["shape"].shape.CopyFrom(tf.TensorShape([None, None]).as_proto())
        elif (bias_shape := shapes.get(_source(node, 1))) is not None:
            # The optimiser can't see the value behind this op.
            gap = _insert_before(function, node, 1, "PlaceholderWithDefault", "dtype")
            gap.attr["shape"].shape.CopyFrom(bias_shape)


def _insert_before(function: Any, node: Any, index: int, op: str, type_attribute: str) -> Any:
    """Passes an input of `node` through a new node, which it returns."""
    new = function.node_def.add(name=f"{node.name}/{op}", op=op, input=[node.input[index]])
    new.attr[type_attribute].CopyFrom(node.attr["T"])
    node.input[index] = f"{new.name}:output:0"
    return new


def _source(node: Any, index: int) -> str:
    """The name of the node or argument that gives this input of `node`."""
    return node.input[index].split(":")[0]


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
