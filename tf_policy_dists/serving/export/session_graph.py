"""Edits a saved graph, so that a server's session runs it faster. It computes the same function.

This file is a trick, kept for its speed: no option of saving does these things, so
saved_model.pb is edited afterwards. `python -m benchmarks.served` times TFP with and without it.

- TensorFlow saves a signature as one function call, and a session runs the whole call whichever
  outputs are fetched. Once it is edited, the session computes only those.
- Waking other threads takes longer than a whole request of one row. A matrix product does so if
  its kernel is large, unless it is fused with its bias. But on CPUs where TensorFlow uses oneDNN,
  a fused product always does. So small products are kept unfused, and a kernel that is a few times
  too large is cut into small ones.
- oneDNN multiplies by a still larger kernel more slowly if it sees that it is a constant.
"""

from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

# Marks a function, and each call of it, that must be compiled.
XLA_ATTRIBUTE = "_XlaMustCompile"
# With a larger kernel, a product that isn't fused wakes other threads even for one row.
_SMALL_KERNEL = 128 * 128
# More or narrower pieces of a kernel would cost a large batch more than they save a small one.
_MOST_PIECES, _LEAST_PIECE_COLUMNS = 16, 32


def optimize_for_sessions(folder: Path, has_constant_weights: bool) -> None:
    """Rewrites the SavedModel in `folder`, and drops what a CPU server would fail on."""
    file = folder / "saved_model.pb"
    saved_model = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    (meta_graph,) = saved_model.meta_graphs
    for name in sorted(meta_graph.signature_def):
        if name != "__saved_model_init_op":
            _separate_outputs(meta_graph, name)
    for function in meta_graph.graph_def.library.function:
        for product in [node for node in function.node_def if node.op == "MatMul"]:
            _tune_product(product, function, has_constant_weights)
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


def _tune_product(product: Any, function: Any, has_constant_weights: bool) -> None:
    """By the size of its kernel: keeps a `MatMul` unfused, cuts it, or hides its constant."""
    kernel = _shape_of(product.input[1], function)
    if not kernel.is_fully_defined():
        return
    if kernel.num_elements() <= _SMALL_KERNEL:
        for node in list(function.node_def):
            if node.op == "BiasAdd" and node.input[0] == f"{product.name}:product:0":
                # Unlike an `Identity`, this op isn't optimised away.
                _pass_input_through("EnsureShape", "T", node, 0, function)
    elif has_constant_weights:  # A session would cut a variable again for every request.
        rows, columns = kernel
        width = _SMALL_KERNEL // rows
        is_transposed = "transpose_b" in product.attr and product.attr["transpose_b"].b
        if not is_transposed and width >= _LEAST_PIECE_COLUMNS and width * _MOST_PIECES >= columns:
            widths = [min(width, columns - start) for start in range(0, columns, width)]
            _cut_into_pieces(product, widths, function)
        else:  # oneDNN doesn't take the output of this op for a constant.
            _pass_input_through("PlaceholderWithDefault", "dtype", product, 1, function)


def _pass_input_through(op: str, type_name: str, node: Any, index: int, function: Any) -> None:
    """Puts `op`, which changes no value, before input `index` of `node`."""
    new = function.node_def.add(name=f"{node.name}/{op}", op=op, input=[node.input[index]])
    new.attr[type_name].CopyFrom(node.attr["T"])
    new.attr["shape"].shape.CopyFrom(_shape_of(node.input[index], function).as_proto())
    node.input[index] = f"{new.name}:output:0"


def _cut_into_pieces(product: Any, widths: list[int], function: Any) -> None:
    """Makes `product` a concatenation of products, each with `widths` columns of its kernel."""
    name, add_node = product.name, function.node_def.add
    for suffix, value in (("widths", widths), ("axis", 1)):
        constant = add_node(name=f"{name}/{suffix}", op="Const")
        constant.attr["dtype"].type = tf.int32.as_datatype_enum
        constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf.int32))
    inputs = [product.input[1], f"{name}/widths:output:0", f"{name}/axis:output:0"]
    split = add_node(name=f"{name}/split", op="SplitV", input=inputs, attr={"T": product.attr["T"]})
    split.attr["num_split"].i, split.attr["Tlen"].type = len(widths), tf.int32.as_datatype_enum

    product.attr.pop("_output_shapes", None)
    inputs = []
    for index in range(len(widths)):
        piece = add_node()
        piece.CopyFrom(product)
        piece.name, piece.input[1] = f"{name}/{index}", f"{split.name}:output:{index}"
        inputs.append(f"{piece.name}:product:0")
    product.Clear()
    product.name, product.op = name, "ConcatV2"
    product.input.extend([*inputs, f"{name}/axis:output:0"])
    product.attr["T"].CopyFrom(split.attr["T"])
    product.attr["N"].i = len(widths)
    # The two ops have different names for their output.
    for node in function.node_def:
        node.input[:] = [f"{name}:output:0" if x == f"{name}:product:0" else x for x in node.input]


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
