"""Converts a model to LiteRT with its network in int8, and its heads and masks in float."""

from typing import Any

import keras
import tensorflow as tf

from tf_policy_dists.layers.interception import HeadCall
from tf_policy_dists.layers.outputs import HeadOutput
from tf_policy_dists.model.graphs import Tensors
from tf_policy_dists.serving.export.conversion import Conversion
from tf_policy_dists.serving.export.int8 import ops
from tf_policy_dists.serving.export.int8.calibration import (
    measure_agreement,
    measure_ranges,
    read_representative_data,
)
from tf_policy_dists.serving.runtime.litert import flatbuffer_utils, pack_model

# The converter keeps no trace of where a head begins. So each head's features and mask are made
# outputs of the float file, under names with this prefix, and are dropped from the int8 file.
_PROBE = "int8_probe"


def convert_to_int8(
    conversion: Conversion, representative_data: Any
) -> tuple[bytes, dict[str, Any]]:
    """Returns the int8 file's content, and what `measure_agreement` reports for it.

    The content still holds the float file's description and checksum.
    """
    data = read_representative_data(representative_data, conversion.served, conversion.example)
    description = conversion.description
    float_content = conversion.convert(_probe_heads)
    model = flatbuffer_utils().convert_bytearray_to_object(float_content)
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
    ops.remove_unused(model)
    content = pack_model(model)
    return content, measure_agreement(float_content, content, description, data)


def agreement_sentence(report: dict[str, Any]) -> str:
    """Puts a report from `measure_agreement` in words."""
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


def _probe_heads(calls: list[HeadCall]) -> Tensors:
    """Each head's features and mask. As outputs, they also keep a layer from fusing into a head."""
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
        return ops.ancestors(model.subgraphs[0], tensors)

    found = ops_behind(f"{_PROBE}/mask/")
    for index, head in enumerate(conversion.served.contract.heads):
        own = conversion.outputs_of(head, HeadOutput.__annotations__)
        found |= ops_behind(*(f"{x}/" for x in own)) - ops_behind(f"{_PROBE}/features/{index}/")
    return found
