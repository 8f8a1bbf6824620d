"""Runs a .tflite file in the LiteRT interpreter."""

import copy
import os
import struct
import threading
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from tf_policy_dists.acting.runtime import Arrays, process_generator, refused_inputs
from tf_policy_dists.extras import import_extra
from tf_policy_dists.specs.checksums import verify_file
from tf_policy_dists.specs.description import METADATA_KEY, damaged, decode_description

# LiteRT seeds every random op from one generator, which a fork copies and nothing can reseed. So in
# any process but the one that imported this module, NumPy draws the noise instead.
_FIRST_PROCESS = os.getpid()


def flatbuffer_utils() -> ModuleType:
    """LiteRT's module for reading and writing the FlatBuffer that a .tflite file is."""
    return import_extra("ai_edge_litert.tools.flatbuffer_utils", "litert")


def pack_model(model: Any) -> bytes:
    """Returns the content of a .tflite file for an unpacked model, a `ModelT`."""
    aligned = copy.copy(model)
    aligned.buffers = [_AlignedBuffer(buffer) for buffer in model.buffers]
    return bytes(flatbuffer_utils().convert_object_to_bytearray(aligned))


class _AlignedBuffer:
    """Packs a constant on a 16-byte boundary, as the format asks and LiteRT's own packer doesn't.

    The interpreter prints a warning for a constant that isn't aligned, and copies it.
    """

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def Pack(self, builder: Any) -> int:
        if self._buffer.data is not None:
            builder.Prep(16, len(self._buffer.data))
        return self._buffer.Pack(builder)


class LiteRTRuntime:
    """Runs the content of a .tflite file, in one interpreter for each process."""

    def __init__(self, content: bytes, source: Path) -> None:
        import_extra("ai_edge_litert.interpreter", "litert")
        verify_file(content, source)
        self._content = content
        try:
            self._interpreters = {os.getpid(): _Interpreter(content)}
            metadata = _read_description(content)
        except (ValueError, TypeError, IndexError, AttributeError, struct.error) as error:
            raise damaged(source, error) from error
        self.description = decode_description(metadata, source)

    def run(
        self, inputs: Arrays, outputs: Sequence[str], signature: str = "serving_default"
    ) -> Arrays:
        process = os.getpid()
        if (interpreter := self._interpreters.get(process)) is None:
            interpreter = self._interpreters[process] = _Interpreter(self._content)
        try:
            return interpreter.run(inputs, outputs)
        except RuntimeError as error:
            self._interpreters.pop(process, None)  # It may be left half resized.
            raise refused_inputs(inputs, error) from error


class _Interpreter:
    """A LiteRT interpreter that takes inputs of any size, from one thread at a time."""

    def __init__(self, content: bytes) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self._noise_shapes: dict[int, tuple[int, ...]] = {}
        if os.getpid() != _FIRST_PROCESS:
            content, self._noise_shapes = _replace_random_ops(content)
        self._interpreter = Interpreter(model_content=content)
        # The signature runner allocates on every call, so only its tensor indices are kept.
        runner = self._interpreter.get_signature_runner()
        self._inputs = {name: entry["index"] for name, entry in runner.get_input_details().items()}
        self._outputs = {
            name: entry["index"] for name, entry in runner.get_output_details().items()
        }
        self._shapes: list[tuple[int, ...]] = []
        self._lock = threading.Lock()

    def run(self, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
        interpreter, batch_size = self._interpreter, len(inputs["deterministic"])
        shapes = [inputs[name].shape for name in self._inputs]
        with self._lock:
            if shapes != self._shapes:
                self._resize(shapes, batch_size)
            for name, index in self._inputs.items():
                interpreter.set_tensor(index, inputs[name])
            for index, shape in self._noise_shapes.items():
                noise = process_generator().random((batch_size, *shape), np.float32)
                interpreter.set_tensor(index, noise)
            interpreter.invoke()
            return {name: interpreter.get_tensor(self._outputs[name]) for name in outputs}

    def _resize(self, shapes: list[tuple[int, ...]], batch_size: int) -> None:
        self._shapes = []  # If a step below fails, the next call must resize again.
        for (name, index), shape in zip(self._inputs.items(), shapes, strict=True):
            if 0 in shape:
                raise ValueError(
                    f"LiteRT can't run on an empty input, but {name!r} has shape {shape}. Pad it "
                    "with one candidate that is masked, or one unit that is absent."
                )
            self._interpreter.resize_tensor_input(index, shape)
        for index, shape in self._noise_shapes.items():
            self._interpreter.resize_tensor_input(index, (batch_size, *shape))
        self._interpreter.allocate_tensors()
        self._shapes = shapes


def _read_description(content: bytes) -> bytes | None:
    """Returns the text of a file's description, or None. The rest of the file isn't unpacked."""
    model = flatbuffer_utils().Model.GetRootAs(content)
    for index in range(model.MetadataLength()):
        entry = model.Metadata(index)
        if entry.Name() == METADATA_KEY.encode():
            return model.Buffers(entry.Buffer()).DataAsNumpy().tobytes()
    return None


def _replace_random_ops(content: bytes) -> tuple[bytes, dict[int, tuple[int, ...]]]:
    """Replaces each uniform random op by a new input, if it draws a fixed shape for each row.

    Returns:
        The new content, and the shape of one row of each new input, by the index of its tensor.
    """
    utils = flatbuffer_utils()
    model = utils.convert_bytearray_to_object(content)
    graph, row_shapes = model.subgraphs[0], {}
    for op in list(graph.operators):
        if utils.opcode_to_name(model, op.opcodeIndex) == "RANDOM_UNIFORM":
            index = int(op.outputs[0])
            sizes = np.ravel(graph.tensors[index].shapeSignature).tolist()
            if sizes[0] == -1 and -1 not in sizes[1:]:
                graph.operators.remove(op)
                graph.inputs = [*graph.inputs, index]
                row_shapes[index] = tuple(sizes[1:])
    return pack_model(model), row_shapes
