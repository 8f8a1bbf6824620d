"""Writes the ONNX file that ML-Agents' Unity package loads."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np

from tf_policy_dists.extras import import_extra
from tf_policy_dists.mlagents.unity_onnx.graph import OPSET, OnnxGraph
from tf_policy_dists.mlagents.unity_onnx.network import MASKED_LOGITS, NOISE, UnityNetwork
from tf_policy_dists.serving.export.checks import check_weights
from tf_policy_dists.serving.export.onnx import convert_to_onnx
from tf_policy_dists.specs.numbers import IMPOSSIBLE
from tf_policy_dists.storage import PathLike, local_path, write_atomically

_MODEL_VERSION = 3
_ONNX_INT64 = 7


def export_onnx(model: keras.Model, path: PathLike) -> Path:
    """Writes `model` as the opset 9 file for an agent's Model field. Needs the `onnx` extra.

    The file has the inputs, outputs and constants of an ML-Agents 1.1 export. Its actions are the
    head's `sample`, so any normaliser, squash or scaling is inside. It takes `action_masks` if it
    has discrete actions, even if `model` doesn't; a wholly masked branch gives its first action.

    Dense swish or tanh layers, attention and goals use only operators that ML-Agents exports for
    them. Images add Conv, LeakyRelu, Transpose and Reshape, memory adds Reshape, and other layers
    add what they need. Unity gives images as floats from 0 to 1, so a uint8 input is refused.

    Args:
        model: A model from `train` or `load_checkpoint`, or a functional or Sequential one with a
            `GaussianHead`, a `MultiCategoricalHead` or one of each. A `PointerHead` that picks one
            of a fixed number of candidates may replace the second. Its observation inputs become
            `obs_0`, `obs_1`, ... in order, with images turned channels-first. Its recurrent
            inputs, paired with outputs as in `export_saved_model`, are joined into `recurrent_in`.
        path: The file to write, which must end in .onnx.

    Example:
        >>> model = keras.Sequential([keras.Input((4,)), tpd.MultiCategoricalHead([3, 2])])
        >>> tpd.mlagents.export_onnx(model, "Ball.onnx").name
        'Ball.onnx'
    """
    target = local_path(path)
    if target.suffix.lower() != ".onnx" or target.is_dir():
        raise ValueError(f"`path` must name a file that ends in .onnx. Received: {target}.")
    import_extra("tf2onnx", "onnx")
    runtime = import_extra("onnxruntime", "onnx")
    network = UnityNetwork(model)
    check_weights(model)
    traced = network.trace()
    shapes = {name: spec.shape.as_list() for name, spec in network.input_specs.items()}
    try:
        graph = OnnxGraph(convert_to_onnx(traced, OPSET))
        _add_outputs(graph, network)
        content = graph.serialize(shapes)
        # Unity runs a model on zeros when it loads it, so check that this works.
        zeros = {name: np.zeros([2, *shape[1:]], np.float32) for name, shape in shapes.items()}
        runtime.InferenceSession(content, providers=["CPUExecutionProvider"]).run(None, zeros)
    except Exception as error:  # Converters and runtimes raise errors of any class.
        raise ValueError(
            f"A layer of `model` can't be converted to ONNX opset {OPSET}, which Unity reads, so "
            f"nothing was written. The cause: {error}"
        ) from error
    write_atomically(target, content)
    return target


def _add_outputs(graph: OnnxGraph, network: UnityNetwork) -> None:
    graph.add_constant_output("version_number", [_MODEL_VERSION])
    graph.add_constant_output("memory_size", [network.memory_size])
    if size := network.continuous_size:
        graph.compute_input(NOISE, "RandomNormalLike", "deterministic_continuous_actions")
        graph.declare_output("continuous_actions", [None, size])
        graph.add_constant_output("continuous_action_output_shape", [size])
        graph.declare_output("deterministic_continuous_actions", [None, size])
    if branches := network.branches:
        _add_discrete_actions(graph, branches)
        graph.declare_output("discrete_actions", [None, len(branches)], np.int64)
        graph.add_constant_output("discrete_action_output_shape", [branches])
        graph.declare_output("deterministic_discrete_actions", [None, len(branches)], np.int64)
    if network.memory_size:
        graph.declare_output("recurrent_out", [None, 1, network.memory_size])


def _add_discrete_actions(graph: OnnxGraph, branches: Sequence[int]) -> None:
    drawn, greedy = [], []
    for start, end in itertools.pairwise(itertools.accumulate(branches, initial=0)):
        logits = graph.add("Slice", MASKED_LOGITS, axes=[1], starts=[start], ends=[end])
        # Multinomial gets finite log-probs, as in ML-Agents' files. Raw logits could overflow it.
        log_probs = graph.add("Log", graph.add("Softmax", logits, axis=1))
        log_probs = graph.add("Clip", log_probs, min=IMPOSSIBLE, max=0.0)
        drawn.append(graph.add("Multinomial", log_probs, dtype=_ONNX_INT64, sample_size=1))
        greedy.append(graph.add("ArgMax", logits, axis=1, keepdims=1))
    graph.add("Concat", *drawn, output="discrete_actions", axis=1)
    graph.add("Concat", *greedy, output="deterministic_discrete_actions", axis=1)
