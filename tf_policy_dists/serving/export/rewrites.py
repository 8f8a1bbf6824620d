"""Replaces the ops of a traced graph that LiteRT or ONNX lacks, or that a converter gets wrong.

Working on the graph also reaches TensorFlow Probability's formulas, and a user's own.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.distributions.math.numerics import choose
from tf_policy_dists.model.graphs import Tensors, ancestors
from tf_policy_dists.serving.export.special_functions import SPECIAL_FUNCTIONS, as_series
from tf_policy_dists.serving.export.tables import TABLE_RULES

# By op type. A rule takes an op and its inputs, and gives None for a use that it leaves as it is.
Rules = Mapping[str, Callable[..., Any]]


def rewritten(
    outputs: Tensors, rules: Rules, head_ops: Collection[tf.Operation], missing: Collection[str]
) -> Tensors:
    """Computes `outputs` again in the graph that is being traced, with those ops replaced.

    The converters drop the first computation, which nothing then reads. Ops inside a nested graph,
    such as that of a `tf.function`, stay as they are.

    Args:
        outputs: What the file will output.
        rules: The format's rules, which apply to the whole graph.
        head_ops: The ops inside heads. There every special function becomes an exact series.
        missing: The types of the special functions that become a series elsewhere too. The others
            stay, because on a wide layer a series takes several times as long.
    """
    graph, needed = tf.compat.v1.get_default_graph(), ancestors(list(outputs.values()))
    replaced: dict[str, tf.Tensor] = {}
    for op in [op for op in graph.get_operations() if op in needed]:  # In the order of creation.
        inputs = [replaced.get(tensor.name, tensor) for tensor in op.inputs]
        needs_series = op in head_ops or op.type in missing
        if (result := _replacement(op, inputs, rules, needs_series)) is not None:
            results = tf.nest.flatten(result)
        elif any(tensor.name in replaced for tensor in op.inputs):
            results = copy_op(op, inputs)
        else:
            continue
        for old, new in zip(op.outputs, results, strict=True):
            new.set_shape(old.shape)
            replaced[old.name] = new
    return {name: replaced.get(tensor.name, tensor) for name, tensor in outputs.items()}


def copy_op(op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """Adds an op like `op`, on other inputs, to the current graph. Returns its outputs."""
    graph, dtypes = tf.compat.v1.get_default_graph(), [tensor.dtype for tensor in op.outputs]
    return graph.create_op(op.type, inputs, dtypes, attrs=dict(op.node_def.attr)).outputs


def _replacement(
    op: tf.Operation, inputs: list[tf.Tensor], rules: Rules, needs_series: bool
) -> Any:
    if "Gelu/" in op.name:  # LiteRT has all of GELU as one op, and recognises it by its parts.
        return None
    if needs_series and op.type in SPECIAL_FUNCTIONS and inputs[0].dtype == tf.float32:
        return as_series(op.type, *inputs)
    if op.type in rules and all(x.shape.rank is not None for x in inputs):
        return rules[op.type](op, *inputs)
    return None


def _scalar_first(op: tf.Operation, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor | None:
    """LiteRT's converter swaps the operands of `scalar - transpose(y)`, and of that quotient."""
    if x.shape.rank or y.shape.rank < 2:
        return None
    return (tf.subtract if op.type == "Sub" else tf.realdiv)(tf.reshape(x, [1]), y)


def _times_zero(op: tf.Operation, *factors: tf.Tensor) -> tf.Tensor | None:
    """LiteRT's converter folds `x * 0` into a constant, which is broken if a size is unknown."""
    for x, factor in (factors, factors[::-1]):
        # The converter folds the negation of a constant, but `get_static_value` doesn't. -0 is 0.
        while factor.op.type == "Neg":
            factor = factor.op.inputs[0]
        value = tf.get_static_value(factor)
        if x.dtype.is_floating and value is not None and not np.any(value):
            # Zeros that aren't folded, NaN where x isn't finite, and in the product's shape.
            return x - x + factor
    return None


def _shared_matrix(op: tf.Operation, matrix: tf.Tensor, columns: tf.Tensor) -> tf.Tensor | None:
    """LiteRT's converter fails on one matrix times a batch of columns, [..., N, 1]."""
    is_plain = not (op.get_attr("adj_x") or op.get_attr("adj_y"))
    if not (is_plain and matrix.shape.rank == 2 and columns.shape[-1] == 1):
        return None
    return tf.expand_dims(tf.matmul(columns[..., 0], matrix, transpose_b=True), -1)


def _with_new_axes(op: tf.Operation, x: tf.Tensor, *bounds: tf.Tensor) -> tf.Tensor | None:
    """Both converters fail on some uses of `x[..., None]`, so slice and then expand."""
    values = [tf.get_static_value(bound) for bound in bounds]
    if not op.get_attr("new_axis_mask") or any(value is None for value in values):
        return None

    def is_set(name: str, place: int) -> bool:
        return bool(op.get_attr(f"{name}_mask") >> place & 1)

    index: list[Any] = []
    new_axes: list[int] = []
    axis = 0
    for place, (begin, end, stride) in enumerate(zip(*values, strict=True)):
        if is_set("ellipsis", place):
            count = x.shape.rank + op.get_attr("new_axis_mask").bit_count() - len(values[0]) + 1
            index, axis = index + [slice(None)] * count, axis + count
        elif is_set("new_axis", place):
            new_axes, axis = [*new_axes, axis], axis + 1
        elif is_set("shrink_axis", place):
            index.append(begin)
        else:
            ends = (
                None if is_set("begin", place) else begin,
                None if is_set("end", place) else end,
            )
            index, axis = [*index, slice(*ends, None if stride == 1 else stride)], axis + 1
    if any(part != slice(None) for part in index):
        x = x[tuple(index)]
    return functools.reduce(tf.expand_dims, new_axes, x)


