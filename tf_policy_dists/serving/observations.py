"""Matches an observation, nested as Gymnasium gives it, to the inputs of an export."""

import itertools
from collections.abc import Mapping
from typing import Any

from tf_policy_dists.serving.arrays import InputSlot
from tf_policy_dists.serving.description import Description, tensor_name
from tf_policy_dists.serving.runtimes import Arrays


class ObservationReader:
    """Reads an array, or nested dicts and tuples, into the observation inputs."""

    def __init__(self, description: Description) -> None:
        inputs = description["inputs"]
        self.slots = [
            InputSlot(name, entry)
            for name, entry in inputs.items()
            if entry["role"] == "observation"
        ]
        self._input_at: dict[str, str] = {}
        # A model may keep the whole observation under a key that the environment doesn't know.
        paths = [slot.name.split("/") for slot in self.slots]
        levels = map(set, zip(*paths, strict=False))
        shared_depth = len(list(itertools.takewhile(lambda keys: len(keys) == 1, levels)))
        for slot, path in zip(self.slots, paths, strict=True):
            for depth in range(shared_depth + 1):
                self._input_at["/".join(path[depth:])] = slot.name
            if len(self.slots) > 1 and "position" in inputs[slot.name]:
                self._input_at[str(inputs[slot.name]["position"])] = slot.name
        self._input_at |= {name: name for name in inputs}
        self._takes_plain_array = len(self.slots) == 1

    def read(self, observation: Any) -> tuple[Arrays, bool, dict[str, Any]]:
        """Returns the observation inputs, whether they are a batch, and any other inputs named.

        An observation dict may also hold a mask or recurrent state, under that input's name.
        """
        if self._takes_plain_array and not isinstance(observation, Mapping):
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

    def _collect(self, value: Any, path: str, values: dict[str, Any]) -> None:
        if path == "action_mask" or (path in self._input_at and not isinstance(value, Mapping)):
            values[self._input_at.get(path, path)] = value
        elif isinstance(value, Mapping):
            for key, child in value.items():
                self._collect(child, tensor_name((path, key)), values)
        elif isinstance(value, list | tuple) and self._has_inputs_under(path):
            for index, child in enumerate(value):
                self._collect(child, tensor_name((path, index)), values)
        else:
            raise self._mismatch(f"Received the key {path!r}" if path else "Received one array")

    def _has_inputs_under(self, path: str) -> bool:
        return not path or any(known.startswith(f"{path}/") for known in self._input_at)

    def _mismatch(self, finding: str) -> ValueError:
        expected = ", ".join(map(str, self.slots))
        return ValueError(f"`observation` must hold exactly {expected}. {finding}.")
