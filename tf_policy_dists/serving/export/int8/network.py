"""Converts a model to LiteRT with its network in int8, and its heads and masks in float."""

from typing import Any

import keras
import tensorflow as tf

from tf_policy_dists.layers.interception import HeadCall
from tf_policy_dists.layers.outputs import HeadOutput
from tf_policy_dists.model.graphs import Tensors
from tf_policy_dists.serving.export import flatbuffer
from tf_policy_dists.serving.export.conversion import Conversion
from tf_policy_dists.serving.export.int8 import ops
from tf_policy_dists.serving.export.int8.calibration import measure_agreement, measure_ranges
from tf_policy_dists.serving.export.int8.representative import read_representative_data
from tf_policy_dists.specs.checksums import seal_file
from tf_policy_dists.specs.description import encode_description

# Starts the names of the outputs that show, in the converted graph, what each head receives.
_PROBE = "int8_probe"


def convert_to_int8(conversion: Conversion, representative_data: Any) -> tuple[bytes, str]:
    """Returns the file's content, and a sentence on how well it agrees with the float model."""
    data = read_representative_data(representative_data, conversion.served, conversion.example)
    description = conversion.description
    float_content = conversion.convert(_probe_heads)
    model = flatbuffer.parse(float_content)
    float_ops = _ops_of_heads_and_masks(model, conversion)
    weighted = ops.weighted_ops(model, float_ops).values()
    if not weighted:
        raise ValueError(
            "The model has nothing to quantise: no float32 dense or convolution layer lies outside "
            "its heads and masks. Leave out `representative_data`."
        )
    activations = {index for op in weighted for index in (op.inputs[0], op.outputs[0])}
    ops.quantize(model, float_ops, measure_ranges(float_content, description, data, activations))
    (signature,) = model.signatureDefs
    signature.outputs = [x for x in signature.outputs if x.name.decode() in description["outputs"]]
    flatbuffer.remove_unused(model)

    report = measure_agreement(float_content, flatbuffer.serialize(model), description, data)
    flatbuffer.set_description(model, encode_description(description | {"int8": report}))
    flatbuffer.remove_unused(model)  # The float file's description.
    return seal_file(flatbuffer.serialize(model)), _sentence(report)


def _probe_heads(calls: list[HeadCall]) -> Tensors:
    """As outputs, these tensors also stop the converter from fusing a layer into a head."""
    return {
        f"{_PROBE}/{kind}/{head}/{index}": tensor
        for head, call in enumerate(calls)
        for kind, tensors in (("features", call.features), ("mask", call.action_mask))
        for index, tensor in enumerate(filter(tf.is_tensor, keras.tree.flatten(tensors)))
    }


def _ops_of_heads_and_masks(model: Any, conversion: Conversion) -> set[int]:
    """The ops that compute a mask, or lie between a head's features and its outputs."""
    outputs = {x.name.decode(): x.tensorIndex for x in model.signatureDefs[0].outputs}

    def ops_behind(*prefixes: str) -> set[int]:
        tensors = [x for name, x in outputs.items() if f"{name}/".startswith(prefixes)]
        return flatbuffer.ancestors(model.subgraphs[0], tensors)

    found = ops_behind(f"{_PROBE}/mask/")
    for index, head in enumerate(conversion.served.contract.heads):
        own = conversion.outputs_of(head, HeadOutput.__annotations__)
        found |= ops_behind(*(f"{x}/" for x in own)) - ops_behind(f"{_PROBE}/features/{index}/")
    return found


def _sentence(report: dict[str, Any]) -> str:
    findings = []
    if "agreement" in report:
        findings.append(f"agrees with the float model's in {report['agreement']:.1%} of decisions")
    if "mean_error" in report:
        findings.append(
            f"differs from the float model's continuous action by {report['mean_error']:.2g} on "
            f"average and {report['max_error']:.2g} at most"
        )
    return (
        f"On {report['rows']} representative rows, the int8 model's greedy action "
        f"{', and '.join(findings)}."
    )
