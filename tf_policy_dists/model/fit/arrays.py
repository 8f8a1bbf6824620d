"""Turns a user's arrays, lists and tables into data that Keras's loop passes on unchanged.

Left to itself, Keras rounds float64, refuses most arrays of strings, takes a DataFrame for one
matrix, and would weigh each of the `extras` as a part of the action.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.model.fit.batches import used_columns
from tf_policy_dists.model.fit.data_sets import DATA, with_data_sets
from tf_policy_dists.model.fit.targets import Targets
from tf_policy_dists.model.raw_inputs import as_model_inputs, by_content
from tf_policy_dists.specs.action_spaces import subspaces
from tf_policy_dists.specs.columns import as_columns, is_series, is_table
from tf_policy_dists.specs.names import leaves

if TYPE_CHECKING:
    from tf_policy_dists.model.contract import Contract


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
        keys = [key for key in DATA if key in arguments]
        arguments |= zip(keys, self.read(*map(arguments.get, keys)), strict=True)
        validation = arguments.get("validation_data")
        if isinstance(validation, list | tuple):
            arguments["validation_data"] = self.read(
                *keras.utils.unpack_x_y_sample_weight(validation)
            )
        elif validation is not None:
            (arguments["validation_data"],) = self.read(validation)
        if self._needs_float64(arguments):
            return with_data_sets(arguments, tf.float64)
        if any(isinstance(x, Targets) for x in (arguments.get("y"), *_listed(validation))):
            return with_data_sets(arguments, tf.as_dtype(keras.config.floatx()))
        return arguments

    def read(self, inputs: Any, *rest: Any) -> tuple[Any, ...]:
        """Inputs, and any targets and weights, as arrays of numbers and tensors of strings."""
        if inspect.isgenerator(inputs):
            return (self.read(*x) if isinstance(x, tuple) else x for x in inputs), *rest
        inputs = self._inputs(inputs)
        targets = [self._targets(x, inputs) for x in rest[:1]]
        return inputs, *targets, *(_arrays(x, "sample_weight") for x in rest[1:])

    def _inputs(self, inputs: Any) -> Any:
        if self._contract is None:  # As in Keras, a Series is then a column [B, 1].
            inputs = keras.tree.map_structure(
                lambda x: np.asarray(x)[:, None] if is_series(x) else x, inputs
            )
        if not is_table(inputs):
            inputs = _map_columns(lambda array, _: array, inputs, "x")
        if self._contract is not None:
            inputs = used_columns(self._contract.signature, inputs)
        return _arrays(as_model_inputs(inputs, self._contract), "x")

    def _targets(self, targets: Any, inputs: Any) -> Any:
        if isinstance(targets, Targets):
            extras = _arrays(as_columns(targets.extras), "extras")
            return Targets(self._targets(targets.action, inputs), extras)
        if self._contract is not None:
            space = self._contract.action_space
            if space["type"] == "Dict":
                targets = as_columns(targets)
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
        # A large integer may arrive as float64: in a tensor, or for a subclassed model.
        arrays = tf.nest.flatten([arguments.get("x"), arguments.get("validation_data")])
        return any(dtype.is_integer for dtype in inputs) and any(
            np.abs(x).max(initial=0) > 2**24
            for x in arrays
            if isinstance(x, np.ndarray | tf.Tensor) and x.dtype == np.float64
        )


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def _map_columns(convert: Callable[[np.ndarray, str], Any], data: Any, name: str) -> Any:
    """Calls `convert` on each array, Series and list of plain values in `data`, with its name."""
    if isinstance(data, Mapping):
        return {key: _map_columns(convert, x, f"{name}[{key!r}]") for key, x in data.items()}
    is_column = isinstance(data, list) and all(np.isscalar(x) or x is None for _, x in leaves(data))
    if isinstance(data, list | tuple) and not is_column:
        parts = [_map_columns(convert, x, f"{name}[{index}]") for index, x in enumerate(data)]
        return type(data)(*parts) if hasattr(data, "_fields") else type(data)(parts)
    if tf.is_tensor(data) or not (is_column or hasattr(data, "__array__")):
        return data
    return convert(np.asarray(data, object if is_column else None), name)


def _arrays(data: Any, name: str) -> Any:
    """`data` as arrays of numbers, and tensors of strings."""

    def convert(array: np.ndarray, name: str) -> Any:
        array = by_content(array, name)
        return tf.constant(array, tf.string) if array.dtype == object else array

    return _map_columns(convert, data, name)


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
