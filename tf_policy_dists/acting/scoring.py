"""Turns logged actions into inputs of the `evaluate` signature, and its reply into log-probs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from tf_policy_dists.acting.actions import output_names
from tf_policy_dists.acting.runtime import Arrays
from tf_policy_dists.masks.parser import shape_of
from tf_policy_dists.specs.action_spaces import ArraySpace, Space, unit_axes_of
from tf_policy_dists.specs.columns import as_columns
from tf_policy_dists.specs.description import Description
from tf_policy_dists.specs.input_slot import InputSlot, flagged_rows
from tf_policy_dists.specs.names import tensor_name
from tf_policy_dists.specs.nesting import Nesting
from tf_policy_dists.specs.numbers import IMPOSSIBLE

# A head returns the action that it scored, perhaps after rounding. A larger change is an error.
_ECHO_TOLERANCE = 1e-4


@dataclasses.dataclass
class LoggedActions:
    """A batch of actions, as one array for each part of the space, by the name of its output.

    Attributes:
        leading: The axes before each action: [B], or [B, T] for a model of sequences.
        parts: Each part's values, [*leading, *shape of the part].
        is_given: Bool `leading`, for each part: false where a OneOf chose another alternative.
        is_outside: Bool `leading`: true where an integer is outside the space.
        units: For each part that has unit axes, their sizes. They follow `leading`.
    """

    leading: tuple[int, ...]
    is_outside: np.ndarray
    parts: Arrays = dataclasses.field(default_factory=dict)
    is_given: Arrays = dataclasses.field(default_factory=dict)
    units: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)


# Stores an action in the `LoggedActions`, at the index of its row: () for all rows.
_Encoder = Callable[[Any, LoggedActions, tuple[int, ...]], None]


class ActionScorer:
    """Reads actions as `act` returns them, and sums their log-probs over the model's heads.

    Attributes:
        outputs: The outputs of the `evaluate` signature that `log_probs` reads.
        totals: The output `total_log_probs` of each head.
    """

    def __init__(self, description: Description) -> None:
        self._encode = _encoder(description["action_space"], description["action"], "action")
        self._specs = description["signatures"].get("evaluate")
        self._prefixes = prefixes = [name.removesuffix("valid") for name in description["valid"]]
        self.totals = [f"{prefix}total_log_probs" for prefix in prefixes]
        self._input_for = {
            name: _given_action_name(name, prefixes) for name in output_names(description["action"])
        }
        self._step_axes = description["outputs"][description["valid"][0]]["shape"][1:]
        # If so, only the heads judge an action: they know which of its entries to ignore.
        self._heads_decide = description.get("heads_score_as_given", False)
        self.outputs = [*self.totals, *self._input_for]

    def beside(self, sample: str, key: str) -> str:
        """The name of the output `key`, such as "raw_sample", for the part that is in `sample`."""
        prefix, path = _split_name(sample, self._prefixes)
        return f"{prefix}{key}{path}"

    def leading_shape(self, observations: Arrays, slots: list[InputSlot]) -> tuple[int, ...]:
        """Returns [B], or [B, T] for a model of sequences, whose T the observations may decide."""
        shape = [len(observations[slots[0].name])]
        for axis, size in enumerate(self._step_axes):
            open_slots = (slot for slot in slots if slot.shape[axis : axis + 1] == (None,))
            shape.append(size or observations[next(open_slots, slots[0]).name].shape[axis + 1])
        return tuple(shape)

    def read(self, action: Any, leading: tuple[int, ...], is_batch: bool) -> LoggedActions:
        """Checks `action` against the action space, and splits it into its parts."""
        logged = LoggedActions(leading, np.zeros(leading, bool))
        self._encode(action, logged, () if is_batch else (0,))
        return logged

    def inputs(self, logged: LoggedActions) -> Arrays:
        """Returns the `given_action` inputs. An alternative that no row chose is all zeros."""
        inputs = {}
        for output, name in self._input_for.items():
            spec, leading = self._specs[name], logged.leading + logged.units.get(output, ())
            shape = (*leading, *spec["shape"][len(leading) :])
            part = logged.parts[output] if output in logged.parts else np.zeros(shape)
            if spec["dtype"] == "int32":  # Saturated, so that it can't wrap into the space.
                part = part.clip(np.iinfo(np.int32).min, np.iinfo(np.int32).max)
            # A value that overflows becomes infinite, which is outside the space as well.
            with np.errstate(over="ignore"):
                inputs[name] = part.reshape(shape).astype(spec["dtype"])
        return inputs

    def log_probs(self, logged: LoggedActions, inputs: Arrays, reply: Arrays) -> np.ndarray:
        """Returns the log-prob of each whole action, in the shape `logged.leading`."""
        total = sum(reply[name].reshape(logged.leading) for name in self.totals)
        total = np.maximum(total, IMPOSSIBLE)
        for output in logged.units:  # A head's sample keeps a given NaN unless the unit is absent.
            if found := flagged_rows(np.isnan(reply[output])):
                raise ValueError(f"`action` holds NaN for a unit that is present, in rows {found}.")
        if self._heads_decide:
            return total
        total = np.where(logged.is_outside, IMPOSSIBLE, total)
        for output, is_given in logged.is_given.items():
            # Transposed, so that each row's flag broadcasts over any unit axes after it.
            given, rows = inputs[self._input_for[output]], (is_given.T & (total > IMPOSSIBLE).T).T
            _check_echo(output, given[rows], reply[output].reshape(given.shape)[rows])
        return total


def _split_name(sample: str, head_prefixes: list[str]) -> tuple[str, str]:
    """Splits the name of a part of the action, such as "arm/sample/grip", around "sample"."""
    prefix = max((x for x in head_prefixes if f"{sample}/".startswith(f"{x}sample/")), key=len)
    return prefix, sample.removeprefix(f"{prefix}sample")


def _given_action_name(output: str, head_prefixes: list[str]) -> str:
    """Returns the input that takes the part of the action which the model gives as `output`."""
    prefix, path = _split_name(output, head_prefixes)
    head = prefix.rstrip("/") if len(head_prefixes) > 1 else ""
    return tensor_name(("given_action", head)) + path


def _check_echo(output: str, given: np.ndarray, returned: np.ndarray) -> None:
    """Raises if the model changes its head's action, since the head scores the unchanged one."""
    tolerance = _ECHO_TOLERANCE if given.dtype.kind == "f" else 0
    if not np.allclose(returned, given, tolerance, tolerance):
        raise ValueError(
            f"`log_prob` can't score this model's actions: its output {output!r} is not its "
            "head's own `sample`, and the head knows nothing of the change. Give the head the "
            "bounds or the space instead, or return the changed action under another key."
        )


