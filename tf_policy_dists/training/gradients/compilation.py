"""Turns the trainer's functions into programs that start quickly and repeat their results.

A long run's update is compiled by XLA. A short run's would never earn back those seconds, so it
runs as a plain graph, edited so that it always adds in the same order.

TensorFlow keeps every XLA program until the process ends, at tens of megabytes each, and looks it
up by its function's name. Each trace gets a new name, so each run would add its own programs. Here
a trace that computes the same as an earlier one calls the earlier one, on its own variables.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import optree
import tensorflow as tf

# XLA takes seconds to compile an update. A run that learns from fewer rows never earns them back.
XLA_MIN_ROWS = 250_000

# Grappler, TensorFlow's graph optimiser, takes time and makes these graphs no faster. It would also
# merge additions into the AddN ops that `_make_repeatable` removes.
_WITHOUT_GRAPPLER = tf.compat.v1.ConfigProto(
    graph_options={
        "rewrite_options": {"disable_meta_optimizer": True},
        "optimizer_options": {"opt_level": "L0"},
    }
).SerializeToString()
# Ends the name of a function's edited copy.
_EDITED = "_repeatable"
# Attributes of a node that hold generated names, and don't change what the node computes.
_NAMING_ATTRIBUTES = ("_class", "_gradient_op_type")

# By fingerprint. These hold no variable: they take their run's variables as arguments.
_SHARED: dict[str, Any] = {}


def xla_pays(settings: Any, policy: keras.Model) -> bool:
    """Whether a behaviour's settings allow XLA, and its updates would take less time with it.

    The answer doesn't depend on a clock, so that one seed gives one result.
    """
    hyper = settings.hyperparameters
    if hasattr(hyper, "steps_per_update"):
        uses_of_a_step = hyper.batch_size / hyper.steps_per_update
    else:
        uses_of_a_step = getattr(hyper, "num_epoch", 1)
    # On a CPU, XLA's convolutions in a loop are several times slower than TensorFlow's own.
    has_convolutions = any(weight.ndim > 3 for weight in policy.weights)
    if has_convolutions and not tf.config.get_visible_devices("GPU"):
        return False
    return settings.jit_compile and settings.max_steps * uses_of_a_step >= XLA_MIN_ROWS


def as_tf_function(function: Callable[..., Any], jit_compile: bool = False) -> Any:
    """`function` as a `tf.function`, with a program of its own."""
    # Given a plain method, TensorFlow would take a program's fifth run for retracing, and warn.
    return tf.function(functools.partial(function), autograph=False, jit_compile=jit_compile)


def shared_program(function: Callable[..., Any], jit_compile: bool) -> Callable[..., Any]:
    """`function`, traced at its first call with each set of shapes. See `Program`.

    Arguments are by position. They are nests of arrays, dense tensors, numbers and Nones.
    """
    programs: dict[Any, Program] = {}

    def call(*arguments: Any) -> Any:
        leaves, layout = optree.tree_flatten(arguments)  # type: ignore[arg-type,var-annotated]
        arrays = [x if hasattr(x, "shape") else tf.constant(x) for x in leaves]
        key = layout, *((tuple(x.shape), x.dtype) for x in arrays)
        if key not in programs:
            specs = [tf.TensorSpec(x.shape, x.dtype) for x in arrays]
            programs[key] = Program(lambda *x: function(*layout.unflatten(x)), specs, jit_compile)
        return programs[key](*arrays)

    return call


class Program:
    """One trace of a function, which is quicker to call than a `tf.function`.

    Args:
        function: From tensors to a nest of tensors and Nones, with at least one tensor.
        specs: A `tf.TensorSpec` for each argument. Without XLA, open sizes cost nothing.
        jit_compile: Whether to compile with XLA.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        specs: Sequence[tf.TensorSpec],
        jit_compile: bool = False,
    ) -> None:
        # An import keeps a function's writes to variables only if the graph calls that function.
        caller = as_tf_function(as_tf_function(function, jit_compile))
        # The trace is kept, since it owns the Python side of any `tf.numpy_function` in the graph.
        self._traced = traced = caller.get_concrete_function(*specs)
        assert traced.outputs, "Without a result, the call would be pruned."
        self._layout = optree.tree_structure(traced.structured_outputs)
        self._captures = list(traced.captured_inputs)
        self._call = functools.partial(
            tf.raw_ops.StatefulPartitionedCall,
            Tout=[tensor.dtype for tensor in traced.outputs],
            f=_shared_copy(traced, jit_compile),
            config_proto=_WITHOUT_GRAPPLER,
        )

    def __call__(self, *arrays: Any) -> Any:
        """The function's result, given an array or a tensor that fits each of `specs`."""
        # One argument that isn't a tensor would make TensorFlow check all the captures in Python.
        tensors = [tf.constant(x) if isinstance(x, np.ndarray | np.generic) else x for x in arrays]
        return self._layout.unflatten(self._call(args=tensors + self._captures))


def _shared_copy(traced: Any, jit_compile: bool) -> Any:
    """The first trace that computed the same, as a function of its inputs and then its captures."""
    graph_def = traced.graph.as_graph_def()
    library = {function.signature.name: function for function in graph_def.library.function}
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in traced.inputs]
    # A variable's shape isn't in any node, yet TensorFlow optimises a function for it.
    by_handle = {variable.handle.ref(): variable.shape for variable in traced.variables}
    shapes = [by_handle.get(tensor.ref()) for tensor in traced.captured_inputs]
    key = f"{specs} {shapes} {_fingerprint(traced.function_def, library)}"
    if key not in _SHARED:
        if not jit_compile:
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
            node.attr["config_proto"].s = _WITHOUT_GRAPPLER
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
