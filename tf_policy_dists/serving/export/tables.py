"""Puts a model's lookup tables into a LiteRT or ONNX file, and refuses the layers that can't go.

Both formats have a table from strings to int64, and one back. Integer keys are found by bisection,
in ordinary ops.
"""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.acting.runtime import Arrays
from tf_policy_dists.model import graphs
from tf_policy_dists.model.graphs import FIND, Specs, Tensors, table_entries
from tf_policy_dists.serving.export.checks import repeated

# The ops that may take or give strings in each format.
LITERT_STRING_OPS = {
    *("Placeholder", "Const", "Identity", "Shape", FIND),
    *("Reshape", "Squeeze", "ExpandDims", "StridedSlice", "Tile"),
}
ONNX_STRING_OPS = {*LITERT_STRING_OPS, "ConcatV2", "GatherV2", "Pack"}
_TRIAL_KEYS = 16
# Marks an op that has a `tf.custom_gradient`.
_GRADIENT = "_gradient_op_type"


def check_lookups(
    function: Any, model: keras.Model, format_name: str, string_ops: set[str]
) -> None:
    """Raises ValueError, naming the layers, if a concrete function needs TensorFlow's text ops."""
    layers = {
        found.name: found
        for found in tf.train.TrackableView(model).descendants()
        if isinstance(found, keras.Layer)
    }
    faults: dict[str, str] = {}
    for op_name, fault in _faults(function, layers, string_ops):
        layer = _layer_of(op_name, layers) or model
        faults.setdefault(f"{type(layer).__name__} {layer.name!r}", fault)
    if faults:
        raise ValueError(
            f"{format_name} can't run some of the model's preprocessing, so nothing was written. "
            + "".join(f"{label} {fault}. " for label, fault in faults.items())
            + "export_saved_model takes every layer."
        )


def _faults(
    function: Any, layers: dict[str, Any], string_ops: set[str]
) -> Iterator[tuple[str, str]]:
    """Yields the name of each op that can't be converted, with the cause and a remedy."""
    needed = graphs.ancestors(function.outputs)
    for op in filter(needed.__contains__, function.graph.get_operations()):
        layer = _layer_of(op.name, layers)
        buckets = getattr(layer, "num_oov_indices", 1)
        is_hash = op.type.startswith(("StringToHash", "SparseCross", "AsString"))
        has_strings = any(x.dtype == tf.string for x in (*op.inputs, *op.outputs))
        is_lacking = has_strings and op.type not in string_ops and not _has_rule(op)
        if op.type == FIND and buckets == 0 and not layer.invert:
            yield op.name, "must fail on an unknown token, and a file can't: set num_oov_indices=1"
        elif op.type == FIND and getattr(layer, "sparse", False):
            yield op.name, "gives a sparse tensor: set sparse=False"
        elif is_hash and buckets > 1:
            yield op.name, "hashes unknown tokens with TensorFlow's hash: set num_oov_indices=1"
        elif is_hash and isinstance(layer, keras.layers.Hashing | keras.layers.HashedCrossing):
            yield op.name, "needs TensorFlow's hash: use a lookup layer, or hash outside the model"
        elif op.type.startswith("SparseCross") or is_lacking:
            remedy = "do that step outside the model, or on the indices from a StringLookup"
            yield op.name, f"needs TensorFlow's {op.type} on strings: {remedy}"
    for node in graphs.nodes(function.graph, nested_only=True):
        if node.op == FIND:
            yield node.name, "looks up inside a `tf.function` or a loop: call it outside"


def _has_rule(op: tf.Operation) -> bool:
    """Whether a rule below turns this op on strings into a lookup."""
    if op.type in ("Equal", "NotEqual"):
        return any(_one_constant(x) is not None for x in op.inputs)
    return _masked_lookup(op) is not None


def _layer_of(op_name: str, layers: dict[str, Any]) -> Any:
    """The innermost layer in an op's name, or None. Keras adds a number to each layer's name."""
    for scope in reversed(op_name.split("/")[:-1]):
        stem, _, number = scope.rpartition("_")
        for name in (stem if number.isdigit() else scope, scope):
            if name in layers:
                return layers[name]
    return None


def _one_constant(tensor: tf.Tensor) -> Any:
    """The value of a constant scalar. None for any other tensor."""
    value = tf.get_static_value(tensor) if tensor.shape.rank == 0 else None
    return None if value is None else np.asarray(value, tensor.dtype.as_numpy_dtype)