def _encoder(space: Space, names: Any, place: str) -> _Encoder:
    """Returns the encoder for the part of the action space that errors call `place`."""
    if unit_axes_of(space):
        return _unit_encoder(space, names, place)
    if space["type"] == "OneOf":
        return _one_of_encoder(space, names, place)
    if "spaces" not in space:
        return _array_encoder(space, names, place)
    nesting = Nesting.of(space["spaces"], place)
    parts = [_encoder(space["spaces"][k], names[k], f"{place}[{k!r}]") for k in nesting.keys]

    def encode(action: Any, logged: LoggedActions, row: tuple[int, ...]) -> None:
        given = nesting.unpack(as_columns(action), place)
        for encode_part, part in zip(parts, given, strict=True):
            encode_part(part, logged, row)

    return encode


def _unit_encoder(space: Space, names: Any, place: str) -> _Encoder:
    """Reads the unit axes as further leading axes, whose sizes the action decides."""
    count, encode_unit = unit_axes_of(space), _encoder({**space, "unit_axes": 0}, names, place)

    def encode(action: Any, logged: LoggedActions, row: tuple[int, ...]) -> None:
        units = shape_of(action)[len(logged.leading) - len(row) :][:count]
        if len(units) < count:
            raise ValueError(
                f"`{place}` must have an action for each unit, on {count} axes after any batch "
                f"axis. Received shape {shape_of(action)}."
            )
        logged.units |= dict.fromkeys(output_names(names), units)
        leading = logged.leading + units
        by_unit = dataclasses.replace(logged, leading=leading, is_outside=np.zeros(leading, bool))
        encode_unit(action, by_unit, row)
        logged.is_outside |= by_unit.is_outside.any(axis=tuple(range(-count, 0)))

    return encode


def _one_of_encoder(space: Space, names: Any, place: str) -> _Encoder:
    count = len(space["spaces"])
    encode_index = _array_encoder({"type": "Discrete", "n": count}, names[0], f"{place}[0]")
    alternatives = [
        _encoder(part, name, f"{place}[1]")
        for part, name in zip(space["spaces"], names[1], strict=True)
    ]

    def encode(action: Any, logged: LoggedActions, row: tuple[int, ...]) -> None:
        is_member = len(row) == len(logged.leading)
        length = 2 if is_member else logged.leading[len(row)]
        if not isinstance(action, list | tuple) or len(action) != length:
            raise ValueError(
                f"`{place}` is for a OneOf space, so it must be a pair (index, action), or for a "
                f"batch a tuple with one such pair for each observation. Received: {action!r:.200}."
            )
        if not is_member:
            for index, member in enumerate(action):
                encode(member, logged, (*row, index))
            return
        encode_index(action[0], logged, row)
        if 0 <= (choice := logged.parts[names[0]][row]) < count:
            alternatives[choice](action[1], logged, row)

    return encode


def _array_encoder(space: Space, name: str, place: str) -> _Encoder:
    members = ArraySpace(space)
    exact_dtype = "uint64" if members.dtype == np.uint64 else "int64"
    dtype = "float64" if members.is_continuous else exact_dtype
    slot = InputSlot(place, {"dtype": dtype, "shape": [None, *members.shape]})
    # Logs hold an action of one number both with and without an axis for it.
    member_shapes = [members.shape, (), (1,)] if members.size == 1 else [members.shape]
    # The model's cast to a narrow dtype would wrap an integer such as 256 back into the space.
    could_wrap = not members.is_continuous and members.dtype.itemsize < 8

    def encode(action: Any, logged: LoggedActions, row: tuple[int, ...]) -> None:
        array, rows = slot.cast(action), logged.leading[len(row) :]
        if not any(array.shape == rows + shape for shape in member_shapes):
            raise ValueError(
                f"`{place}` must have shape {rows + members.shape}: one action for each "
                f"observation. Received shape {array.shape}."
            )
        if name not in logged.parts:
            logged.parts[name] = np.zeros(logged.leading + members.shape, dtype)
            logged.is_given[name] = np.zeros(logged.leading, bool)
        logged.parts[name][row] = array.reshape(rows + members.shape)
        logged.is_given[name][row] = True
        # An absent unit's action may be NaN.
        if members.is_continuous and name not in logged.units and np.isnan(array).any():
            nan_rows = flagged_rows(np.isnan(logged.parts[name]))
            raise ValueError(f"`{place}` holds NaN in the rows {nan_rows}.")
        if could_wrap:
            flat = array.reshape(*rows, members.size)
            logged.is_outside[row] |= ((flat < members.low) | (flat > members.high)).any(axis=-1)

    return encode
