"""Turns a user's arrays, lists and tables into data that Keras's loop passes on unchanged.

Left to itself, Keras rounds float64, refuses most arrays of strings, takes a DataFrame for one
matrix, and would weigh each of the `extras` as a part of the action.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.model.fit.batches import used_columns
from tf_policy_dists.model.fit.targets import Targets
from tf_policy_dists.model.naming import name_inputs
from tf_policy_dists.specs.action_spaces import subspaces
from tf_policy_dists.specs.columns import is_series, is_table, stack_cells
from tf_policy_dists.specs.input_slot import InputSlot
from tf_policy_dists.specs.names import leaves, tensor_name

if TYPE_CHECKING:
    from tf_policy_dists.model.contract import Contract

_DATA = ("x", "y", "sample_weight")


class ArrayReader:
    """Reads the data of one call of `fit`, `evaluate` or `predict`.

    Args:
        contract: The model's, or None for a subclassed model that has yet to see a batch.
        numpy_float: The dtype in which a model without a contract takes float64 arrays.
    """

    def __init__(self, contract: Contract | None, numpy_float: str) -> None:
        self._contract, self._numpy_float = contract, numpy_float

    def for_keras(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments of the call, with its data and its validation data converted."""
        arguments = dict(arguments)
        keys = [key for key in _DATA if key in arguments]
        arguments |= zip(keys, self.read(*map(arguments.get, keys)), strict=True)
        validation = arguments.get("validation_data")
        if isinstance(validation, list | tuple):
            arguments["validation_data"] = self.read(
                *keras.utils.unpack_x_y_sample_weight(validation)
            )
        elif validation is not None:
            (arguments["validation_data"],) = self.read(validation)
        if self._needs_float64(arguments):
            return _with_data_sets(arguments, tf.float64)
        if any(isinstance(x, Targets) for x in (arguments.get("y"), *_listed(validation))):
            return _with_data_sets(arguments, tf.as_dtype(keras.config.floatx()))
        return arguments

    def read(self, inputs: Any, *rest: Any) -> tuple[Any, ...]:
        """Inputs, and any targets and weights, as arrays of numbers and tensors of strings."""
        if inspect.isgenerator(inputs):
            return (self.read(*x) if isinstance(x, tuple) else x for x in inputs), *rest
        inputs = self._inputs(inputs)
        targets = [self._targets(x, inputs) for x in rest[:1]]
        return inputs, *targets, *(_arrays(x, "sample_weight") for x in rest[1:])

    def _inputs(self, inputs: Any) -> Any:
        if self._contract is None:
            if is_table(inputs) and np.asarray(inputs).dtype == object:
                inputs = _columns(inputs)
            # As in Keras, a Series is a column [B, 1].
            inputs = keras.tree.map_structure(
                lambda x: np.asarray(x)[:, None] if is_series(x) else x, inputs
            )
            return _arrays(inputs, "x")
        signature = self._contract.signature
        if is_table(inputs):
            inputs = _table_for(signature, inputs)
        return _arrays(used_columns(signature, inputs, _arrays), "x")

    def _targets(self, targets: Any, inputs: Any) -> Any:
        if isinstance(targets, Targets):
            extras = _columns(targets.extras) if is_table(targets.extras) else targets.extras
            return Targets(self._targets(targets.action, inputs), _arrays(extras, "extras"))
        if self._contract is not None:
            space = self._contract.action_space
            if is_table(targets) and space["type"] == "Dict":
                targets = _columns(targets)
            if _has_one_of(space) and not all(np.ndim(x) for _, x in leaves(targets)):
                return _as_the_heads_take_them(targets, inputs, self._contract)
        return _arrays(targets, "y")

    def _needs_float64(self, arguments: dict[str, Any]) -> bool:
        if self._contract is None:
            return self._numpy_float == "float64"
        inputs = [spec.dtype for spec in self._contract.input_specs.values()]
        outputs = [spec.dtype for spec in self._contract.output_specs.values()]
        if tf.float64 in inputs + outputs:
            return True
        # A large integer may arrive in a float64 array, as from a table of mixed columns.
        arrays = tf.nest.flatten([arguments.get("x"), arguments.get("validation_data")])
        return any(dtype.is_integer for dtype in inputs) and any(
            np.abs(x).max(initial=0) > 2**24
            for x in arrays
            if isinstance(x, np.ndarray | tf.Tensor) and x.dtype == np.float64
        )


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def _columns(table: Any) -> dict[Any, Any]:
    return {key: table[key] for key in table.columns}


def _table_for(signature: Any, table: Any) -> Any:
    """The table's columns. With no column of its name, a lone input takes them all, in order."""
    columns, (spec, *others) = _columns(table), keras.tree.flatten(signature)
    names = keras.tree.flatten(name_inputs(signature))
    if not (missing := sorted(set(names) - {tensor_name([key]) for key in columns})):
        return columns
    if not others and spec.shape[1:].num_elements() in (None, len(table.columns)):
        return table
    raise ValueError(
        f"The table `x` needs a column for each input of the model, but lacks {missing}. "
        f"Its columns are {list(columns)}."
    )