def _lookup(op: tf.Operation, _: Any, tokens: tf.Tensor, default: tf.Tensor) -> tf.Tensor:
    return _mapped(tokens, *table_entries(op), _one_constant(default))


def _masked_lookup(select: tf.Operation) -> tuple[tf.Operation, Any, Any] | None:
    """Reads `where(tokens == key, value, lookup(tokens))` as the lookup's op, `key` and `value`."""
    if select.type != "SelectV2":
        return None
    is_key, value, found = select.inputs
    if (is_key.op.type, found.op.type) != ("Equal", FIND):
        return None
    key, value = _one_constant(is_key.op.inputs[1]), _one_constant(value)
    is_match = is_key.op.inputs[0] is found.op.inputs[1] and key is not None and value is not None
    return (found.op, key, value) if is_match else None


def _lookup_with_mask(op: tf.Operation, is_key: tf.Tensor, *_: Any) -> tf.Tensor | None:
    """Adds a lookup layer's mask token to its table, since LiteRT can't select strings."""
    if op.outputs[0].dtype != tf.string or (match := _masked_lookup(op)) is None:
        return None
    find, key, value = match
    keys, values = table_entries(find)
    keys, values = np.append(keys[keys != key], key), np.append(values[keys != key], value)
    return _mapped(is_key.op.inputs[0], keys, values, _one_constant(find.inputs[2]))


def _equals_string(op: tf.Operation, *sides: tf.Tensor) -> tf.Tensor | None:
    """Compares with a constant string through a table, since ONNX's `Equal` takes no strings."""
    for tokens, other in (sides, sides[::-1]):
        if tokens.dtype == tf.string and (key := _one_constant(other)) is not None:
            is_key = _mapped(tokens, key[None], np.ones(1, np.int32), np.int32(0))
            return tf.equal(is_key, int(op.type == "Equal"))
    return None


def _count_by_one_hot(op: tf.Operation, indices: tf.Tensor, size: Any, weights: Any) -> Any:
    """Writes the op behind a multi-hot or count encoding with one-hot vectors."""
    # Keras asks for min(depth, max(depth, ...)) bins.
    depth = tf.get_static_value(size.op.inputs[0]) if size.op.type == "Minimum" else None
    at_least = size.op.inputs[1].op if depth is not None else None
    if not at_least or at_least.type != "Maximum" or weights.shape.num_elements() != 0:
        return None
    if tf.get_static_value(at_least.inputs[0]) != depth:
        return None
    counts = tf.reduce_sum(_float_one_hot(indices, int(depth)), -2)
    return tf.cast(tf.minimum(counts, 1) if op.get_attr("binary_output") else counts, weights.dtype)


def _integer_one_hot(op: tf.Operation, indices: tf.Tensor, *arguments: tf.Tensor) -> Any:
    """For a one-hot of int64, tf2onnx stores an identity matrix, and fails on a mask token."""
    depth, on, off = map(tf.get_static_value, arguments)
    if op.outputs[0].dtype != tf.int64 or depth is None or (on, off) != (1, 0):
        return None
    return tf.cast(_float_one_hot(indices, int(depth), op.get_attr("axis")), tf.int64)


def _float_one_hot(indices: tf.Tensor, depth: int, axis: int = -1) -> tf.Tensor:
    # A mask token has a huge index, which a cast could wrap into the range.
    indices = tf.where(indices >= depth, tf.constant(depth, indices.dtype), indices)
    return tf.one_hot(tf.cast(indices, tf.int32), depth, axis=axis)


def _mapped(tokens: tf.Tensor, keys: np.ndarray, values: np.ndarray, default: Any) -> tf.Tensor:
    """The value of each token's key, or `default` for a token that is no key."""
    flat, places = tf.reshape(tokens, [-1]), np.arange(len(keys), dtype=np.int64)
    order = np.argsort(keys)
    keys, values = keys[order], values[order]
    if tokens.dtype != tf.string:
        place = _bisect(flat, keys)
    else:
        place = _find_in_table(flat, keys, places, np.int64(len(keys)))
    if values.dtype != object:
        found = tf.gather(np.append(values, default), place)
    else:
        found = _find_in_table(tf.cast(place, tf.int64), places, values, default)
    return tf.reshape(found, tf.shape(tokens))


