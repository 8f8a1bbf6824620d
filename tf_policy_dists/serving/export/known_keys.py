"""Finds strings and ids that a model's vocabularies hold, for an export's example request.

A made-up value won't do: a lookup with `num_oov_indices=0` fails on it, and a server that fails to
warm up doesn't load the version.
"""

import functools
from typing import Any

import tensorflow as tf

from tf_policy_dists.model import graphs
from tf_policy_dists.model.contract import Contract

# Past these ops a key is no longer the input's own value, as when a table names the chosen action.
_ENDS_OF_RAW_VALUES = (graphs.FIND, "MatMul")


def known_values(contract: Contract) -> dict[str, Any]:
    """A value for each observation input that is a string, or a number that the model looks up."""
    values: dict[str, Any] = {}
    keys = _keys_by_input(contract) if contract.reads_tables else {}
    for name in contract.roles.observations:
        dtype, key = contract.input_specs[name].dtype, keys.get(name)
        if dtype == tf.string:
            # "1" also suits a model that parses a number.
            values[name] = key if isinstance(key, bytes) else str(key or 1).encode()
        elif isinstance(key, int) and not dtype.is_bool and dtype.min <= key <= dtype.max:
            values[name] = key
    return values


def _keys_by_input(contract: Contract) -> dict[str, Any]:
    """For each input that feeds tables, their first key: if there is one, the first they share."""
    inputs: graphs.Tensors = {}

    def run(traced_inputs: graphs.Tensors) -> None:
        inputs.update(traced_inputs)
        contract.run(traced_inputs, seed=0)

    graph = graphs.trace(run, contract.input_specs).get_concrete_function().graph
    found: dict[str, list[list[Any]]] = {}
    for lookup in graphs.lookups(graph):
        sources = graphs.ancestors([lookup.inputs[1]])
        if not any(op.type in _ENDS_OF_RAW_VALUES for op in sources):
            keys = list(filter(_suits_an_example, graphs.table_entries(lookup)[0].tolist()))
            for name in (name for name, x in inputs.items() if x.op in sources and keys):
                found.setdefault(name, []).append(keys)
    return {name: functools.reduce(_shared, tables)[0] for name, tables in found.items()}


def _suits_an_example(key: Any) -> bool:
    if not isinstance(key, bytes):
        return True
    # An empty string often marks padding, which would leave a pointer no candidate. And the
    # description holds the key as text.
    return key != b"" and key.decode(errors="replace").encode() == key


def _shared(keys: list[Any], others: list[Any]) -> list[Any]:
    return list(filter(set(others).__contains__, keys)) or keys
