"""Matches an observation, nested as Gymnasium gives it, to the inputs of an export."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tf_policy_dists.acting.runtime import Arrays
from tf_policy_dists.specs.description import Description
from tf_policy_dists.specs.input_slot import InputSlot
from tf_policy_dists.specs.names import parent_paths, tensor_name


class ObservationReader:
    """Reads an array, or nested dicts and tuples, into the observation inputs."""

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
        self._containers = (Mapping, tuple) if "0" in self._known_paths else (Mapping,)

    def read(self, observation: Any) -> tuple[Arrays, bool, dict[str, Any]]:
        """Returns the observation inputs, whether they are a batch, and any other inputs named.

        An observation dict may also hold a mask or recurrent state, under that input's name.
        """
        if len(self.slots) == 1 and not isinstance(observation, self._containers):
            array, is_batch = self.slots[0].read(observation)
            return {self.slots[0].name: array}, is_batch, {}
        values: dict[str, Any] = {}
        self._collect(observation, "", values)
        if missing := [slot.name for slot in self.slots if slot.name not in values]:
            raise self._mismatch(f"It lacks {missing}")
        read = {slot.name: slot.read(values.pop(slot.name)) for slot in self.slots}
        rows = {name: len(array) if is_batch else None for name, (array, is_batch) in read.items()}
        if len(set(rows.values())) > 1:
            raise ValueError(
                "The parts of `observation` must all be single, or batches of one size. "
                f"Received the batch sizes {rows}."
            )
        return {name: array for name, (array, _) in read.items()}, None not in rows.values(), values

    def check_bounds(self, inputs: Arrays) -> None:
        """Raises ValueError if a Discrete or MultiDiscrete input is outside its space."""
        for name, bounds in self._bounds.items():
            outside = (inputs[name] < bounds["low"]) | (inputs[name] > bounds["high"])
            if np.count_nonzero(outside):
                row = np.argwhere(outside)[0, 0]
                raise ValueError(
                    f"Input {name!r} must be from {bounds['low']} to {bounds['high']}, as in its "
                    f"observation space. Received {inputs[name][row]} in row {row}. Check that "
                    "this is the environment that the policy was made for."
                )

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
