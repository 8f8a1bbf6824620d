"""The one parser of action masks, for NumPy arrays and tensors alike.

Shapes and dtypes alone decide a mask's layout, so a traced graph reads a mask as NumPy does. The
caller hands in the few array operations, as an `ArrayOps`. In the flat layout, [..., N], the
branches stand side by side, and a value above 0 allows its action.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tf_policy_dists.specs.nesting import Nesting

Shape = tuple[Any, ...]

# The codes in Gymnasium's int8 mask for a MultiBinary.
BIT_OFF, BIT_ON, BIT_FREE = 0, 1, 2


class ArrayOps:
    """The array operations that the parser needs, in NumPy. A subclass gives them for tensors."""

    def as_array(self, value: Any) -> Any:
        """`value` as an array, in the dtype that it came with."""
        return np.asarray(value)

    def as_mask(self, array: Any, width: int) -> Any:
        """`array` [..., width] as a finished mask. NumPy keeps the numbers, which a model reads."""
        return array

    def allowed(self, array: Any) -> Any:
        """Where `array` is true, or above 0."""
        return array > 0

    def values(self, array: Any) -> np.ndarray | None:
        """The values of `array`, or None if they are not known yet."""
        return array

    def equal(self, array: Any, value: int) -> Any:
        """Where `array` equals `value`."""
        return array == value

    def any_in_row(self, flags: Any) -> Any:
        """Bool [..., 1]: whether any of `flags` [..., N] is set."""
        return flags.any(axis=-1, keepdims=True)

    def merge_last_axes(self, array: Any, count: int) -> Any:
        """`array` with its last `count` axes flattened into one."""
        rank = array.ndim - count
        return array.reshape(*array.shape[:rank], math.prod(array.shape[rank:]))

    def stack(self, arrays: Sequence[Any]) -> Any:
        """Stacks arrays of one shape on a new last axis."""
        return np.stack(arrays, -1)

    def join(self, masks: Sequence[Any]) -> Any:
        """Concatenates masks on the last axis. Their leading axes broadcast."""
        if len(leading := {mask.shape[:-1] for mask in masks}) > 1:
            rows = np.broadcast_shapes(*leading)
            masks = [np.broadcast_to(mask, (*rows, mask.shape[-1])) for mask in masks]
        return np.concatenate(masks, -1)


NUMPY = ArrayOps()


def allowed(mask: Any) -> np.ndarray:
    """Where a flat mask allows its action."""
    return NUMPY.allowed(np.asarray(mask))


def flatten_branches(mask: Any, sizes: Sequence[int], ops: ArrayOps = NUMPY) -> Any:
    """Returns the flat mask [..., N] for branches of the given `sizes`, which sum to N.

    `mask` is flat already, or a list with an array [..., size] or None for each branch.
    """
    if isinstance(mask, Mapping):
        raise TypeError(
            f"`action_mask` must be an array, or a list with one per branch. Received a dict with "
            f"keys {list(mask)}, which suits only a composite head."
        )
    width = sum(sizes)
    if not is_per_branch(mask, len(sizes), width):
        return _read_array(mask, sizes, None, ops)
    if len(mask) != len(sizes):
        raise ValueError(
            f"`action_mask` must have width {width}, or be one array for each of the branches "
            f"{list(sizes)}. Received {len(mask)} arrays."
        )
    return ops.join([_read_array(part, sizes, branch, ops) for branch, part in enumerate(mask)])


def flatten_tables(mask: Any, shapes: Sequence[Sequence[int]], ops: ArrayOps = NUMPY) -> Any:
    """Returns the flat mask for dependent branches, whose tables have the given `shapes`.

    `mask` is flat already, or a list with a table, a flattened table or None for each branch.
    """
    if isinstance(mask, list | tuple) and len(mask) == len(shapes):
        mask = [
            ops.merge_last_axes(ops.as_array(table), len(shape))
            if len(shape) > 1 and _ends_with(table, tuple(shape))
            else table
            for table, shape in zip(mask, shapes, strict=True)
        ]
    try:
        return flatten_branches(mask, [math.prod(shape) for shape in shapes], ops)
    except ValueError as error:
        raise ValueError(
            f"{error} By `mask_parents`, the branches' tables have the shapes {shapes}, and a flat "
            "mask is those tables flattened and joined."
        ) from None


def flatten_bits(mask: Any, shape: Shape, ops: ArrayOps = NUMPY) -> Any:
    """Returns [..., 2A] for A bits of the given `shape`: may each bit be 0, and may it be 1.

    `mask` holds such pairs already, flat or one for each bit. Or it has one entry for each bit:
    in int8, Gymnasium's codes; in any other dtype, whether the bit may be 1.
    """
    count = math.prod(shape)
    if is_per_bit(mask, shape):
        axes = bit_axes(shape_of(mask), shape)
        return _bit_pairs(ops.merge_last_axes(ops.as_array(mask), axes), ops)
    try:
        return flatten_branches(unnest_branches(mask, shape, 2 * count), [2] * count, ops)
    except ValueError as error:
        raise ValueError(
            f"{error} Each bit takes a pair: whether it may be 0, and whether it may be 1. Or give "
            f"one entry for each bit, in the shape {shape}."
        ) from None


def is_per_bit(mask: Any, shape: Shape) -> bool:
    """Whether `mask` has one entry for each bit of `shape`, and not a pair."""
    count = math.prod(shape)
    mask = unnest_branches(mask, shape, 2 * count)
    is_listed = isinstance(mask, list | tuple) and len(mask) == count
    if is_listed and all(part is None or _ends_with(part, (2,)) for part in mask):
        return False  # For two bits this could also be two rows, but pairs take precedence.
    return bit_axes(shape_of(mask), shape) > 0


def bit_axes(mask_shape: Shape, shape: Shape) -> int:
    """How many last axes of `mask_shape` run over bits of `shape`, as they are or flattened."""
    if mask_shape[-len(shape) :] == shape:
        return len(shape)
    return int(mask_shape[-1:] == (math.prod(shape),))


def _bit_pairs(bits: Any, ops: ArrayOps) -> Any:
    """Turns one entry for each bit into pairs. A row of unknown codes allows nothing."""
    if bits.dtype == np.int8:
        is_free = ops.equal(bits, BIT_FREE)
        pairs = [ops.equal(bits, BIT_OFF) | is_free, ops.equal(bits, BIT_ON) | is_free]
    else:
        _refuse_gymnasium_codes(ops.values(bits))
        may_be_on = ops.allowed(bits)
        pairs = [may_be_on | True, may_be_on]
        if bits.dtype != np.bool_:  # A graph can't raise for Gymnasium's codes in another dtype.
            has_on, has_free = (
                ops.any_in_row(
                    bits == code if "float" in bits.dtype.name else ops.equal(bits, code)
                )
                for code in (BIT_ON, BIT_FREE)
            )
            pairs = [flags & ~(has_on & has_free) for flags in pairs]
    return ops.merge_last_axes(ops.stack(pairs), 2)


def _refuse_gymnasium_codes(bits: np.ndarray | None) -> None:
    """A 2 shows that Gymnasium's codes were meant, and then a 1 would be misread as "free"."""
    if bits is not None and (bits == BIT_FREE).any() and (bits == BIT_ON).any():
        raise ValueError(
            f"`action_mask` holds Gymnasium's codes for a MultiBinary (0 off, 1 on, 2 free) as "
            f"{bits.dtype}, but only in int8 does a 1 force its bit on. Give the mask as np.int8, "
            'and declare a model\'s mask input with dtype="int8".'
        )


