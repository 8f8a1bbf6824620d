"""Matches an action mask, flat or nested as Gymnasium gives it, to a model's mask inputs."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tf_policy_dists.masks import parser
from tf_policy_dists.masks.layouts import (
    BitLayout,
    BranchLayout,
    MaskLayout,
    OneOfLayout,
    PartsLayout,
    mask_layout,
)
from tf_policy_dists.specs.action_spaces import is_regrouping
from tf_policy_dists.specs.columns import is_series, stack_cells
from tf_policy_dists.specs.description import Description
from tf_policy_dists.specs.input_slot import InputSlot
from tf_policy_dists.specs.names import parent_paths, tensor_name

Arrays = dict[str, np.ndarray]


class MaskReader:
    """Reads `action_mask` into the mask inputs. A part that is None is wholly allowed.

    Args:
        is_required: Whether a mask input that is given nothing is an error. If not, it allows all.
    """

    def __init__(self, description: Description, is_required: bool = False) -> None:
        self._is_required = is_required
        self._is_dict_space = description["action_space"]["type"] == "Dict"
        entries = {
            k: entry for k, entry in description["inputs"].items() if entry["role"] == "mask"
        }
        layouts = _layouts(mask_layout(description["action_space"]), "") if entries else ()
        self._layout_at = dict(layouts)
        self.slots = {
            name: _mask_slot(name, entry, self._layout_at.get(entry["part"]))
            for name, entry in entries.items()
        }
        # Only a model of sequences has axes after the batch's in `valid`.
        valid = [description["outputs"][name] for name in description.get("valid", ())]
        self._has_steps = any(len(entry["shape"]) > 1 for entry in valid)
        self._observation_shapes = {
            name: entry["shape"]
            for name, entry in description["inputs"].items()
            if entry["role"] == "observation"
        }
        parts = {entries[name]["part"]: slot for name, slot in self.slots.items()}
        # A mask input is found under the part of the action that its head acts in, and also under
        # the path in its own name, as in "action_mask/move".
        self._slot_at = {
            name.removeprefix("action_mask/"): slot
            for name, slot in self.slots.items()
            if name.startswith("action_mask/")
        } | parts
        self._only_part = next(iter(parts)) if len(parts) == 1 else ""
        self._parents = parent_paths(self._slot_at)
        self._known_paths = {*self._slot_at, *self._parents}

    def read(self, action_mask: Any, named: dict[str, Any], observations: Arrays) -> Arrays:
        """Returns every mask input, with a row for each row of the `observations`, by input name.

        `named` holds the masks that came inside the observation, by input name.
        """
        rows = len(next(iter(observations.values())))
        action_mask = _from_column(action_mask)
        if isinstance(action_mask, np.ndarray) and len(self.slots) == 1:
            slot = self._slot_at[self._only_part]
            return {slot.name: self._read_slot(slot, action_mask, rows, observations)}
        values = {name: _from_column(mask) for name, mask in named.items() if mask is not None}
        if action_mask is not None:
            # With one mask input, a mask that isn't nested like the space can only be for that.
            is_nested = isinstance(action_mask, Mapping) or (
                not self._is_dict_space and parser.has_parts(action_mask)
            )
            self._collect(action_mask, "" if is_nested else self._only_part, values)
        if self._is_required and (forgotten := [x for x in self.slots if x not in values]):
            raise parser.forgotten_mask(forgotten)
        return {
            name: self._read_slot(slot, values.get(name), rows, observations)
            for name, slot in self.slots.items()
        }

    def _read_slot(self, slot: "MaskSlot", mask: Any, rows: int, observations: Arrays) -> Any:
        if mask is None:
            if (shape := self._row_shape(slot, observations)) is None:
                raise ValueError(
                    f"A mask of None can't stand for the input {slot}, since the observation "
                    "doesn't tell its sizes. Give a mask of all Trues."
                )
            return np.full((rows, *shape), slot.allow_all, slot.dtype)
        if slot.has_units and not self._has_steps:
            mask = slot.by_unit(mask, rows, self._row_shape(slot, observations))
        return slot.read_mask(mask, rows, self._has_steps)

    def _row_shape(self, slot: "MaskSlot", observations: Arrays) -> tuple[int, ...] | None:
        """The shape of `slot` with the observations' open sizes. None if they don't tell those."""
        if not (count := slot.shape.count(None)):
            return slot.shape
        opened = [
            tuple(n for n, own in zip(observations[name].shape, shape, strict=True) if own is None)
            for name, shape in self._observation_shapes.items()
        ]
        # The first open size of each observation is that of the batch.
        found = {sizes[1:] for sizes in opened if len(sizes) == count + 1}
        if self._has_steps and count == 1 and slot.shape[0] is None:
            found = {next(iter(observations.values())).shape[1:2]}
        if len(found) != 1:
            return None
        sizes = iter(found.pop())
        return tuple(next(sizes) if size is None else size for size in slot.shape)

    def _collect(self, mask: Any, path: str, values: dict[str, Any]) -> None:
        """Puts each part of `mask`, which is for the part of the space at `path`, in `values`."""
        mask = _from_column(mask)
        if _is_blank(mask) and not (isinstance(mask, Mapping) and path in self._parents):
            for part, slot in self._slot_at.items():
                if (mask is None or mask) and path in (part, *parent_paths([part])):
                    values.setdefault(slot.name, None)
            return
        if path in self._parents and (parts := self._split(mask, path)) is not None:
            for key, part in parts:
                self._collect(part, tensor_name((path, key)), values)
        elif path in self._slot_at and not isinstance(mask, Mapping):
            values[self._slot_at[path].name] = mask
        else:
            raise self._mismatch(f"the part {path!r}" if path else f"one {type(mask).__name__}")

    def _split(self, mask: Any, path: str) -> Iterable[tuple[Any, Any]] | None:
        """Returns the parts of `mask` with their keys, or None if it is one array."""
        layout = self._layout_at.get(path)
        if isinstance(mask, Mapping):
            return mask.items()
        if isinstance(layout, BranchLayout) and layout.shape and layout.takes_mask:
            return self._by_branch(mask, layout, path)
        if not parser.has_parts(mask):
            return enumerate(layout.split(mask)) if isinstance(layout, OneOfLayout) else None
        if isinstance(layout, PartsLayout) and self._skips_unmasked_parts(mask, layout, path):
            return enumerate(layout.split(mask))
        return enumerate(mask)

    def _by_branch(self, mask: Any, layout: BranchLayout, path: str) -> Iterable[tuple[Any, Any]]:
        """Cuts `mask` as the model's inputs are: by branch, nested or listed, or by grid row."""
        rows = layout.shape[0]
        if any(tensor_name((path, row)) in self._parents for row in range(rows)):
            return zip(map(tensor_name, np.ndindex(layout.shape)), layout.split(mask), strict=True)
        if len(layout.shape) > 1 and not self._is_known(path, len(layout.sizes) - 1):
            return enumerate(layout.split_rows(mask))
        return enumerate(layout.split(mask))

    def _skips_unmasked_parts(self, mask: Any, layout: PartsLayout, path: str) -> bool:
        """Whether a tuple lists only the discrete parts, while the model's inputs count all."""
        discrete = [key for key, part in layout.parts.items() if part.takes_mask]
        others = layout.parts.keys() - discrete
        return (
            len(mask) == len(discrete)
            and 0 in layout.parts
            and not any(self._is_known(path, key) for key in others)
            and all(
                _is_blank(part) or self._is_known(path, key)
                for key, part in zip(discrete, mask, strict=True)
            )
        )

    def _is_known(self, path: str, key: Any) -> bool:
        return tensor_name((path, key)) in self._known_paths

    def _mismatch(self, received: str) -> ValueError:
        if not self.slots:
            return ValueError(
                "`action_mask` was given, but this export has no mask input. Export a model that "
                'passes keras.Input(..., name="action_mask") to its head.'
            )
        expected = {part: slot.shape for part, slot in self._slot_at.items() if part}
        rule = f"have the parts {expected}" if expected else f"be one array, {self._slot_at['']}"
        return ValueError(f"`action_mask` must {rule}. Received {received}.")


