"""Matches an observation, nested as Gymnasium gives it or as a table, to an export's inputs."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tf_policy_dists.acting.runtime import Arrays
from tf_policy_dists.specs.columns import as_columns, has_lists, is_series, is_table, row_number
from tf_policy_dists.specs.description import Description
from tf_policy_dists.specs.input_slot import InputSlot
from tf_policy_dists.specs.names import parent_paths, tensor_name

# Types that are no DataFrame or Series. Checking for them first keeps `act` quick.
_USUAL = (np.ndarray, dict)


class ObservationReader:
    """Reads an array, a table, or nested dicts and tuples, into the observation inputs."""

    def __init__(self, description: Description) -> None:
        inputs = description["inputs"]
        self.slots = [
            InputSlot(name, entry)
            for name, entry in inputs.items()
            if entry["role"] == "observation"
        ]
        self._bounds = {
            name: entry["bounds"] for name, entry in inputs.items() if "bounds" in entry
        }
        # A model may nest the whole observation under keys, such as "observation", that the
        # environment doesn't use. So an input is also found without the keys that all share.
        levels = map(set, zip(*(slot.name.split("/") for slot in self.slots), strict=False))
        shared = [keys.pop() for keys in itertools.takewhile(lambda keys: len(keys) == 1, levels)]
        self._input_at = {
            "/".join(name.split("/")[depth:]): name
            for depth in range(len(shared) + 1)
            for name in inputs
            if name.split("/")[:depth] == shared[:depth]
        }
        if len(self.slots) > 1:
            listed = {name: entry for name, entry in inputs.items() if "position" in entry}
            self._input_at |= {str(entry["position"]): name for name, entry in listed.items()}
        self._known_paths = {*self._input_at, *parent_paths(self._input_at)}
        self._has_masks = any(entry["role"] == "mask" for entry in inputs.values())
        self._containers = (Mapping, tuple) if "0" in self._known_paths else (Mapping,)

    def read(self, observation: Any, is_batch: bool = False) -> tuple[Arrays, bool, dict[str, Any]]:
        """Returns the observation inputs, whether they are a batch, and any other inputs named.

        An observation dict may also hold a mask or recurrent state, under that input's name.

        Args:
            is_batch: Whether every part is known to have a batch axis, as in a DataFrame. A dict
                is then a table too: columns that the model doesn't take are ignored.
        """
        if is_batch or not isinstance(observation, _USUAL):
            if is_table(observation):
                observation, is_batch = self._from_table(observation, is_batch)
            elif is_batch and isinstance(observation, Mapping):
                observation = self._used(observation)
            elif not is_batch and is_series(observation):
                observation = self._from_row(observation)
        if len(self.slots) == 1 and not isinstance(observation, self._containers):
            slot = self.slots[0]
            if is_batch:
                return {slot.name: slot.read_batch(observation)}, True, {}
            # A bare array of numbers is more likely an observation of the wrong size.
            may_be_column = slot.is_string or not isinstance(observation, (np.ndarray, list, tuple))
            array, is_batch = slot.read(observation, may_be_column)
            return {slot.name: array}, is_batch, {}
        named: dict[str, Any] = {}
        self._collect(observation, "", named)
        if missing := [slot.name for slot in self.slots if slot.name not in named]:
            raise self._mismatch(f"It lacks {missing}")
        arrays, rows = {}, {}
        for slot in self.slots:
            value = named.pop(slot.name)
            array, has_rows = (slot.read_batch(value), True) if is_batch else slot.read(value, True)
            has_rows |= slot.shape == (1,) and is_series(value)  # A column, though of one row.
            arrays[slot.name], rows[slot.name] = array, len(array) if has_rows else None
        if len(sizes := set(rows.values())) > 1:
            if sizes == {1, None}:  # A column of one row looks like one observation of shape (1,).
                with contextlib.suppress(ValueError):
                    return self.read(observation, is_batch=True)
            raise ValueError(
                "The parts of `observation` must all be single, or batches of one size. "
                f"Received the batch sizes {rows}."
            )
        return arrays, None not in sizes, named

    def check_bounds(self, inputs: Arrays) -> None:
        """Raises ValueError if a Discrete or MultiDiscrete input is outside its space."""
        for name, bounds in self._bounds.items():
            outside = (inputs[name] < bounds["low"]) | (inputs[name] > bounds["high"])
            if np.count_nonzero(outside):
                row = np.argwhere(outside)[0, 0]
                raise ValueError(
                    f"Input {name!r} must be from {bounds['low']} to {bounds['high']}, as in its "
                    f"observation space. Received {inputs[name][row]} in row {row_number(row)}. "
                    "Check that this is the environment that the policy was made for."
                )

    def _used(self, columns: Mapping[Any, Any]) -> dict[Any, Any]:
        """The columns that the model takes. Logs hold others too, such as rewards."""
        known = self._known_paths | ({"action_mask"} if self._has_masks else set())
        return {key: x for key, x in columns.items() if tensor_name([key]) in known - {""}}

    def _lone_input_in(self, columns: Mapping[Any, Any]) -> list[Any]:
        """The one of `columns` that has the name of the model's only observation, if any does."""
        name = self.slots[0].name
        return [x for key, x in columns.items() if self._input_at.get(tensor_name([key])) == name]

    def _from_table(self, table: Any, is_batch: bool) -> tuple[Any, bool]:
        """A DataFrame as a dict of columns, or as one array; and whether that is a batch."""
        used, (slot, *others) = self._used(as_columns(table)), self.slots
        own = self._lone_input_in(used)
        if others or (own and (slot.shape in ((), (1,)) or has_lists(own[0]))):
            return used, True
        # Otherwise the whole table is the only input. Not so for named ids or strings, nor for an
        # open size, which would take a reward or any other column for an item.
        width, is_unnamed = len(table.columns), slot.name == "observation"
        if is_unnamed and width == 1 and not (slot.shape[1:] == (1,) and not is_batch):
            return np.asarray(table)[:, 0], True
        if is_unnamed or slot.dtype.kind == "f" or (width > 1 and not slot.is_string):
            if slot.shape == (width,):
                return np.asarray(table), True
            if slot.shape[1:] == (width,) and not is_batch:  # A window of rows, as one observation.
                return np.asarray(table), False
        raise self._mismatch(
            f"Received a table with the columns {list(table.columns)}. Give it a column of that "
            "name and shape, or pass `to_numpy()` of the columns that make up the input"
        )

    def _from_row(self, series: Any) -> Any:
        """A Series that is a row of a table as a dict. One that is a column or a vector stays."""
        if not isinstance(next(iter(series.index), None), str):
            return series
        used, (slot, *others) = self._used(dict(series.items())), self.slots
        own = self._lone_input_in(used)
        return used if others or (own and (slot.shape in ((), (1,)) or has_lists(own))) else series

    def _collect(self, value: Any, path: str, values: dict[str, Any]) -> None:
        if path == "action_mask":
            # The network may also read the mask, as a part of its observation.
            values[path] = values[self._input_at.get(path, path)] = value
        elif isinstance(value, Mapping) and path in self._known_paths:
            for key, child in value.items():
                self._collect(child, tensor_name((path, key)), values)
        elif isinstance(value, list | tuple) and tensor_name((path, 0)) in self._known_paths:
            for index, child in enumerate(value):
                self._collect(child, tensor_name((path, index)), values)
        elif path in self._input_at:
            values[self._input_at[path]] = value
        else:
            found = f"the key {path!r}" if path else f"one {type(value).__name__}"
            raise self._mismatch(f"Received {found}")

    def _mismatch(self, finding: str) -> ValueError:
        expected = ", ".join(map(str, self.slots))
        return ValueError(f"`observation` must hold exactly {expected}. {finding}.")
