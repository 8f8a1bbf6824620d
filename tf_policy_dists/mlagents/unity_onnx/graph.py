"""Edits a converted graph, so that it uses the operators that ML-Agents' own exports use."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tf_policy_dists.extras import import_extra

OPSET = 9
_IR_VERSION = 4

Shape = Sequence[int | None]


class OnnxGraph:
    """An opset 9 model, with MatMul, Min, Max and Split replaced where possible."""

    def __init__(self, model: Any) -> None:
        self._onnx = onnx = import_extra("onnx", "onnx")
        _make_reshapes_static(model.graph, onnx.numpy_helper)
        graph = onnx.shape_inference.infer_shapes(model).graph
        self._constants = {
            tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer
        }
        self._shapes = {
            value.name: [size.dim_value for size in value.type.tensor_type.shape.dim]
            for value in (*graph.input, *graph.value_info, *graph.output)
        }
        self._nodes: list[Any] = []
        self._outputs: list[Any] = []
        self._names = (f"unity_{number}" for number in itertools.count())
        rewrites = {
            "MatMul": self._as_gemm,
            "Min": self._as_clip,
            "Max": self._as_clip,
            "Split": self._as_slices,
        }
        for node in graph.node:
            if not (node.op_type in rewrites and rewrites[node.op_type](node)):
                self._nodes.append(node)

    def add(self, operator: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        """Appends a node, and returns the name of its output."""
        output = output or next(self._names)
        node = self._onnx.helper.make_node(
            operator, inputs, [output], next(self._names), **attributes
        )
        self._nodes.append(node)
        return output

    def compute_input(self, name: str, operator: str, source: str) -> None:
        """Replaces the input `name` by `operator(source)`. `source` must not depend on `name`."""
        dependent, later, nodes, self._nodes = {name}, [], self._nodes, []
        for node in nodes:
            if dependent.isdisjoint(node.input):
                self._nodes.append(node)
            else:
                dependent.update(node.output)
                later.append(node)
        self.add(operator, source, output=name)
        self._nodes += later

    def declare_output(self, name: str, shape: Shape, dtype: Any = np.float32) -> None:
        """Makes a tensor an output. None in `shape` is the batch size."""
        self._outputs.append(self._value_info(name, shape, dtype))

    def add_constant_output(self, name: str, value: Any) -> None:
        """Adds a float32 output that holds `value`."""
        array = np.array(value, np.float32)
        self.add("Constant", output=name, value=self._onnx.numpy_helper.from_array(array))
        self.declare_output(name, array.shape)

    def serialize(self, inputs: Mapping[str, Shape]) -> bytes:
        """Drops unused nodes, checks the model and returns its bytes. `inputs` are float32."""
        onnx, used, nodes = self._onnx, {output.name for output in self._outputs}, []
        for node in reversed(self._nodes):
            if not used.isdisjoint(node.output):
                used.update(node.input)
                nodes.append(node)
        graph = onnx.helper.make_graph(
            nodes[::-1],
            "policy",
            [self._value_info(name, shape, np.float32) for name, shape in inputs.items()],
            self._outputs,
            [
                onnx.numpy_helper.from_array(array, name)
                for name, array in self._constants.items()
                if name in used
            ],
        )
        model = onnx.helper.make_model(
            graph,
            producer_name="tf_policy_dists",
            ir_version=_IR_VERSION,
            opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        )
        onnx.checker.check_model(model, full_check=True)
        return model.SerializeToString()

    def _value_info(self, name: str, shape: Shape, dtype: Any) -> Any:
        helper = self._onnx.helper
        sizes = ["batch" if size is None else size for size in shape]
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), sizes
        )

    def _constant(self, array: np.ndarray) -> str:
        self._constants[name := next(self._names)] = array
        return name

    def _as_gemm(self, node: Any) -> bool:
        x, kernel = node.input[0], self._constants.get(node.input[1])
        if kernel is None or kernel.ndim != 2 or len(self._shapes.get(x, ())) != 2:
            return False
        weights = map(self._constant, (kernel.T, np.zeros(kernel.shape[1], kernel.dtype)))
        self.add("Gemm", x, *weights, output=node.output[0], transB=1)
        return True

    def _as_clip(self, node: Any) -> bool:
        x, bound = node.input[0], self._constants.get(node.input[-1])
        if bound is None or bound.dtype != np.float32 or bound.ndim > 1 or np.ptp(bound):
            return False
        largest = float(np.finfo(np.float32).max)
        limits = {"min": -largest, "max": largest}
        limits["max" if node.op_type == "Min" else "min"] = float(bound.flat[0])
        self.add("Clip", x, output=node.output[0], **limits)
        return True

    def _as_slices(self, node: Any) -> bool:
        axis = next((entry.i for entry in node.attribute if entry.name == "axis"), 0)
        shapes = [self._shapes.get(name) for name in node.output]
        if not all(shape and shape[axis] for shape in shapes):
            return False
        start = 0
        for name in node.output:
            shape = self._shapes[name]
            span = {"starts": [start], "ends": [start := start + shape[axis]]}
            self.add("Slice", node.input[0], output=name, axes=[axis % len(shape)], **span)
        return True


def _make_reshapes_static(graph: Any, numpy_helper: Any) -> None:
    """Rewrites Keras's target shape [shape(x)[0], ...] as the constant [-1, ...].

    That removes the Shape, Slice and Concat operators that would compute the batch size.
    """
    constants = {tensor.name: tensor for tensor in graph.initializer}
    producers = {node.output[0]: node for node in graph.node}
    for node in graph.node:
        target = producers.get(node.input[1]) if node.op_type == "Reshape" else None
        if target is not None and target.op_type == "Cast":
            target = producers.get(target.input[0])
        if target is None or target.op_type != "Concat":
            continue
        batch, *others = target.input
        # The converter turns shape(x)[0] into a Slice of one element.
        spans = {each.name: [*each.ints] for each in getattr(producers.get(batch), "attribute", ())}
        if (spans.get("starts"), spans.get("ends")) != ([0], [1]) or others - constants.keys():
            continue
        sizes = [size for name in others for size in numpy_helper.to_array(constants[name])]
        if all(size > 0 for size in sizes):
            node.input[1] = f"{node.output[0]}/static_shape"
            shape = np.array([-1, *sizes], np.int64)
            graph.initializer.append(numpy_helper.from_array(shape, node.input[1]))
