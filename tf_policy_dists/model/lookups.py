"""The lookup tables that a model reads, such as those of a `StringLookup`."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.model import graphs
from tf_policy_dists.model.contract import Contract

# The type of the op that looks keys up.
FIND = "LookupTableFindV2"


def known_keys(contract: Contract) -> dict[str, Any]:
    """For each input that feeds a table, a key that the table holds.

    A lookup may fail on any other value. An input that feeds several tables gets a key that they
    share, if there is one.
    """
    if not contract.reads_tables:
        return {}
    inputs: graphs.Tensors = {}

    def run(traced_inputs: graphs.Tensors) -> None:
        inputs.update(traced_inputs)
        contract.run(traced_inputs, seed=0)

    graph = graphs.trace(run, contract.input_specs).get_concrete_function().graph
    handles = {id(inner) for _, inner in graph.captures}
    found: dict[str, list[list[Any]]] = {}
    for op in graph.get_operations():
        if op.type == FIND and id(op.inputs[0]) in handles:
            keys = _keys(op)
            ancestors = graphs.ancestors([op.inputs[1]])
            # A table behind another, such as one that turns an index into a name, gets no raw keys.
            if keys and not any(x.type in (FIND, "MatMul") for x in ancestors):
                for name in (name for name, tensor in inputs.items() if tensor.op in ancestors):
                    found.setdefault(name, []).append(keys)
    return {name: functools.reduce(_shared, tables)[0] for name, tables in found.items()}


def table_entries(find: tf.Operation) -> tuple[np.ndarray, np.ndarray]:
    """The keys and the values of the table that a traced lookup has captured."""
    (handle,) = (outer for outer, inner in find.graph.captures if inner is find.inputs[0])
    dtypes = find.inputs[1].dtype, find.outputs[0].dtype
    with tf.init_scope():
        if not tf.raw_ops.LookupTableSizeV2(table_handle=handle):
            return np.zeros(0, dtypes[0].as_numpy_dtype), np.zeros(0, dtypes[1].as_numpy_dtype)
        keys, values = tf.raw_ops.LookupTableExportV2(
            table_handle=handle, Tkeys=dtypes[0], Tvalues=dtypes[1]
        )
        return keys.numpy(), values.numpy()


def _keys(find: tf.Operation) -> list[Any]:
    """The keys of a table, ordered by their values: for an adapted layer, the commonest first."""
    keys, values = table_entries(find)
    firsts = values if values.ndim == 1 else values.reshape(len(keys), -1)[:, 0]
    return keys[np.argsort(firsts, kind="stable")].tolist()


def _shared(keys: list[Any], others: list[Any]) -> list[Any]:
    return list(filter(set(others).__contains__, keys)) or keys