class MaskSlot(InputSlot):
    """One mask input of a model. `layout` is that of the part of the action space it is for."""

    allow_all = 1
    _action_axes = 1  # How many last axes run over actions, and not over time.

    def __init__(self, name: str, entry: dict[str, Any], layout: MaskLayout | None) -> None:
        super().__init__(name, entry)
        self._layout: Any = layout
        self.has_units = isinstance(layout, BranchLayout) and layout.unit_axes > 0

    def read_mask(self, mask: Any, rows: int, has_steps: bool) -> np.ndarray:
        """Returns this many `rows` of `mask`. `has_steps` says whether each row is a sequence."""
        mask = self._arranged(mask)
        if self.dtype.kind == "b" and (mask := np.asarray(mask)).dtype.kind in "iuf":
            mask = parser.allowed(mask)  # A cast would allow negative values.
        if has_steps and rows > 1 and len(self.shape) > self._action_axes:
            shape = parser.shape_of(mask)
            if len(shape) == len(self.shape) and shape[0] == rows:
                raise ValueError(
                    f"`action_mask` of shape {shape} could hold a mask for each of the {rows} "
                    f"sequences, or one for each step. Give it both axes: {('batch', *self.shape)}."
                )
        return self.read_rows(mask, rows)

    def by_unit(self, mask: Any, rows: int, shape: tuple[int, ...] | None) -> Any:
        """Gives the unit axes of `shape` to a mask that is flat, by cell, or in Gymnasium's tuples.

        `shape` is that of one row of this input, if known. Any other mask is returned as it is.
        """
        if shape is None or parser.shape_of(mask) == shape:
            return mask
        units = shape[: -self._action_axes]
        array = self._layout.join_units(mask, math.prod(units))
        given = parser.shape_of(array)
        # Bits may come with one entry each, or with a pair.
        for unit in (shape[len(units) :], (self._layout.width,)):
            size = math.prod(units + unit)
            if given[-1:] in (unit[-1:], (size,)) and not isinstance(array, tuple):
                if given[0] == rows and len(given) > 1 and is_regrouping(given[1:], units + unit):
                    return np.reshape(array, (rows, *units, *unit))
                if is_regrouping(given, units + unit):
                    return np.reshape(array, units + unit)
        return mask

    def has_empty_branch(self, mask: np.ndarray) -> np.ndarray:
        """Bool [B]: whether a row of this input allows nothing at all, or nothing in a branch."""
        allowed, layout = parser.allowed(mask).reshape(len(mask), -1), self._layout
        is_flat = isinstance(layout, BranchLayout) and layout.width == allowed.shape[1]
        branches = layout.split(allowed) if is_flat else [allowed]
        return ~np.all([branch.any(axis=1) for branch in branches], axis=0)

    def _arranged(self, mask: Any) -> Any:
        if isinstance(self._layout, BranchLayout) and self.shape:
            return self._layout.flatten(mask, self.shape[-1])
        return mask


