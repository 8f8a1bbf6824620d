"""Compiles the trainer's functions, so that runs in one process share their XLA programs.

TensorFlow keeps every XLA program until the process ends, at tens of megabytes each, and looks it
up by its function's name. Each trace gets a new name, so each run would add its own programs. Here
a trace that computes the same as an earlier one calls the earlier one, on its own variables.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

# Attributes of a node that hold generated names, and don't change what the node computes.
_NAMING_ATTRIBUTES = ("_class", "_gradient_op_type")

# By fingerprint. A program holds no variable: it takes its run's variables as arguments.
_PROGRAMS: dict[str, Any] = {}


def as_tf_function(function: Callable[..., Any], jit_compile: bool = False) -> Any:
    """`function` as a `tf.function`, with a program of its own."""
    # Given a plain method, TensorFlow would take a program's fifth run for retracing, and warn.
    return tf.function(functools.partial(function), autograph=False, jit_compile=jit_compile)


def shared_program(function: Callable[..., Any], jit_compile: bool) -> Any:
    """Like `as_tf_function`, but under XLA it calls any earlier program that computes the same.

    Arguments are by position. They and the results are nests of dense tensors and Nones. The call
    only runs if one of its results is used, so it doesn't suit every function of a user.
    """
    if not jit_compile:
        return as_tf_function(function)

    def call_program(*arguments: Any) -> Any:
        in_xla = as_tf_function(function, jit_compile=True)
        traced = as_tf_function(in_xla).get_concrete_function(*arguments)
        assert traced.outputs, "Without a result, the call would be pruned."
        tensors = filter(tf.is_tensor, tf.nest.flatten(arguments))
        outputs = iter(_program_for(traced)(*tensors, *traced.captured_inputs))
        return tf.nest.map_structure(
            lambda output: None if output is None else next(outputs), traced.structured_outputs
        )

    return as_tf_function(call_program)


def _program_for(traced: Any) -> Any:
    """The first trace that computed the same, as a function of its inputs and then its captures."""
    graph_def = traced.graph.as_graph_def()
    library = {function.signature.name: function for function in graph_def.library.function}
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in traced.inputs]
    # A variable's shape isn't in any node, yet TensorFlow optimises a function for it.
    by_handle = {variable.handle.ref(): variable.shape for variable in traced.variables}
    shapes = [by_handle.get(tensor.ref()) for tensor in traced.captured_inputs]
    key = f"{specs} {shapes} {_fingerprint(traced.function_def, library)}"
    if key not in _PROGRAMS:
        inputs, outputs = ([x.name for x in tensors] for tensors in (traced.inputs, traced.outputs))
        # The imported copy keeps the functions' names, but no reference to the run's networks.
        _PROGRAMS[key] = tf.compat.v1.wrap_function(
            lambda *tensors: tf.graph_util.import_graph_def(
                graph_def, dict(zip(inputs, tensors, strict=True)), outputs
            ),
            specs,
        )
    return _PROGRAMS[key]


def _fingerprint(function: Any, library: Mapping[str, Any]) -> str:
    """A hash of a `FunctionDef` and of those that it calls, with numbers in place of all names."""
    signature = function.signature
    parts = [*signature.input_arg, *function.node_def]
    numbers = {part.name: number for number, part in enumerate(parts)}

    def source(tensor_name: str) -> tuple[int, str]:
        node, _, output = tensor_name.partition(":")
        return numbers[node], output

    def attribute(value: Any) -> Any:
        called = [value.func] if value.HasField("func") else value.list.func
        hashes = [_fingerprint(library[each.name], library) for each in called]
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