def unnest_branches(mask: Any, grid: Shape, width: int) -> Any:
    """Lists, in row-major order, the branches' masks that are nested like a MultiDiscrete's `grid`.

    A mask in any other layout is returned as it is. `width` is the width of a flat mask.
    """
    if len(grid) < 2 or not isinstance(mask, list | tuple):
        return mask
    branches = _grid_entries(mask, grid)
    return branches if branches and is_per_branch(branches, len(branches), width) else mask


def merge_grid(mask: Any, grid: Shape, width: int, ops: ArrayOps = NUMPY) -> Any:
    """Flattens an array with a mask for each cell of a MultiDiscrete, such as [H, W, N].

    The cells are all axes of `grid` but the last. A mask in any other layout is returned as it is.
    """
    cells = grid[:-1]
    count = math.prod(cells)
    if count < 2 or width % count or isinstance(mask, list | tuple):
        return mask
    is_by_cell = _ends_with(mask, (*cells, width // count))
    return ops.merge_last_axes(ops.as_array(mask), len(grid)) if is_by_cell else mask


def _grid_entries(mask: Any, grid: Shape) -> list[Any] | None:
    if mask is None:
        return [None] * math.prod(grid)
    if not grid:
        return None if np.isscalar(mask) else [mask]
    if not isinstance(mask, list | tuple | np.ndarray) or shape_of(mask)[:1] != grid[:1]:
        return None
    rows = [_grid_entries(row, grid[1:]) for row in mask]
    return [entry for row in rows for entry in row or []] if all(rows) else None


def split_parts(mask: Any, nesting: Nesting, takes_mask: Sequence[bool]) -> list[Any]:
    """Returns a mask or None for each part of a Dict or Tuple space.

    A dict may leave parts out. A tuple may list only the parts for which `takes_mask` is true.
    """
    if not nesting.is_dict and isinstance(mask, list | tuple) and len(mask) == sum(takes_mask):
        given = iter(mask)
        return [next(given) if takes else None for takes in takes_mask]
    return nesting.unpack(mask, "action_mask", optional=True)


def split_one_of(mask: Any, count: int) -> list[Any]:
    """Returns a mask or None for each of a OneOf's `count` alternatives, and last its choice's."""
    if not has_parts(mask):
        return [*[None] * count, mask]
    if isinstance(mask, Mapping) or len(mask) - count not in (0, 1):
        raise ValueError(
            f"`action_mask` must be one array for the choice, or a tuple with an entry for "
            f"each of the {count} alternatives and, optionally, a last one for the choice. "
            f"Received: {mask!r}."
        )
    return [*mask, None][: count + 1]


def forgotten_mask(inputs: Sequence[str]) -> ValueError:
    """Returns the error for a call that gives nothing to the mask `inputs` of a model."""
    return ValueError(
        f"The model takes an action mask, but none was given for its inputs {list(inputs)}, so it "
        "could play illegal actions. Pass the environment's `action_mask`, or a mask of all Trues "
        "to allow every action."
    )


def has_parts(mask: Any) -> bool:
    """Whether `mask` is a dict or a sequence of masks, and not an array or a list of numbers."""
    if isinstance(mask, list | tuple):
        return not all(map(np.isscalar, mask))
    return isinstance(mask, Mapping)


def is_per_branch(mask: Any, count: int, width: int) -> bool:
    """Whether `mask` lists the masks of `count` branches, and is not a flat mask of `width`."""
    if not isinstance(mask, list | tuple) or not mask:
        return False
    # Nested lists can also spell a flat mask: then they hold numbers, or rows of full width.
    last_axes = {None if part is None else shape_of(part)[-1:] for part in mask}
    return last_axes != {()} and (last_axes != {(width,)} or count == len(mask) == 1)


def shape_of(value: Any) -> Shape:
    """The shape of an array, a tensor or nested lists, without converting anything."""
    if isinstance(value, list | tuple):
        return (len(value), *shape_of(value[0])) if value else (0,)
    shape = getattr(value, "shape", ())
    return tuple(shape) if shape else ()  # A tensor's shape is false if its rank is unknown.


def _ends_with(value: Any, shape: Shape) -> bool:
    return shape_of(value)[-len(shape) :] == shape


def _read_array(value: Any, sizes: Sequence[int], branch: int | None, ops: ArrayOps) -> Any:
    """Reads the mask of one `branch`, or the flat mask of all if that is None."""
    width = sum(sizes) if branch is None else sizes[branch]
    array = ops.as_array(np.ones(width, bool) if value is None else value)
    if shape_of(array)[-1:] in ((width,), (None,)):
        return ops.as_mask(array, width)
    if branch is None:
        name, hint = "", f"the sum of the branches {list(sizes)}; or give one array per branch"
    else:
        name, hint = f"[{branch}]", f"a flat mask has width {sum(sizes)}"
    raise ValueError(
        f"`action_mask{name}` must have width {width} on its last axis ({hint}). "
        f"Received shape {array.shape}."
    )