class PerBitSlot(MaskSlot):
    """A mask input with one entry for each bit of a MultiBinary.

    Casting a mask to the input's dtype could change its meaning, so the mask is translated.
    """

    def __init__(self, name: str, entry: dict[str, Any], layout: BitLayout, axes: int) -> None:
        super().__init__(name, entry, layout)
        self._bits, self._input_bits = layout.shape, self.shape[-axes:]
        self._action_axes = axes
        # An export takes an int8 input as int32, so "head_dtype" records what the head receives.
        # Exports of earlier releases lack it, and then a float input's meaning is unknown.
        usual = {"int32": "int8", "int64": "int64", "bool": "bool"}.get(self.dtype.name)
        self._head_dtype = entry.get("head_dtype", usual)
        self.allow_all = parser.BIT_FREE if self._head_dtype in ("int8", None) else 1

    def has_empty_branch(self, mask: np.ndarray) -> np.ndarray:
        return np.zeros(len(mask), bool)  # Each entry leaves its bit a value.

    def _arranged(self, mask: Any) -> Any:
        if self._head_dtype is None and getattr(mask, "dtype", None) != np.int8:
            return mask
        takes_codes = self._head_dtype == "int8"
        if isinstance(mask, list | tuple) and parser.shape_of(mask)[-1:] == self._input_bits[-1:]:
            is_typed = hasattr(mask[0], "dtype")
            mask = np.asarray(mask)
            if takes_codes and not is_typed and mask.dtype.kind == "i":
                mask = mask.astype(np.int8)  # Python's integers take the dtype of the input.
        pairs = parser.allowed(parser.flatten_bits(mask, self._bits))
        shape = (*pairs.shape[:-1], *self._input_bits)
        may_be_off, may_be_on = pairs[..., ::2].reshape(shape), pairs[..., 1::2].reshape(shape)
        if not (may_be_off | (may_be_on & takes_codes)).all():
            raise ValueError(
                f"`action_mask` forbids a bit to be 0, which the input {self} can't express. Give "
                'the model a mask input with dtype="int8" to force bits on, or one of width '
                f"{pairs.shape[-1]} for a pair for each bit."
            )
        return np.where(may_be_off, may_be_on * self.allow_all, parser.BIT_ON)


