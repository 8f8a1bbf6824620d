"""The lookup tables that a model reads, such as those of a `StringLookup`."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.model import graphs
from tf_policy_dists.model.contract import Contract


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
    handles = {id(inner): outer for outer, inner in graph.captures}
    found: dict[str, list[list[Any]]] = {}
    for op in graph.get_operations():
        if op.type == "LookupTableFindV2" and id(op.inputs[0]) in handles:
            keys = _keys(handles[id(op.inputs[0])], op.inputs[1].dtype, op.outputs[0].dtype)
            ancestors = graphs.ancestors([op.inputs[1]])
            # A table behind another, such as one that turns an index into a name, gets no raw keys.
            if keys and not any(x.type in ("LookupTableFindV2", "MatMul") for x in ancestors):
                for name in (name for name, tensor in inputs.items() if tensor.op in ancestors):
                    found.setdefault(name, []).append(keys)
    return {name: functools.reduce(_shared, tables)[0] for name, tables in found.items()}


def _keys(handle: tf.Tensor, key_dtype: tf.DType, value_dtype: tf.DType) -> list[Any]:
    """The keys of a table, ordered by their values: for an adapted layer, the commonest first."""
    if not tf.raw_ops.LookupTableSizeV2(table_handle=handle):
        return []
    keys, values = tf.raw_ops.LookupTableExportV2(
        table_handle=handle, Tkeys=key_dtype, Tvalues=value_dtype
    )
    order = np.argsort(values.numpy().reshape(len(keys), -1)[:, 0], kind="stable")
    return keys.numpy()[order].tolist()


def _shared(keys: list[Any], others: list[Any]) -> list[Any]:
    return list(filter(set(others).__contains__, keys)) or keys
