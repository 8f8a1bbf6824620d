"""Runs a small traced function in LiteRT, where a call takes microseconds.

Calling any TensorFlow function costs hundreds of microseconds, many times more than a small policy
or a step of a simple environment.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_policy_dists.model.graphs import ancestors
from tf_policy_dists.notices import without_needless_notices
from tf_policy_dists.serving.runtime.litert import flatbuffer_utils, pack_model

# A dependency on each platform that it has wheels for.
HAS_LITERT = importlib.util.find_spec("ai_edge_litert") is not None

# The converter prints pages of errors for an op that it lacks, so it only gets ops that it has.
# Convolutions are left out, because TensorFlow runs them on every core or on a GPU.
_OPS = frozenset(
    """Abs AddV2 All Any ArgMax BatchMatMulV2 BiasAdd BroadcastTo Cast ConcatV2 Const Cos Cumsum Elu
    EnsureShape Equal Exp ExpandDims Fill FloorDiv FloorMod GatherV2 Greater GreaterEqual Identity
    IdentityN IsFinite IsNan LeakyRelu Less LessEqual Log Log1p LogSoftmax LogicalAnd LogicalNot
    LogicalOr MatMul Max Maximum Mean Min Minimum Mul Neg NotEqual OneHot OnesLike Pack Pad PadV2
    Placeholder Range RealDiv Relu Relu6 Reshape Round Rsqrt SelectV2 Shape Sigmoid Sign Slice
    Softmax Softplus Split SplitV Sqrt Square SquaredDifference Squeeze StopGradient StridedSlice
    Sub Sum Tanh Tile Transpose Unpack ZerosLike""".split()  # noqa: SIM905
)
_DTYPES = frozenset([tf.float32, tf.int32, tf.int64, tf.uint8, tf.bool])
_MAX_RANK = 4
# The rows on which a conversion is compared with TensorFlow.
_CHECKED_ROWS = 5

Arrays = Sequence[np.ndarray]


class LiteRTError(Exception):
    """LiteRT has a function's ops, yet can't convert it, or gives other results than TensorFlow."""


class LiteRTCall:
    """A function of any number of rows, whose last arguments (a model's weights) seldom change.

    Args:
        function: A concrete function that `is_convertible`.
        arguments, weights: Examples, on which the conversion is checked.

    Raises:
        LiteRTError: With the cause.
    """

    def __init__(self, function: Any, arguments: Arrays, weights: Arrays) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        self._rows, self._weights = 0, weights
        rows = np.arange(_CHECKED_ROWS) % len(arguments[0])
        examples = [array[rows] for array in arguments]
        expected = function(*map(tf.constant, [*examples, *weights]))
        try:
            self._interpreter = interpreter = Interpreter(
                model_content=_converted(function),
                # XNNPACK would repack the weights at every call, since they are arguments.
                experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
            )
            inputs = [entry["index"] for entry in interpreter.get_input_details()]
            self._inputs, self._weight_inputs = inputs[: len(arguments)], inputs[len(arguments) :]
            self._outputs = [entry["index"] for entry in interpreter.get_output_details()]
            found = self(examples)
        except Exception as error:  # The converter's error class is private.
            raise LiteRTError(f"LiteRT failed: {error}") from error
        for ours, wanted in zip(found, (x.numpy() for x in expected), strict=True):
            is_alike = (ours.shape, ours.dtype) == (wanted.shape, wanted.dtype)
            if not (is_alike and np.allclose(ours, wanted, 1e-3, 1e-4, equal_nan=True)):
                raise LiteRTError(f"LiteRT gave {ours!r} where TensorFlow gave {wanted!r}.")

    def set_weights(self, weights: Arrays) -> None:
        """Sets the function's last arguments for all later calls, unless it has this very list."""
        if weights is not self._weights:
            self._weights = weights
            self._load_weights()

    def __call__(self, arguments: Arrays) -> list[np.ndarray]:
        """Returns new arrays [n, ...], given the arguments [n, ...] before the weights."""
        interpreter, count = self._interpreter, len(arguments[0])
        # Resizing takes as long as dozens of rows, so a slightly smaller batch is padded.
        if not count <= self._rows <= count + count // 4 + min(count - 1, 8):
            self._resize(arguments)
        if count == self._rows:
            for index, argument in zip(self._inputs, arguments, strict=True):
                interpreter.set_tensor(index, argument)
            interpreter.invoke()
            return [interpreter.get_tensor(index) for index in self._outputs]
        for index, argument in zip(self._inputs, arguments, strict=True):
            interpreter.tensor(index)()[:count] = argument  # The rest keep an earlier call's rows.
        interpreter.invoke()
        return [interpreter.get_tensor(index)[:count] for index in self._outputs]

    def _resize(self, arguments: Arrays) -> None:
        for index, argument in zip(self._inputs, arguments, strict=True):
            self._interpreter.resize_tensor_input(index, argument.shape)
        self._interpreter.allocate_tensors()
        self._rows = len(arguments[0])
        self._load_weights()

    def _load_weights(self) -> None:
        for index, weight in zip(self._weight_inputs, self._weights, strict=True):
            self._interpreter.set_tensor(index, weight)


def _converted(function: Any) -> bytes:
    with without_needless_notices():
        converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
        converter.exclude_conversion_metadata = True
        # By default -inf would become the lowest float, and no longer equal a logit of -inf.
        converter.canonicalizing_inf_as_min_max_float = False
        content = converter.convert()
    # Packing again aligns the constants. The interpreter would print a warning for each that isn't.
    return pack_model(flatbuffer_utils().convert_bytearray_to_object(content))


def is_convertible(function: Any) -> bool:
    """Whether LiteRT has every op that the concrete `function` needs, and it has no state."""
    if function.captured_inputs:
        return False
    if any(op.op_def.is_stateful for op in function.graph.get_operations()):
        return False
    needed = {*ancestors(function.outputs), *(tensor.op for tensor in function.inputs)}
    return all(op.type in _OPS and all(map(_is_plain, op.outputs)) for op in needed)


def _is_plain(tensor: tf.Tensor) -> bool:
    rank = tensor.shape.rank
    return tensor.dtype in _DTYPES and rank is not None and rank <= _MAX_RANK