def check_cast_keeps_meaning(
    slot: MaskSlot, values: np.ndarray | None, dtype: str, declared: str, at_head: str
) -> None:
    """Raises if a model's own casts would change what a mask with an entry for each bit means.

    Args:
        values: The mask, or None if a graph computes it.
        dtype, declared, at_head: The dtype of the mask, of its input, and as its head receives it.
    """
    reads_codes = at_head == "int8"
    keeps_reading = (dtype == "int8") == reads_codes or (reads_codes and dtype == declared)
    if keeps_reading or not isinstance(slot, PerBitSlot):
        return
    if values is not None:
        # Only a 1 has two meanings. A 2 beside it shows that Gymnasium's codes were meant.
        shows_codes = reads_codes and (values == parser.BIT_FREE).any()
        if shows_codes or not (values == parser.BIT_ON).any():
            return
    raise ValueError(
        f"The mask {slot.name!r} has one entry for each bit, and the model would cast it from "
        f"{dtype} to {at_head}. That changes its meaning: a 1 forces its bit on in int8, and "
        "leaves it free in any other dtype. Give the mask and its keras.Input the same dtype."
    )


def _mask_slot(name: str, entry: dict[str, Any], layout: MaskLayout | None) -> MaskSlot:
    shape = tuple(entry["shape"][1:])
    if isinstance(layout, BitLayout) and (axes := parser.bit_axes(shape, layout.shape)):
        return PerBitSlot(name, entry, layout, axes)
    return MaskSlot(name, entry, layout)


def _layouts(layout: MaskLayout, path: str) -> Iterator[tuple[str, MaskLayout]]:
    """Yields `layout` and the layouts of all its parts, each with its path."""
    yield path, layout
    for key, part in layout.parts.items():
        yield from _layouts(part, tensor_name((path, key)))


def _from_column(mask: Any) -> Any:
    """Returns a table's column, with a mask in each cell, as one array; and others as they are."""
    if isinstance(mask, np.ndarray):
        return stack_cells(mask, "`action_mask`") if mask.dtype.hasobject else mask
    return _from_column(np.asarray(mask)) if is_series(mask) else mask


def _is_blank(mask: Any) -> bool:
    if isinstance(mask, Mapping | tuple):
        return all(map(_is_blank, mask.values() if isinstance(mask, Mapping) else mask))
    return mask is None
