"""Edits a traced graph so that it repeats its results, and shares it among the runs of a process.

This works on TensorFlow's graph messages. It is a trick, kept for measured speed and repeatability:

- Without XLA, the order in which a gradient's parts are added depends on the timing of threads, so
  one seed would give several results.
- TensorFlow keeps every XLA program until the process ends, at tens of megabytes each, and looks it
  up by its function's name. Each trace gets a new name, so each run would compile and keep its own.
  Here a trace that computes the same as an earlier one calls the earlier one, on its own variables.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

# Grappler, TensorFlow's graph optimiser, takes time and makes these graphs no faster. It would also
# merge additions into the AddN ops that `_make_repeatable` removes.
WITHOUT_GRAPPLER = tf.compat.v1.ConfigProto(
    graph_options={
        "rewrite_options": {"disable_meta_optimizer": True},
        "optimizer_options": {"opt_level": "L0"},
    }
).SerializeToString()
# Ends the name of a function's edited copy.
_EDITED = "_repeatable"
# Attributes of a node that hold generated names, and don't change what the node computes.
_NAMING_ATTRIBUTES = ("_class", "_gradient_op_type")

# The shared functions, by fingerprint. Each takes a run's variables as arguments, and holds none.
_SHARED: dict[str, Any] = {}


def shared_copy(traced: Any, in_xla: bool) -> Any:
    """A function that computes what `traced` does, from its inputs and then what it captured.

    Traces that differ only in their names and variables get the same function.
    """
    graph_def = traced.graph.as_graph_def()
    library = {function.signature.name: function for function in graph_def.library.function}
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in traced.inputs]
    # A variable's shape isn't in any node, yet TensorFlow optimises a function for it.
    by_handle = {variable.handle.ref(): variable.shape for variable in traced.variables}
    shapes = [by_handle.get(tensor.ref()) for tensor in traced.captured_inputs]
    key = f"{specs} {shapes} {_fingerprint(traced.function_def, library)}"
    if key not in _SHARED:
        if not in_xla:
            _make_repeatable(graph_def)
        inputs, outputs = ([x.name for x in tensors] for tensors in (traced.inputs, traced.outputs))
        # The imported copy has no reference to the run's networks.
        _SHARED[key] = tf.compat.v1.wrap_function(
            lambda *tensors: tf.graph_util.import_graph_def(
                graph_def, dict(zip(inputs, tensors, strict=True)), outputs
            ),
            specs,
        )
    return _SHARED[key]


def _make_repeatable(graph_def: Any) -> None:
    """Edits the functions that a graph calls, so that no result depends on the timing of threads.

    AddN, which sums the parts of a gradient, starts from whichever input no other op still needs.
    The order of two terms changes nothing, so each AddN becomes a chain of pairs.
    """
    nodes = list(graph_def.node)
    for function in graph_def.library.function:
        function.signature.name += _EDITED  # The original is still registered under its name.
        for node in [node for node in function.node_def if node.op == "AddN"]:
            while (count := node.attr["N"].i) > 2:
                pair = function.node_def.add()
                pair.CopyFrom(node)
                pair.name, pair.input[:] = f"{node.name}/pair_{count}", node.input[:2]
                node.input[:2] = [f"{pair.name}:sum:0"]
                pair.attr["N"].i, node.attr["N"].i = 2, count - 1
        nodes += function.node_def
    for node in nodes:
        if "config_proto" in node.attr:
            node.attr["config_proto"].s = WITHOUT_GRAPPLER
        # A loop runs faster as one op than as the switches and merges that would replace it.
        node.attr.pop("_lower_using_switch_merge", None)
        for value in node.attr.values():
            for called in _functions_in(value):
                called.name += _EDITED


def _functions_in(attribute: Any) -> Sequence[Any]:
    return [attribute.func] if attribute.HasField("func") else attribute.list.func


def _fingerprint(function: Any, library: Mapping[str, Any]) -> str:
    """A hash of a `FunctionDef` and of those that it calls, with numbers in place of all names."""
    signature = function.signature
    parts = [*signature.input_arg, *function.node_def]
    numbers = {part.name: number for number, part in enumerate(parts)}

    def source(tensor_name: str) -> tuple[int, str]:
        node, _, output = tensor_name.partition(":")
        return numbers[node], output

    def attribute(value: Any) -> Any:
        hashes = [_fingerprint(library[each.name], library) for each in _functions_in(value)]
        return hashes or value.SerializeToString(deterministic=True)

    def described(node: Any) -> tuple:
        return (
            node.op,
            node.device,
            [source(name) for name in node.input if not name.startswith("^")],
            sorted(numbers[name[1:]] for name in node.input if name.startswith("^")),
            sorted((k, attribute(x)) for k, x in node.attr.items() if k not in _NAMING_ATTRIBUTES),
        )

    description = (
        [argument.type for argument in signature.input_arg],
        [described(node) for node in function.node_def],
        [source(function.ret[output.name]) for output in signature.output_arg],
        sorted(numbers[name] for name in function.control_ret.values()),
    )
    return hashlib.sha256(repr(description).encode()).hexdigest()
