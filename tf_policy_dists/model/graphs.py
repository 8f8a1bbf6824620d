"""Traces functions of named tensors, and follows tensors through the traced graph."""

import hashlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

Tensors = dict[str, tf.Tensor]
Specs = dict[str, tf.TensorSpec]

# The type of the op that looks keys up in a table.
FIND = "LookupTableFindV2"
CASTS = ("Cast", "Identity")
# Ops that change the layout of a tensor and keep its values.
LAYOUT_OPS = (*CASTS, "Reshape", "Squeeze", "ExpandDims", "StridedSlice")
_KEEP_INFINITY = {
    *LAYOUT_OPS,
    *("Transpose", "Slice", "Split", "SplitV"),
    *("ConcatV2", "Pack", "Unpack", "Pad", "ReverseV2", "SpaceToBatchND"),
    *("AddV2", "BiasAdd", "Sub", "Mul", "RealDiv", "Neg", "Sum", "Mean", "AvgPool"),
}
# How the types of the ops that multiply by weights start.
_PRODUCTS = (
    *("MatMul", "BatchMatMul", "Einsum", "Conv", "DepthwiseConv"),
    "TensorListFromTensor",  # Feeds the loop of a recurrent layer.
    *("PartitionedCall", "StatefulPartitionedCall"),  # A nested function, which may hold any op.
)


def trace(function: Callable[[Tensors], Any], specs: Specs) -> Any:
    """Returns `function` as a `tf.function` of one dict of tensors, already traced."""
    traced = tf.function(function, input_signature=[specs], autograph=False)
    traced.get_concrete_function()
    return traced


def nodes(graph: tf.Graph, nested_only: bool = False) -> list[Any]:
    """The `NodeDef`s of `graph`, and those of the functions and loop bodies that it calls."""
    definition = graph.as_graph_def()
    nested = [node for function in definition.library.function for node in function.node_def]
    return nested if nested_only else [*definition.node, *nested]


def table_handles(function: Any) -> list[tf.Tensor]:
    """The resources of a concrete function that are no variables, such as lookup tables."""
    variables = {id(variable.handle) for variable in function.variables}
    resources = (tensor for tensor in function.captured_inputs if tensor.dtype == tf.resource)
    return [handle for handle in resources if id(handle) not in variables]


def lookups(graph: tf.Graph) -> dict[tf.Operation, tf.Tensor]:
    """Each op of a traced `graph` that looks keys up in a captured table, with its eager handle."""
    handles = {id(inner): outer for outer, inner in graph.captures}
    finds = (op for op in graph.get_operations() if op.type == FIND)
    return {op: handles[id(op.inputs[0])] for op in finds if id(op.inputs[0]) in handles}


def table_entries(find: tf.Operation) -> tuple[np.ndarray, np.ndarray]:
    """The keys and the values of the table of one of `lookups`, by value and then by key."""
    handle, dtypes = lookups(find.graph)[find], (find.inputs[1].dtype, find.outputs[0].dtype)
    with tf.init_scope():
        if not tf.raw_ops.LookupTableSizeV2(table_handle=handle):  # It may not be initialised.
            return np.zeros(0, dtypes[0].as_numpy_dtype), np.zeros(0, dtypes[1].as_numpy_dtype)
        entries = tf.raw_ops.LookupTableExportV2(
            table_handle=handle, Tkeys=dtypes[0], Tvalues=dtypes[1]
        )
        keys, values = (x.numpy() for x in entries)
    order = np.lexsort((keys, values.reshape(len(keys), -1)[:, 0]))
    return keys[order], values[order]


