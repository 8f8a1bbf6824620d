"""Refuses graphs that a model server could not run."""

from typing import Any

_UNSERVABLE_OPS = {
    **dict.fromkeys(
        ("PyFunc", "PyFuncStateless", "EagerPyFunc"),
        "calls back into Python, which a server can't do. Write that step in TensorFlow ops",
    ),
    **dict.fromkeys(
        ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"),
        "changes a variable, which all requests would share. Pass state in and out, "
        "and leave random draws to the heads",
    ),
    **dict.fromkeys(
        ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"),
        "runs only on a GPU. Give that layer use_cudnn=False",
    ),
}


def check_servable(traced: Any) -> None:
    """Raises if a traced `tf.function` needs Python, or can't serve several requests at once."""
    graph = traced.get_concrete_function().graph.as_graph_def()
    nested = (node for function in graph.library.function for node in function.node_def)
    for node in (*graph.node, *nested):
        if node.op in _UNSERVABLE_OPS:
            raise ValueError(f"`model` can't be exported: {node.name} {_UNSERVABLE_OPS[node.op]}.")
