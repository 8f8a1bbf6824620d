"""Cuts an ONNX graph down to some outputs: ONNX Runtime runs every node, whatever is fetched.

`onnx.utils.Extractor` makes the same cut, but a small install has protobuf and no `onnx`. So this
module declares the few fields of onnx.proto that it reads. Protobuf keeps the others as they are.
"""

from collections.abc import Sequence
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

# For each message: the name, number and message type of its fields. A type of None is a string.
_SCHEMA: dict[str, list[tuple[str, int, str | None]]] = {
    "Model": [("graph", 7, "Graph")],
    "Graph": [("node", 1, "Node"), ("initializer", 5, "Tensor"), ("output", 12, "Value")],
    "Node": [("input", 1, None), ("output", 2, None), ("op_type", 4, None)],
    "Tensor": [("name", 8, None)],
    "Value": [("name", 1, None)],
}
_SINGLE_FIELDS = ("graph", "name", "op_type")
# The body of one of these ops may read tensors that its node doesn't list as inputs, so a graph
# that has one is left whole.
_CONTROL_FLOW_OPS = ("If", "Loop", "Scan", "SequenceMap")


def keep_outputs(content: bytes, outputs: Sequence[str]) -> bytes:
    """Returns the content of an .onnx file, without what the named `outputs` don't need."""
    model = _Model.FromString(content)
    graph, needed = model.graph, set(outputs)
    if any(node.op_type in _CONTROL_FLOW_OPS for node in graph.node):
        return content
    for index in reversed(range(len(graph.node))):  # ONNX lists nodes in running order.
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(graph.node[index].input)
    for entries, kept in ((graph.initializer, needed), (graph.output, outputs)):
        for index in reversed(range(len(entries))):
            if entries[index].name not in kept:
                del entries[index]
    return model.SerializeToString()


def _model_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="pruning.proto", package="pruning")
    kinds = descriptor_pb2.FieldDescriptorProto
    for message, fields in _SCHEMA.items():
        add_field = file.message_type.add(name=message).field.add
        for name, number, type_name in fields:
            add_field(
                name=name,
                number=number,
                label=kinds.LABEL_OPTIONAL if name in _SINGLE_FIELDS else kinds.LABEL_REPEATED,
                type=kinds.TYPE_MESSAGE if type_name else kinds.TYPE_STRING,
                type_name=type_name,
            )
    return message_factory.GetMessages([file])["pruning.Model"]


_Model = _model_class()
