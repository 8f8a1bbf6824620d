"""Matches an action mask, flat or nested as Gymnasium gives it, to the inputs of an export."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tf_policy_dists.serving.arrays import InputSlot
from tf_policy_dists.serving.description import Description, tensor_name
from tf_policy_dists.serving.runtimes import Arrays

Space = dict[str, Any]


class MaskReader:
    """Reads `action_mask` into the mask inputs. What it leaves out is wholly allowed."""

    def __init__(self, description: Description) -> None:
        self._space = description["action_space"]
        self.slots = {
            name: InputSlot(name, entry)
            for name, entry in description["inputs"].items()
            if entry["role"] == "mask"
        }
        self._slot_at = {description["inputs"][name]["part"]: s for name, s in self.slots.items()}

    def read(self, action_mask: Any, named: dict[str, Any], like: np.ndarray) -> Arrays:
        """Returns every mask input, with the batch and time axes of the observation `like`.

        `named` holds the masks that came inside the observation, by input name.
        """
        values = {name: named[name] for name in self.slots if name in named}
        if action_mask is not None:
            self._collect(action_mask, "", self._space, values)
        return {
            name: slot.read_rows(values[name], len(like)) if name in values else _ones(slot, like)
            for name, slot in self.slots.items()
        }

    def _collect(self, mask: Any, path: str, space: Space | None, values: dict[str, Any]) -> None:
        if mask is None:
            return
        if path in self._slot_at:
            values[self._slot_at[path].name] = _joined(mask, space)
            return
        branches = self._branches_under(path)
        if branches and not _is_nested(mask, [slot.shape[-1] for slot in branches]):
            mask = _split(mask, branches)
        is_expected = any(part.startswith(f"{path}/" if path else "") for part in self._slot_at)
        if not is_expected or not isinstance(mask, Mapping | list | tuple):
            raise self._mismatch(path)
        for key, child in mask.items() if isinstance(mask, Mapping) else enumerate(mask):
            self._collect(child, tensor_name((path, key)), _subspaces(space).get(key), values)

    def _branches_under(self, path: str) -> list[InputSlot]:
        branches: list[InputSlot] = []
        while slot := self._slot_at.get(tensor_name((path, len(branches)))):
            branches.append(slot)
        return branches

    def _mismatch(self, path: str) -> ValueError:
        if not self.slots:
            return ValueError(
                "`action_mask` was given, but this export has no mask input. Export a model that "
                'passes keras.Input(..., name="action_mask") to its head.'
            )
        expected = {part: slot.shape for part, slot in self._slot_at.items()}
        received = f"the part {path!r}" if path else "one array"
        return ValueError(f"`action_mask` must have the parts {expected}. Received {received}.")


def _ones(slot: InputSlot, like: np.ndarray) -> np.ndarray:
    sizes = [like.shape[axis] if size is None else size for axis, size in enumerate(slot.shape, 1)]
    return np.ones((len(like), *sizes), slot.dtype)


def _is_nested(mask: Any, widths: list[int]) -> bool:
    """Tells a mask with an entry for each part from a flat mask, and from a list of flat masks."""
    if not isinstance(mask, list | tuple):
        return isinstance(mask, Mapping)
    if len(mask) != len(widths) or np.isscalar(mask[0]):
        return False
    return len(widths) == 1 or not all(_is_row(entry, sum(widths)) for entry in mask)


def _split(mask: Any, branches: list[InputSlot]) -> list[np.ndarray]:
    array = np.asarray(mask)
    widths = [slot.shape[-1] for slot in branches]
    if array.shape[-1:] != (sum(widths),):
        raise ValueError(
            f"`action_mask` must have width {sum(widths)}, or be one array for each of the widths "
            f"{widths}. Received shape {array.shape}."
        )
    return np.split(array, np.cumsum(widths[:-1], dtype=int), axis=-1)


def _subspaces(space: Space | None) -> dict[Any, Space]:
    """Returns the spaces that have an entry of their own in Gymnasium's mask for `space`."""
    if space is None:
        return {}
    if space["type"] == "MultiDiscrete":
        return {
            index: {"type": "MultiDiscrete", "nvec": size}
            if isinstance(size, list)
            else {"type": "Discrete", "n": size}
            for index, size in enumerate(space["nvec"])
        }
    parts = space.get("spaces", [])
    return dict(parts if isinstance(parts, Mapping) else enumerate(parts))


def _width(space: Space) -> int:
    if space["type"] == "Discrete":
        return space["n"]
    return sum(map(_width, _subspaces(space).values()))


def _joined(mask: Any, space: Space | None) -> Any:
    """Returns a nested mask as one array, with its parts in the order of `space`."""
    if isinstance(mask, np.ndarray) or space is None:
        return mask
    parts = _subspaces(space)
    if not parts or not _is_nested(mask, [_width(part) for part in parts.values()]):
        return mask
    if isinstance(mask, Mapping):
        if not mask.keys() <= parts.keys():
            raise ValueError(
                f"`action_mask` may have the keys {list(parts)}. Received {list(mask)}."
            )
        mask = [mask.get(key) for key in parts]
    pieces = []
    for entry, (key, part) in zip(mask, parts.items(), strict=True):
        piece = np.ones(_width(part)) if entry is None else np.asarray(_joined(entry, part))
        if part["type"] == "Discrete" and piece.shape[-1:] != (part["n"],):
            raise ValueError(
                f"Part {key!r} of `action_mask` must have width {part['n']}. "
                f"Received shape {piece.shape}."
            )
        pieces.append(piece)
    leading = np.broadcast_shapes(*(piece.shape[:-1] for piece in pieces))
    return np.concatenate([np.broadcast_to(p, (*leading, p.shape[-1])) for p in pieces], axis=-1)


def _is_row(entry: Any, width: int) -> bool:
    return isinstance(entry, list | np.ndarray) and len(entry) == width and np.isscalar(entry[0])