def fingerprint(function: Any) -> list[str]:
    """For each output of a concrete function, a hash of the ops and the values that it comes from.

    Two functions with equal fingerprints compute the same. Names and unused ops don't count.
    """
    library = {x.signature.name: x for x in function.graph.as_graph_def().library.function}
    variables = {id(variable.handle): variable for variable in function.variables}
    tables = {id(handle): op for op, handle in lookups(function.graph).items()}

    def hashed(*parts: Any) -> str:
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def of_capture(tensor: tf.Tensor) -> Any:
        value = variables.get(id(tensor), tensor)
        if id(value) in tables:
            return hashed(*(x.tolist() for x in table_entries(tables[id(value)])))
        if value.dtype == tf.resource:  # Its contents can't be read.
            return id(value)
        return hashlib.sha256(tf.io.serialize_tensor(value).numpy()).hexdigest()

    def of_attribute(value: Any) -> Any:
        called = [value.func] if value.HasField("func") else value.list.func
        hashes = [of_outputs(library[each.name], []) for each in called]
        return hashes or value.SerializeToString(deterministic=True)

    def of_outputs(definition: Any, captures: list[Any]) -> list[str]:
        names = [argument.name for argument in definition.signature.input_arg]
        known = dict(zip(names, [*range(len(names) - len(captures)), *captures], strict=True))

        def of_tensor(name: str) -> str:
            node, _, output = name.partition(":")
            return hashed(known[node], output)

        for node in definition.node_def:  # In the order of their creation, so inputs come first.
            attributes = [(k, of_attribute(x)) for k, x in node.attr.items() if k[0] != "_"]
            inputs = [of_tensor(name) for name in node.input if not name.startswith("^")]
            known[node.name] = hashed(node.op, sorted(attributes), inputs)
        return [of_tensor(definition.ret[x.name]) for x in definition.signature.output_arg]

    return of_outputs(function.function_def, list(map(of_capture, function.captured_inputs)))


def origin(value: Any, through: Collection[str] = CASTS) -> Any:
    """The tensor that `value` was made from, by ops of the types `through` alone."""
    while tf.is_symbolic_tensor(value) and value.op.type in through:
        value = value.op.inputs[0]
    return value


def input_behind(value: object, inputs: Tensors) -> str | None:
    """The name of the input that `value` is, apart from casts. None if it is no input."""
    source = origin(value)
    return next((name for name, candidate in inputs.items() if candidate is source), None)


def ancestors(tensors: Iterable[tf.Tensor], ends: Iterable[tf.Tensor] = ()) -> set[tf.Operation]:
    """Every op that `tensors` are computed from, with the ops of `ends` but none behind those."""
    seen = {tensor.op for tensor in ends}
    pending = list({tensor.op for tensor in tensors} - seen)
    seen.update(pending)
    while pending:
        unseen = {tensor.op for tensor in pending.pop().inputs} - seen
        seen |= unseen
        pending += unseen
    return seen


def inputs_reached(
    outputs: Iterable[tf.Tensor], inputs: Tensors, ends: Iterable[tf.Tensor] = ()
) -> set[str]:
    """The names of the inputs that any of `outputs` is computed from, other than through `ends`."""
    ops = ancestors(outputs, ends)
    return {name for name, tensor in inputs.items() if tensor.op in ops}


def batch_size(inputs: Tensors) -> tf.Tensor:
    """The size of the leading axis, which all inputs share."""
    return tf.shape(next(iter(inputs.values())))[0]


def wire_dtype(dtype: tf.DType) -> tf.DType:
    """The dtype in which an export takes and gives `dtype`: a usual one that holds every value."""
    if dtype.is_floating:
        return tf.float64 if dtype == tf.float64 else tf.float32
    if dtype.is_integer:
        return next(wide for wide in (tf.int32, tf.int64, tf.uint64) if dtype.max <= wide.max)
    return dtype


def inputs_that_must_be_finite(inputs: Tensors) -> set[str]:
    """The names of the traced `inputs` in which an infinity would reach a product with weights.

    Such a product adds inf to -inf, and a ReLU may then hide the NaN. Elsewhere an infinity can be
    meant: a range sensor's reading that the model clips, or a logit of -inf.
    """
    return {name for name, tensor in inputs.items() if _reaches_product(tensor)}


def _reaches_product(source: tf.Tensor) -> bool:
    pending = [source]
    seen: set[tf.Operation] = set()
    while pending:
        tensor = pending.pop()
        for op in set(tensor.consumers()) - seen:
            if op.type.startswith(_PRODUCTS):
                return True
            is_divisor = op.type == "RealDiv" and op.inputs[0] is not tensor
            if op.type in _KEEP_INFINITY and not is_divisor:
                seen.add(op)
                pending += op.outputs
    return False
