"""Edits a saved graph, so that a session computes only the outputs that a request fetches.

This file is a trick, kept for its speed. TensorFlow saves a signature as one function call, and
TF Serving's session runs the whole call whichever outputs are fetched. No option of saving changes
that, so saved_model.pb is edited afterwards. Without the edit, a request for an action and its
log-prob takes a quarter to a half longer on one row (`python -m benchmarks.served`).

`tf.saved_model.load` ignores the added nodes.
"""

from pathlib import Path
from typing import Any

from tensorflow.core.protobuf import saved_model_pb2

# Marks a function, and each call of it, that must be compiled.
XLA_ATTRIBUTE = "_XlaMustCompile"


def optimize_for_sessions(folder: Path) -> None:
    """Rewrites the SavedModel in `folder`, and drops what a CPU server would fail on."""
    file = folder / "saved_model.pb"
    saved_model = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    (meta_graph,) = saved_model.meta_graphs
    for name in sorted(meta_graph.signature_def):
        if name != "__saved_model_init_op":
            _separate_outputs(meta_graph, name)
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