def _arrays(data: Any, name: str) -> Any:
    """`data` with each array, Series and list of plain values converted. `name` is for errors."""
    if isinstance(data, Mapping):
        return {key: _arrays(part, f"{name}[{key!r}]") for key, part in data.items()}
    is_column = isinstance(data, list) and all(np.isscalar(x) or x is None for _, x in leaves(data))
    if isinstance(data, list | tuple) and not is_column:
        parts = [_arrays(part, f"{name}[{index}]") for index, part in enumerate(data)]
        return type(data)(*parts) if hasattr(data, "_fields") else type(data)(parts)
    if tf.is_tensor(data) or not (is_column or hasattr(data, "__array__")):
        return data
    array = np.asarray(data, object if is_column else None)
    if array.dtype.kind in "OSTU":
        cells = stack_cells(array.astype(object), name)
        if any(isinstance(x, str | bytes) for x in cells.flat):
            slot = InputSlot(name, {"dtype": "string", "shape": [None, *cells.shape[1:]]})
            return tf.constant(slot.cast(cells), tf.string)
        array = np.array(cells.tolist())
    if array.dtype.kind in "OMm":
        raise TypeError(
            f"`{name}` must hold numbers or strings. Received the dtype {array.dtype}. Give a "
            "missing number as NaN, and a time as a number."
        )
    return array


def _has_one_of(space: dict[str, Any]) -> bool:
    return space["type"] == "OneOf" or any(map(_has_one_of, subspaces(space).values()))


def _as_the_heads_take_them(actions: Any, inputs: Any, contract: Contract) -> Any:
    """Actions as `act` returns them, where a OneOf is a pair for each row, shaped like `sample`."""
    from tf_policy_dists.acting.scoring import ActionScorer
    from tf_policy_dists.model.live_runtime import LiveRuntime
    from tf_policy_dists.model.served import given_action_names

    scorer, heads = ActionScorer(LiveRuntime(contract).description), contract.heads
    rank = heads[0].row_rank
    leading = max((tuple(x.shape)[:rank] for _, x in leaves(inputs)), key=len)
    given = scorer.inputs(scorer.read(actions, leading, is_batch=True))
    return tf.nest.map_structure(given.__getitem__, heads.join(map(given_action_names, heads)))


def _with_data_sets(arguments: dict[str, Any], float_dtype: tf.DType) -> dict[str, Any]:
    """The arguments with data sets in place of their arrays, in which float64 is `float_dtype`."""
    batch_size, validation = arguments.get("batch_size"), arguments.get("validation_data")
    if _are_arrays(arguments.get("x")):
        data = arguments["x"], arguments.pop("y", None), arguments.pop("sample_weight", None)
        rows = _row_count(data)
        if (share := arguments.pop("validation_split", 0)) and validation is None:
            cut = math.floor(rows * (1 - share))
            if not 0 < cut < rows:
                raise ValueError(
                    f"`validation_split` must leave some of the {rows} rows on each side. "
                    f"Received: {share}."
                )
            validation = keras.tree.map_structure(lambda x: None if x is None else x[cut:], data)
            rows = cut
        steps = arguments.get("steps_per_epoch") or arguments.get("steps")
        batches = _batches_of_indices(rows, batch_size, steps, arguments.get("shuffle", False))
        arguments["x"] = _data_set(data, batches, float_dtype)
        if "shuffle" in arguments:
            arguments["shuffle"] = False
    if isinstance(validation, tuple) and _are_arrays(validation[0]):
        batch_size = arguments.get("validation_batch_size") or batch_size
        rows, steps = _row_count(validation), arguments.get("validation_steps")
        batches = _batches_of_indices(rows, batch_size, steps, False)
        arguments["validation_data"] = _data_set(validation, batches, float_dtype)
    return arguments


def _are_arrays(inputs: Any) -> bool:
    return all(isinstance(x, tf.Tensor | np.ndarray) for x in tf.nest.flatten(inputs))


def _row_count(data: tuple[Any, ...]) -> int:
    named = dict(zip(_DATA, data, strict=True))
    if isinstance(targets := named["y"], Targets):
        named |= {"y": targets.action, "extras": targets.extras}
    counts = {
        tensor_name(path): x.shape[0] if len(getattr(x, "shape", ())) else 0
        for path, x in leaves(named)
    }
    if len(set(counts.values())) > 1:
        raise ValueError(f"All arrays must have as many rows. Received these numbers: {counts}.")
    return counts.popitem()[1]


def _batches_of_indices(
    rows: int, batch_size: int | None, steps: int | None, shuffle: Any
) -> tf.data.Dataset:
    """One epoch. Permuting all rows at once costs far less than `Dataset.shuffle`."""
    size = batch_size or (math.ceil(rows / steps) if steps else 32)

    def epoch(seed: tf.Tensor) -> tf.data.Dataset:
        order = tf.range(rows, dtype=tf.int64)
        order = tf.random.experimental.stateless_shuffle(order, seed) if shuffle else order
        return tf.data.Dataset.range(0, rows, size).map(lambda start: order[start : start + size])

    seeds = tf.data.Dataset.random(rerandomize_each_iteration=True).batch(2, True).take(1)
    return seeds.flat_map(epoch).apply(
        tf.data.experimental.assert_cardinality(math.ceil(rows / size))
    )


def _data_set(data: Any, batches: tf.data.Dataset, float_dtype: tf.DType) -> tf.data.Dataset:
    def tensor(x: Any) -> Any:
        x = x if tf.is_tensor(x) else tf.constant(x)
        return tf.cast(x, float_dtype) if x.dtype == tf.float64 else x

    packed = tuple(part for part in keras.tree.lists_to_tuples(data) if part is not None)
    tensors = tf.nest.map_structure(tensor, packed)
    return batches.map(
        lambda rows: tf.nest.map_structure(lambda x: tf.gather(x, rows), tensors)
    ).prefetch(1)
