"""Opens a file for Unity, and checks it against what ML-Agents 1.1.0 exports."""

import onnx
import onnxruntime

OPERATORS = {
    *("Add", "ArgMax", "Clip", "Concat", "Constant", "Div", "Exp", "Gemm", "Identity", "Log"),
    *("Mul", "Multinomial", "RandomNormalLike", "Sigmoid", "Slice", "Softmax", "Sub", "Tanh"),
}
FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64


def _layout(values):
    types = [(value.name, value.type.tensor_type) for value in values]
    return [
        (name, kind.elem_type, [size.dim_param or size.dim_value for size in kind.shape.dim])
        for name, kind in types
    ]


def open_unity_file(path, shapes, size=0, branches=(), memory=0, further_operators=()):
    """Checks the file's layout, and returns a function from its inputs to a dict of outputs."""
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert model.ir_version == 4
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 9)]
    unknown = {node.op_type for node in model.graph.node} - {*OPERATORS, *further_operators}
    assert not unknown, unknown
    assert not any(entry.name == "seed" for node in model.graph.node for entry in node.attribute)

    inputs = [(f"obs_{index}", FLOAT, ["batch", *shape]) for index, shape in enumerate(shapes)]
    outputs = [("version_number", FLOAT, [1]), ("memory_size", FLOAT, [1])]
    constants = {"version_number": [3], "memory_size": [memory]}
    if size:
        constants["continuous_action_output_shape"] = [size]
        outputs += [
            ("continuous_actions", FLOAT, ["batch", size]),
            ("continuous_action_output_shape", FLOAT, [1]),
            ("deterministic_continuous_actions", FLOAT, ["batch", size]),
        ]
    if branches:
        constants["discrete_action_output_shape"] = [list(branches)]
        inputs.append(("action_masks", FLOAT, ["batch", sum(branches)]))
        outputs += [
            ("discrete_actions", INT64, ["batch", len(branches)]),
            ("discrete_action_output_shape", FLOAT, [1, len(branches)]),
            ("deterministic_discrete_actions", INT64, ["batch", len(branches)]),
        ]
    if memory:
        inputs.append(("recurrent_in", FLOAT, ["batch", 1, memory]))
        outputs.append(("recurrent_out", FLOAT, ["batch", 1, memory]))
    assert _layout(model.graph.input) == inputs
    assert _layout(model.graph.output) == outputs

    onnxruntime.set_seed(0)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*arrays):
        feed = {entry[0]: x.astype("float32") for entry, x in zip(inputs, arrays, strict=True)}
        out = dict(zip((entry[0] for entry in outputs), session.run(None, feed), strict=True))
        assert {name: out[name].tolist() for name in constants} == constants
        return out

    return run
