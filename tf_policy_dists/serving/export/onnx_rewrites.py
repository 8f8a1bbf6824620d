"""Rewrites the TensorFlow ops that tf2onnx lacks, or converts into something else."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tf_policy_dists.extras import import_extra

# The codes of dtypes in ONNX.
_FLOAT32, _INT32, _INT64, _BOOL, _FLOAT64 = 1, 6, 7, 9, 11
_FIRST_WITH_MOD = 10  # Unity's files have an older opset.

Rewriter = Callable[[Any, list[Any]], list[Any]]


def _for_each(*op_types: str) -> Callable[[Callable[[Any, Any], None]], Rewriter]:
    """Makes a tf2onnx rewriter from a function that changes one node of a graph in place."""

    def decorate(rewrite: Callable[[Any, Any], None]) -> Rewriter:
        def rewriter(graph: Any, nodes: list[Any]) -> list[Any]:
            for node in [node for node in nodes if node.type in op_types]:
                rewrite(graph, node)
            return graph.get_nodes()

        return rewriter

    return decorate


@_for_each("Select", "SelectV2")
def _keep_select(graph: Any, node: Any) -> None:
    """Stops tf2onnx from selecting floats by multiplying, which turns a masked -inf into NaN."""
    if graph.get_dtype(node.output[0]) in (_FLOAT32, _FLOAT64):
        node.set_attr("handles_nan", True)


@_for_each("Log1p")
def _spell_out_log1p(graph: Any, node: Any) -> None:
    """Writes log1p(x), which ONNX lacks, as log(1 + x). The LiteRT converter does the same."""
    x = node.input[0]
    _become(graph, node, "Log", _op(graph, "Add", x, _constant(graph, 1, x)))


@_for_each("Erfc")
def _spell_out_erfc(graph: Any, node: Any) -> None:
    """Writes erfc(x), which ONNX lacks and `gelu` uses, as 1 - erf(x)."""
    x = node.input[0]
    _become(graph, node, "Sub", _constant(graph, 1, x), _op(graph, "Erf", x))


@_for_each("Expm1")
def _spell_out_expm1(graph: Any, node: Any) -> None:
    """Writes expm1(x), which ONNX lacks and `celu` uses, as exp(x) - 1."""
    x = node.input[0]
    _become(graph, node, "Sub", _op(graph, "Exp", x), _constant(graph, 1, x))


@_for_each("Bucketize")
def _spell_out_bucketize(graph: Any, node: Any) -> None:
    """Writes the op behind `Discretization`, which ONNX lacks, as a count of boundaries passed."""
    x, count = node.input[0], _constant(graph, 0, node.output[0])
    for boundary in node.attr.pop("boundaries").floats:
        passed = _op(graph, "Not", _less(graph, x, boundary))
        count = _op(graph, "Add", _op(graph, "Cast", passed, dtype=_INT32, to=_INT32), count)
    _become(graph, node, "Identity", count)


@_for_each("OneHot")
def _keep_negative_index_empty(graph: Any, node: Any) -> None:
    """TensorFlow gives all zeros for a negative index, where ONNX counts from the end."""
    index, depth, *values = node.input
    if (dtype := graph.get_dtype(index)) in (_INT32, _INT64):
        past_the_end = _op(graph, "Cast", depth, dtype=dtype, to=dtype)
        index = _op(graph, "Where", _less(graph, index, 0), past_the_end, index, dtype=dtype)
        _become(graph, node, "OneHot", index, depth, *values)


@_for_each("FloorMod")
def _keep_remainder_positive(graph: Any, node: Any) -> None:
    """tf2onnx gives a negative integer a negative remainder. ONNX's `Mod` is TensorFlow's."""
    if graph.get_dtype(node.output[0]) in (_INT32, _INT64) and graph.opset >= _FIRST_WITH_MOD:
        remainder = _op(graph, "Mod", *node.input)
        graph.set_shape(remainder, graph.get_shape(node.output[0]))
        _become(graph, node, "Identity", remainder)


@_for_each("All")
def _shorten_all(graph: Any, node: Any) -> None:
    """Writes `reduce_all` as a minimum, in three ops where tf2onnx takes five."""
    flags, rank = node.input[0], graph.get_rank(node.input[0])
    axes = np.ravel(node.inputs[1].get_tensor_value() if node.inputs[1].is_const() else [])
    if not rank or not len(axes):
        return
    numbers = _op(graph, "Cast", flags, dtype=_INT32, to=_INT32)
    keepdims = node.get_attr_value("keep_dims", 0)
    least = _op(graph, "ReduceMin", numbers, axes=[int(x) % rank for x in axes], keepdims=keepdims)
    graph.set_shape(least, graph.get_shape(node.output[0]))
    _become(graph, node, "Identity", _op(graph, "Cast", least, dtype=_BOOL, to=_BOOL))


def _less(graph: Any, x: str, value: float) -> str:
    return _op(graph, "Less", x, _constant(graph, value, x), dtype=_BOOL)


def _op(graph: Any, op_type: str, *inputs: str, dtype: int | None = None, **attributes: Any) -> str:
    """Adds an ONNX op. Its result has the shape of its first input, and by default the dtype."""
    shapes, dtypes = [graph.get_shape(inputs[0])], [dtype or graph.get_dtype(inputs[0])]
    node = graph.make_node(op_type, list(inputs), attributes, shapes=shapes, dtypes=dtypes)
    return node.output[0]


def _constant(graph: Any, value: float, like: str) -> str:
    utils = import_extra("tf2onnx", "onnx").utils
    dtype = utils.map_onnx_to_numpy_type(graph.get_dtype(like))
    return graph.make_const(utils.make_name("constant"), np.array(value, dtype)).output[0]


def _become(graph: Any, node: Any, op_type: str, *inputs: str) -> None:
    """Gives `node` another type and other inputs. The nodes that read it stay connected."""
    graph.replace_inputs(node, list(inputs))
    node.type = op_type


REWRITERS = [
    _keep_select,
    _spell_out_log1p,
    _spell_out_erfc,
    _spell_out_expm1,
    _spell_out_bucketize,
    _keep_negative_index_empty,
    _keep_remainder_positive,
    _shorten_all,
]