def _parts_again(op: tf.Operation, axis: tf.Tensor, joined: tf.Tensor) -> Any:
    """Skips a split of what was just joined, so that a runtime can fold a part that is constant."""
    while joined.op.type == "Identity":
        joined = joined.op.inputs[0]
    if joined.op.type != "ConcatV2":
        return None
    *parts, joined_axis = joined.op.inputs
    axes = [tf.get_static_value(x) for x in (axis, joined_axis)]
    is_last = all(x in (-1, joined.shape.rank - 1) for x in axes)
    widths = [[x.shape[-1] for x in tensors] for tensors in (parts, op.outputs)]
    return parts if is_last and None not in widths[0] and widths[0] == widths[1] else None


def _split_flags(op: tf.Operation, x: tf.Tensor, sizes: tf.Tensor, axis: tf.Tensor) -> Any:
    """LiteRT can't split bools."""
    if x.dtype != tf.bool:
        return None
    parts = tf.split(tf.cast(x, tf.int32), sizes, axis, len(op.outputs))
    return [tf.cast(part, tf.bool) for part in parts]


def _broadcast_shape(op: tf.Operation, *shapes: tf.Tensor) -> tf.Tensor | None:
    if not all(shape.shape.is_fully_defined() for shape in shapes):
        return None
    rank = max(shape.shape[0] for shape in shapes)
    first, second = (
        x if x.shape[0] == rank else tf.concat([tf.ones(rank - x.shape[0], x.dtype), x], 0)
        for x in shapes
    )
    return tf.where(tf.equal(first, 1), second, first)


def _band(matrix: tf.Tensor, below: Any, above: Any) -> np.ndarray | None:
    """Bool [M, N]: the main diagonal, with this many diagonals on each side (-1 for all)."""
    below, above = tf.get_static_value(below), tf.get_static_value(above)
    is_known = below is not None and above is not None and matrix.shape[-2:].is_fully_defined()
    if not (is_known and matrix.dtype.is_floating):
        return None
    rows, columns = np.indices(matrix.shape[-2:])
    return ((below < 0) | (rows - columns <= below)) & ((above < 0) | (columns - rows <= above))


def _identity(matrix: tf.Tensor, offset: tf.Tensor) -> np.ndarray | None:
    """Bool [N, N]: the diagonal at `offset`, if that is the main one of a square `matrix`."""
    is_main = np.all(tf.get_static_value(offset) == 0) and matrix.shape[-1] == matrix.shape[-2]
    return _band(matrix, 0, 0) if is_main else None


def _band_part(op: tf.Operation, matrix: tf.Tensor, *sides: tf.Tensor) -> tf.Tensor | None:
    band = _band(matrix, *sides)
    return None if band is None else choose(~band, 0, matrix)


def _diagonal(op: tf.Operation, matrix: tf.Tensor, offset: tf.Tensor, _: Any) -> tf.Tensor | None:
    band = _identity(matrix, offset)
    return None if band is None else tf.reduce_sum(choose(~band, 0, matrix), -1)


def _with_diagonal(
    op: tf.Operation, matrix: tf.Tensor, diagonal: tf.Tensor, offset: tf.Tensor
) -> tf.Tensor | None:
    band = _identity(matrix, offset)
    return None if band is None else tf.where(band, tf.expand_dims(diagonal, -1), matrix)


def _triangular_solve(op: tf.Operation, matrix: tf.Tensor, right: tf.Tensor) -> tf.Tensor | None:
    """Forward substitution, unrolled."""
    size = matrix.shape[-1]
    if op.get_attr("adjoint") or not op.get_attr("lower") or size is None:
        return None
    solved = []
    for row, column in enumerate(tf.split(matrix, size, -1)):
        pivot, remainder = (tf.gather(x, [row], axis=x.shape.rank - 2) for x in (column, right))
        solved.append(remainder / pivot)
        right -= column * solved[-1]
    return tf.concat(solved, -2)


ONNX_RULES: Rules = {
    **TABLE_RULES,
    "StridedSlice": _with_new_axes,
    "Split": _parts_again,
    # The ops of a multivariate normal.
    "BroadcastArgs": _broadcast_shape,
    "MatrixBandPart": _band_part,
    "MatrixDiagPartV3": _diagonal,
    "MatrixSetDiagV3": _with_diagonal,
    "MatrixTriangularSolve": _triangular_solve,
}
LITERT_RULES: Rules = {
    **ONNX_RULES,  # LiteRT needs each of those too.
    "Sub": _scalar_first,
    "RealDiv": _scalar_first,
    "Mul": _times_zero,
    "BatchMatMulV2": _shared_matrix,
    "SplitV": _split_flags,
}