def _bisect(tokens: tf.Tensor, sorted_keys: np.ndarray) -> tf.Tensor:
    """The place of each token [M] among the keys, or else the number of keys."""
    keys, place, left = tf.constant(sorted_keys), tf.zeros([1], tf.int32), len(sorted_keys)
    while left > 1:
        middle = place + left // 2
        # tf2onnx keeps `>=` exact, but rounds the integers of a `<` to float32.
        place = tf.where(tokens >= tf.gather(keys, middle), middle, place)
        left -= left // 2
    return tf.where(tf.equal(tokens, tf.gather(keys, place)), place, len(sorted_keys))


def _find_in_table(tokens: tf.Tensor, keys: np.ndarray, values: np.ndarray, default: Any) -> Any:
    """Looks `tokens` [M] up in a table that the graph itself fills."""
    entries = {"keys": tf.constant(keys), "values": tf.constant(values)}
    # The converters tell tables apart by name.
    name = hashlib.sha256(repr((keys.tolist(), values.tolist())).encode()).hexdigest()
    dtypes = {"key_dtype": entries["keys"].dtype, "value_dtype": entries["values"].dtype}
    table = tf.raw_ops.HashTableV2(shared_name=name, **dtypes)
    with tf.control_dependencies([tf.raw_ops.LookupTableImportV2(table_handle=table, **entries)]):
        found = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=tokens, default_value=default)
    found.set_shape(tokens.shape)
    return found


TABLE_RULES: dict[str, Callable[..., Any]] = {
    FIND: _lookup,
    "SelectV2": _lookup_with_mask,
    "Equal": _equals_string,
    "NotEqual": _equals_string,
    "OneHot": _integer_one_hot,
    "DenseBincount": _count_by_one_hot,
}


def filled_tables(function: Any) -> dict[bytes, list[Any]]:
    """The keys and the values of each table that the graph of `function` fills, by its name."""
    return {
        table.op.get_attr("shared_name"): [tf.get_static_value(x).tolist() for x in entries]
        for table, *entries in (op.inputs for op in _imports(function))
    }


def _imports(function: Any) -> list[tf.Operation]:
    return [op for op in function.graph.get_operations() if op.type == "LookupTableImportV2"]


def without_model_tables(traced: Any, specs: Specs) -> Any:
    """Traces a copy of the ops that the outputs of `traced` need.

    A `tf.function` keeps a lookup whose result nothing reads, and the converters would fail on it.
    """
    function = traced.get_concrete_function()
    imports = _imports(function)
    needed = graphs.ancestors([*function.outputs, *(x for op in imports for x in op.inputs)])
    kept = {op.name for op in (*needed, *imports)}
    whole = function.graph.as_graph_def(add_shapes=True)
    part = tf.compat.v1.GraphDef(versions=whole.versions, library=whole.library)
    for node in (node for node in whole.node if node.name in kept):
        # An input "^name" only waits for that op.
        node.input[:] = [name for name in node.input if name[0] != "^" or name[1:] in kept]
        if _GRADIENT in node.attr:  # It belongs to the first graph, and acting needs no gradient.
            del node.attr[_GRADIENT]
        part.node.append(node)

    def copy(inputs: Tensors) -> Tensors:
        for variable in function.variables:
            variable.read_value()  # The converters freeze only the variables that a trace has read.
        values = [*tf.nest.flatten(inputs), *function.captured_inputs]
        capture = tf.compat.v1.get_default_graph().capture
        pairs = zip(function.inputs, values, strict=True)
        fed = {old.name: capture(new) for old, new in pairs if old.op in needed}
        outputs = tf.graph_util.import_graph_def(part, fed, [x.name for x in function.outputs])
        return tf.nest.pack_sequence_as(function.structured_outputs, outputs)

    return graphs.trace(copy, specs)


def token_trials(function: Any, example: Arrays) -> Iterator[Arrays]:
    """For each input that a table reads: copies of `example` with known tokens, then others."""
    inputs = dict(zip(sorted(example), function.inputs, strict=False))
    for op in function.graph.get_operations():
        source = graphs.origin(op.inputs[1], graphs.LAYOUT_OPS) if op.type == FIND else None
        if name := graphs.input_behind(source, inputs):
            keys, row = np.sort(table_entries(op)[0]), example[name]
            known = keys[np.linspace(0, len(keys) - 1, min(len(keys), _TRIAL_KEYS), dtype=int)]
            others = (
                [b"", "\N{SNOWMAN}?".encode()] if row.dtype == object else [0, -1, keys[-1] ^ 1]
            )
            for tokens in (known, np.array(others, keys.dtype)):
                rows = repeated(example, len(tokens))
                rows[name].T[...] = tokens
                yield rows
