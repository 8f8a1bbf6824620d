"""The layouts that a mask can have for one described action space, read in NumPy."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tf_policy_dists.masks import parser
from tf_policy_dists.specs.action_spaces import ArraySpace, Space, subspaces, unit_axes_of
from tf_policy_dists.specs.nesting import Nesting


def mask_layout(space: Space) -> "MaskLayout":
    """Returns the layout for a described space. Make it once, and use it at every step."""
    if "spaces" not in space:
        members = ArraySpace(space)
        return (BitLayout if members.is_binary else BranchLayout)(members, unit_axes_of(space))
    return OneOfLayout(space) if space["type"] == "OneOf" else PartsLayout(space)


class MaskLayout:
    """How to read the masks of an action space.

    Attributes:
        parts: The layouts of the parts of a Dict, Tuple or OneOf, by key or position.
        takes_mask: Whether any part of the space is discrete.
    """

    parts: Mapping[Any, "MaskLayout"] = {}
    takes_mask = True

    def with_bit_pairs(self, mask: Any) -> Any:
        """Returns `mask` with bool pairs for each MultiBinary part, and all else as it was.

        The result keeps its meaning when it is cast to another dtype, such as a buffer's float32.
        """
        return mask


class BranchLayout(MaskLayout):
    """A space of arrays, with a branch for each entry. A continuous space has no branches.

    A space does not say which head acts in it. So a mask of an unexpected width isn't refused here:
    it may be for a `RankingHead`, or hold the tables of a `DependentCategoricalHead`.

    Attributes:
        unit_axes: How many axes of units stand before a mask's last. All else is of one unit.
    """

    def __init__(self, members: ArraySpace, unit_axes: int) -> None:
        self.shape, self.sizes, self.unit_axes = members.shape, members.branches, unit_axes
        self.width = sum(self.sizes)
        self.takes_mask = bool(self.sizes) or members.is_pointer

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.array([0, *itertools.accumulate(self.sizes[:-1])])

    def _listed(self, mask: Any) -> list[Any] | None:
        """The entries of a mask that has one for each branch, or else None."""
        mask = parser.unnest_branches(mask, self.shape, self.width)
        is_listed = parser.is_per_branch(mask, len(self.sizes), self.width)
        return list(mask) if is_listed and len(mask) == len(self.sizes) else None

    def flatten(self, mask: Any, width: int | None) -> Any:
        """Returns `mask` as one flat array of `width`. A mask that doesn't fit stays as it is."""
        if width == self.width:
            mask = parser.merge_grid(mask, self.shape, self.width)
        if not self.shape or not isinstance(mask, list | tuple):
            return mask
        mask = parser.unnest_branches(mask, self.shape, self.width)
        if not self.sizes:  # Gymnasium puts the mask of a pointer's one branch in a tuple.
            return mask[0] if isinstance(mask, tuple) and len(mask) == 1 else mask
        if width == self.width:
            return parser.flatten_branches(mask, self.sizes)
        if (tables := self._listed(mask)) and not any(table is None for table in tables):
            # The first branch has no parents, so its table shows how many axes are leading.
            leading = len(parser.shape_of(tables[0])) - 1
            shapes = [parser.shape_of(table)[leading:] for table in tables]
            if sum(map(math.prod, shapes)) == width:
                return parser.flatten_tables(tables, shapes)
        return mask

    def join_units(self, mask: Any, units: int) -> Any:
        """Joins Gymnasium's tuples, with an array for each branch of each unit, into a flat mask.

        A mask in any other layout is returned as it is.
        """
        if not (isinstance(mask, tuple) and self.sizes):
            return mask
        arrays = list(_tuple_entries(mask))
        sizes = self.sizes * units
        fits = len(arrays) == len(sizes) > 0 and all(
            x is None or parser.shape_of(x)[-1:] == (n,) for x, n in zip(arrays, sizes, strict=True)
        )
        return parser.flatten_branches(arrays, sizes) if fits else mask

    def split(self, mask: Any) -> list[Any]:
        """Returns a mask or None for each branch, in row-major order."""
        if listed := self._listed(mask):
            return listed
        mask = parser.merge_grid(mask, self.shape, self.width)
        return np.split(parser.flatten_branches(mask, self.sizes), self._starts[1:], axis=-1)

    def split_rows(self, mask: Any) -> list[Any]:
        """Returns a flat mask for each row of a grid of branches."""
        step = len(self.sizes) // self.shape[0]
        widths = np.reshape(self.sizes, (-1, step)).sum(axis=1)
        if isinstance(mask, list | tuple) and len(mask) == len(widths):
            rows = zip(mask, widths, strict=True)
            if all(row is None or parser.shape_of(row)[-1:] == (width,) for row, width in rows):
                return list(mask)
        return np.split(self.flatten(mask, self.width), self._starts[step::step], axis=-1)


class BitLayout(BranchLayout):
    """A MultiBinary: each bit is a branch of two actions, off and on."""

    def with_bit_pairs(self, mask: Any) -> Any:
        return (
            parser.flatten_bits(mask, self.shape) if parser.is_per_bit(mask, self.shape) else mask
        )

    def flatten(self, mask: Any, width: int | None) -> Any:
        return parser.flatten_bits(mask, self.shape) if width == self.width else mask

    def split(self, mask: Any) -> list[Any]:
        return super().split(self.with_bit_pairs(mask))


class PartsLayout(MaskLayout):
    """A Dict or Tuple. One array for the whole space is left for the model to cut up."""

    def __init__(self, space: Space) -> None:
        self.parts = {key: mask_layout(part) for key, part in subspaces(space).items()}
        self._nesting = Nesting(tuple(self.parts))
        self._takes_masks = [part.takes_mask for part in self.parts.values()]
        self.takes_mask = any(self._takes_masks)
        self._has_bits: bool = any(
            isinstance(part, BitLayout) or (isinstance(part, PartsLayout) and part._has_bits)
            for part in self.parts.values()
        )

    def split(self, mask: Any) -> list[Any]:
        """Returns a mask or None for each of `parts`."""
        return parser.split_parts(mask, self._nesting, self._takes_masks)

    def _with_layouts(self, mask: Any) -> list[tuple[Any, MaskLayout, Any]]:
        """The key, layout and mask of each entry. A dict may also give a tuple's positions."""
        if not isinstance(mask, Mapping):
            return list(zip(self.parts, self.parts.values(), self.split(mask), strict=True))
        if not mask.keys() <= self.parts.keys():
            self.split(mask)  # Raises, naming the keys that the space has.
        return [(key, self.parts[key], part) for key, part in mask.items()]

    def with_bit_pairs(self, mask: Any) -> Any:
        if not self._has_bits or not parser.has_parts(mask):
            return mask
        parts = {key: layout.with_bit_pairs(part) for key, layout, part in self._with_layouts(mask)}
        return parts if isinstance(mask, Mapping) else tuple(parts.values())


class OneOfLayout(PartsLayout):
    """A OneOf. Its `parts` are the alternatives, and last the choice among them."""

    def __init__(self, space: Space) -> None:
        choice = {"type": "Discrete", "n": len(space["spaces"])}
        super().__init__({"type": "Tuple", "spaces": [*space["spaces"], choice]})

    def split(self, mask: Any) -> list[Any]:
        return parser.split_one_of(mask, len(self.parts) - 1)


def _tuple_entries(mask: Any) -> Iterator[Any]:
    if isinstance(mask, tuple) and parser.has_parts(mask):
        for part in mask:
            yield from _tuple_entries(part)
    else:
        yield mask
