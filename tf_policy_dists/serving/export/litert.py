"""Exports a policy as a LiteRT (.tflite) file."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.extras import import_extra
from tf_policy_dists.notices import without_needless_notices
from tf_policy_dists.serving.export.conversion import Conversion, FileFormat, MissingOpsError
from tf_policy_dists.serving.export.int8.network import agreement_sentence, convert_to_int8
from tf_policy_dists.serving.export.rewrites import LITERT_RULES
from tf_policy_dists.serving.export.tables import LITERT_STRING_OPS
from tf_policy_dists.serving.runtime.litert import LiteRTRuntime, flatbuffer_utils, pack_model
from tf_policy_dists.specs.checksums import seal_file
from tf_policy_dists.specs.description import METADATA_KEY, encode_description
from tf_policy_dists.storage import PathLike, write_atomically


def export_litert(
    model: keras.Model,
    path: PathLike,
    *,
    input_signature: Any = None,
    state: Mapping[str, str] | None = None,
    noise_input: bool = False,
    representative_data: Any = None,
) -> Path:
    """Writes `model` as a LiteRT file of built-in ops, for any batch size (extra: `litert`).

    Its one signature takes the model's inputs and `deterministic`, bool [B]. It gives the outputs
    of `export_saved_model` except the entropy. A size that an input leaves unknown, such as the
    number of candidates, stays open. A model that can't be converted is refused with a `ValueError`
    that names the head. An earlier file at `path` is replaced in one step.

    With `representative_data`, dense and convolution layers run in int8, also inside recurrent
    layers, and so does a ReLU, tanh, sigmoid, pool or reshape right after one. The rest stays in
    float: heads, layers that compute a mask, inputs, outputs and state. So log-probs are exact for
    the file's own draws. The data sets each activation's range, and a recurrent policy is run over
    it for 32 steps, so that its state reaches its usual range.

    Args:
        model: A Keras model that ends in one or more heads.
        path: The file to write. It must end in .tflite.
        input_signature: As for `export_saved_model`. A recurrent layer needs it to fix an unknown
            number of steps: 1, to act step by step.
        state: As for `export_saved_model`.
        noise_input: Whether to take uniforms in [0, 1] as the input `noise`, float32 [B, W],
            instead of using a random op. The file's description and signature give W.
        representative_data: A batch of typical inputs, nested like the model's argument; a few
            hundred rows will do. Masks and recurrent state may be left out. How well the file
            agrees with the float model is printed, and kept in its description under "int8".

    Returns:
        The file's path.

    >>> model = keras.Sequential([keras.Input((4,)), tpd.MultiCategoricalHead([2])])
    >>> tpd.export_litert(model, "policy.tflite").name
    'policy.tflite'
    """
    import_extra("ai_edge_litert", "litert")
    conversion = Conversion(_LITERT, model, path, input_signature, state, noise_input)
    if representative_data is None:
        write_atomically(conversion.target, conversion.convert())
    else:
        content, report = convert_to_int8(conversion, representative_data)
        description = encode_description(conversion.description | {"int8": report})
        write_atomically(conversion.target, seal_file(_with_description(content, description)))
        print(agreement_sentence(report))
    return conversion.target


@without_needless_notices()
def _convert(traced: Any, description: str) -> bytes:
    function = traced.get_concrete_function()
    owner = tf.Module()
    owner.captured_variables = list(function.variables)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], owner)
    # The description names the libraries, and adding this metadata would repack the whole file.
    converter.exclude_conversion_metadata = True
    # By default -inf would become the lowest float, and no longer equal a logit of -inf.
    converter.canonicalizing_inf_as_min_max_float = False
    try:
        content = converter.convert()
    except Exception as error:  # The converter's error class is private, and its text is long.
        if missing := sorted(set(re.findall(r"'tf\.(\w+)' op is neither", str(error)))):
            names = ", ".join(f"tf.{op_type}" for op_type in missing)
            message = f"LiteRT lacks {names} for these dtypes."
            ops = [op for op in function.graph.get_operations() if op.type in missing]
            if any(tensor.dtype == tf.float64 for op in ops for tensor in op.inputs):
                message += " It has no float64 arithmetic: use a float32 model, or export_onnx."
            raise MissingOpsError(message, missing) from None
        raise
    if not flatbuffer_utils().Model.GetRootAs(content).SignatureDefsLength():
        # The converter first saves the function to a temporary folder. If that fails, as on a full
        # disk, it hides the error and drops the signature. Saving again shows the error.
        with tempfile.TemporaryDirectory() as folder:
            tf.saved_model.save(owner, folder, function)
    return _with_description(content, description)


def _with_description(content: bytes, description: str) -> bytes:
    """Returns a .tflite file's content with `description` as its only description."""
    schema = import_extra("ai_edge_litert.schema_py_generated", "litert")
    utils, name = flatbuffer_utils(), METADATA_KEY.encode()
    model = utils.convert_bytearray_to_object(content)
    buffer = utils.BufferT(np.frombuffer(description.encode(), np.uint8))
    if earlier := [entry for entry in model.metadata or [] if entry.name == name]:
        model.buffers[earlier[0].buffer] = buffer
    else:
        model.metadata = [*(model.metadata or []), schema.MetadataT(name, len(model.buffers))]
        model.buffers.append(buffer)
    return pack_model(model)


_LITERT = FileFormat(
    "LiteRT", ".tflite", _convert, LiteRTRuntime, LITERT_RULES, LITERT_STRING_OPS, has_float64=False
)
