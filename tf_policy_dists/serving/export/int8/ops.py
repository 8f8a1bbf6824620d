"""Rewrites chosen ops of a float LiteRT model to run in int8, by LiteRT's quantisation scheme.

A real number is `scale * (integer - zero_point)`. An activation has one scale and zero point.
Weights have a scale for each output channel and no zero point. A bias is int32.

LiteRT's own tools don't serve here: the converter rounds a head's noise to int8 even if every op of
the head is on its deny list, and `ai-edge-quantizer` pins an older LiteRT than this package needs.
"""

import copy
import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from tf_policy_dists.serving.runtime.litert import flatbuffer_utils

# The lowest and the highest value of each float tensor, by its index.
Ranges = Mapping[int, tuple[float, float]]

# The index of an optional input that an op doesn't have, such as a bias.
_ABSENT = -1
# The ops that hold weights, with the axis of those weights that runs over output channels.
_CHANNEL_AXIS = {"FULLY_CONNECTED": 0, "CONV_2D": 0, "DEPTHWISE_CONV_2D": 3}
# The ops that stay in int8 after an int8 op, with the scale and zero point that LiteRT demands of
# their result. None means that the result keeps its input's scale and zero point.
_FOLLOWERS = {
    "TANH": (1 / 128, 0),
    "LOGISTIC": (1 / 256, -128),
    "MAX_POOL_2D": None,
    "AVERAGE_POOL_2D": None,
    "RESHAPE": None,
}
# The first version of each op that takes int8. For the ops that aren't listed, it is 2.
_INT8_VERSION = {"FULLY_CONNECTED": 4, "CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "RESHAPE": 1}


def weighted_ops(model: Any, excluded: Collection[int]) -> dict[int, Any]:
    """The dense and convolution ops with constant float32 weights, by index, except `excluded`."""
    graph, utils = model.subgraphs[0], flatbuffer_utils()

    def is_constant(index: int) -> bool:
        tensor = graph.tensors[index]
        is_float = tensor.type == utils.TensorType.FLOAT32
        return is_float and model.buffers[tensor.buffer].data is not None

    return {
        index: op
        for index, op in enumerate(graph.operators)
        if index not in excluded
        and utils.opcode_to_name(model, op.opcodeIndex) in _CHANNEL_AXIS
        and all(is_constant(x) for x in op.inputs[1:] if x != _ABSENT)
    }


def quantize(model: Any, excluded: Collection[int], ranges: Ranges) -> None:
    """Makes `weighted_ops(model, excluded)` int8, with the activations and pools that follow them.

    `ranges` covers the input and the output of each weighted op. Every float tensor stays, so any
    other op reads floats as before. Call `remove_unused` afterwards.
    """
    graph, weighted = model.subgraphs[0], weighted_ops(model, excluded)
    rewriter = _Rewriter(model, ranges)
    for index, op in enumerate(graph.operators):
        op_type = flatbuffer_utils().opcode_to_name(model, op.opcodeIndex)
        follows = index not in excluded and len(op.inputs) and op.inputs[0] in rewriter.results
        if index in weighted:
            rewriter.add_weighted(op, op_type)
        elif follows and op_type in _FOLLOWERS:
            rewriter.add_follower(op, op_type)
        else:
            if follows and op_type == "SHAPE":  # Saves dequantising an image to read its size.
                op.inputs = [rewriter.results[op.inputs[0]]]
            rewriter.ops.append(op)
    graph.operators = rewriter.ops


def ancestors(graph: Any, tensors: Iterable[int]) -> set[int]:
    """The indices of the ops that `tensors` are computed from."""
    needed, found = set(tensors), set()
    for index, op in reversed(list(enumerate(graph.operators))):  # They are in running order.
        if needed.intersection(op.outputs):
            found.add(index)
            needed.update(op.inputs)
    return found


def remove_unused(model: Any) -> None:
    """Drops the ops, tensors and constants that the outputs of the one signature don't need."""
    graph, (signature,) = model.subgraphs[0], model.signatureDefs
    outputs = [entry.tensorIndex for entry in signature.outputs]
    # An op with no outputs fills a lookup table.
    filled = {index: op.inputs for index, op in enumerate(graph.operators) if not len(op.outputs)}
    needed = ancestors(graph, itertools.chain(outputs, *filled.values())) | filled.keys()
    graph.operators = [graph.operators[index] for index in sorted(needed)]
    used = {*graph.inputs, *outputs}
    for op in graph.operators:
        used.update(op.inputs, op.outputs)
    kept = sorted(used - {_ABSENT})
    renumbered = {old: new for new, old in enumerate(kept)} | {_ABSENT: _ABSENT}
    graph.tensors = [graph.tensors[index] for index in kept]
    graph.outputs = outputs
    for holder in (graph, *graph.operators):
        holder.inputs = [renumbered[index] for index in holder.inputs]
        holder.outputs = [renumbered[index] for index in holder.outputs]
    for entry in (*signature.inputs, *signature.outputs):
        entry.tensorIndex = renumbered[entry.tensorIndex]

    tensors = [tensor for subgraph in model.subgraphs for tensor in subgraph.tensors]
    used_buffers = {holder.buffer for holder in (*tensors, *model.metadata)}
    for index, buffer in enumerate(model.buffers):
        if index not in used_buffers:
            buffer.data = None


class _Rewriter:
    """Collects a graph's new ops. Tensors are named by their indices.

    Attributes:
        results: For each float tensor that an int8 op now computes, that op's int8 result.
    """

    def __init__(self, model: Any, ranges: Ranges) -> None:
        self._model, self._ranges = model, ranges
        self._tensors = model.subgraphs[0].tensors
        self._rounded_inputs: dict[int, int] = {}
        self._weights: dict[tuple[int, bytes], int] = {}
        self.results: dict[int, int] = {}
        self.ops: list[Any] = []

    def add_weighted(self, op: Any, op_type: str) -> None:
        source, weights, bias = [*op.inputs, _ABSENT][:3]
        source = self._as_int8(source)
        input_scale, _ = self._grid_of(source)
        result = self._add_tensor(op.outputs[0], "INT8", *_grid(*self._ranges[op.outputs[0]]))
        output_scale, _ = self._grid_of(result)

        values, axis = self._values(weights), _CHANNEL_AXIS[op_type]
        others = tuple(other for other in range(values.ndim) if other != axis)
        scales = np.abs(values).max(others) / 127
        # Tiny weights give a tiny scale, which would overflow the kernel's rescaling of the result
        # or the int32 bias. So each channel's scale has a floor.
        scales = np.maximum(scales, output_scale / input_scale * 2.0**-24)
        if bias != _ABSENT:
            scales = np.maximum(scales, np.abs(self._values(bias)) / input_scale * 2.0**-30)
        scales = scales.astype(np.float32)

        # The steps of an unrolled recurrent layer go on sharing their weights.
        key = (weights, scales.tobytes())
        if key not in self._weights:
            integers = np.rint(values / np.expand_dims(scales, others)).astype(np.int8)
            self._weights[key] = self._add_tensor(weights, "INT8", scales, 0, integers, axis)
        if bias != _ABSENT:
            integers = np.rint(self._values(bias) / (input_scale * scales)).astype("<i4")
            bias = self._add_tensor(bias, "INT32", input_scale * scales, 0, integers)
        self._add_int8_op(op, op_type, [source, self._weights[key], bias], result)

    def add_follower(self, op: Any, op_type: str) -> None:
        source = self.results[op.inputs[0]]
        grid = _FOLLOWERS[op_type] or self._grid_of(source)
        result = self._add_tensor(op.outputs[0], "INT8", *grid)
        self._add_int8_op(op, op_type, [source, *op.inputs[1:]], result)

    def _add_int8_op(self, op: Any, op_type: str, inputs: list[int], result: int) -> None:
        """Adds `op` on int8 tensors, and an op that turns its `result` back into its float one."""
        (float_result,) = op.outputs
        code = self._model.operatorCodes[op.opcodeIndex]
        code.version = max(code.version, _INT8_VERSION.get(op_type, 2))
        op.inputs, op.outputs = inputs, [result]
        self.ops.append(op)
        self.results[float_result] = result
        self._add_op("DEQUANTIZE", [result], float_result)

    def _as_int8(self, tensor: int) -> int:
        """The int8 form of a float tensor: an int8 op's result, or else that of a new QUANTIZE."""
        if tensor in self.results:
            return self.results[tensor]
        if tensor not in self._rounded_inputs:
            rounded = self._add_tensor(tensor, "INT8", *_grid(*self._ranges[tensor]))
            self._add_op("QUANTIZE", [tensor], rounded)
            self._rounded_inputs[tensor] = rounded
        return self._rounded_inputs[tensor]

    def _add_op(self, op_type: str, inputs: list[int], result: int) -> None:
        utils, codes = flatbuffer_utils(), self._model.operatorCodes
        number = getattr(utils.BuiltinOperator, op_type)
        if all(code.builtinCode != number for code in codes):
            codes.append(utils.OperatorCodeT())
            codes[-1].builtinCode = codes[-1].deprecatedBuiltinCode = number
            codes[-1].version = 2 if op_type == "DEQUANTIZE" else 1
        op = utils.OperatorT()
        op.opcodeIndex = [code.builtinCode for code in codes].index(number)
        op.inputs, op.outputs = inputs, [result]
        self.ops.append(op)

    def _add_tensor(
        self,
        like: int,
        dtype: str,
        scale: Any,
        zero_point: int,
        constant: np.ndarray | None = None,
        channel_axis: int = 0,
    ) -> int:
        """Adds a quantised tensor in the shape of the tensor `like`, and returns its index."""
        utils, tensor = flatbuffer_utils(), copy.copy(self._tensors[like])
        tensor.name += f"/{dtype.lower()}".encode()
        tensor.type = getattr(utils.TensorType, dtype)
        tensor.buffer = 0  # The empty buffer.
        if constant is not None:
            tensor.buffer = len(self._model.buffers)
            self._model.buffers.append(utils.BufferT(np.frombuffer(constant.tobytes(), np.uint8)))
        tensor.quantization = grid = utils.QuantizationParametersT()
        grid.scale = np.atleast_1d(np.float32(scale)).tolist()
        grid.zeroPoint = [zero_point] * len(grid.scale)
        grid.quantizedDimension = channel_axis
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def _grid_of(self, tensor: int) -> tuple[float, int]:
        """The scale and zero point of an int8 activation."""
        grid = self._tensors[tensor].quantization
        return grid.scale[0], grid.zeroPoint[0]

    def _values(self, constant: int) -> np.ndarray:
        tensor = self._tensors[constant]
        values = np.frombuffer(self._model.buffers[tensor.buffer].data, "<f4")
        return values.reshape(tensor.shape).astype(np.float64)


def _grid(low: float, high: float) -> tuple[float, int]:
    """The scale and zero point that cover [low, high], and hold zero exactly for padding."""
    low, high = min(low, 0.0), max(high, 0.0)
    scale = (high - low or 1.0) / 255
    return scale, round(-128 - low / scale)
