"""Runs an .onnx file in ONNX Runtime."""

import os
import secrets
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tf_policy_dists.acting.runtime import Arrays, refused_inputs
from tf_policy_dists.extras import import_extra
from tf_policy_dists.specs.checksums import verify_file
from tf_policy_dists.specs.description import METADATA_KEY, damaged, decode_description


class OnnxRuntime:
    """Runs the content of an .onnx file, with a session for each set of requested outputs.

    A single row, which is the usual call of `act`, gets sessions of its own with fixed shapes.
    """

    def __init__(self, content: bytes, source: Path) -> None:
        self._onnxruntime = import_extra("onnxruntime", "onnx")
        verify_file(content, source)
        self._content = content
        self._sessions: dict[tuple[Any, ...], Any] = {}
        try:
            session = self._open(content, is_single=False)
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise damaged(source, error) from error
        metadata = session.get_modelmeta().custom_metadata_map
        self.description = decode_description(metadata.get(METADATA_KEY), source)
        self._inputs = [entry.name for entry in session.get_inputs()]
        self._string_inputs, self._string_outputs = (
            [entry.name for entry in entries if entry.type == "tensor(string)"]
            for entries in (session.get_inputs(), session.get_outputs())
        )
        self._batch_axes = [entry.shape[0] for entry in session.get_inputs()]
        _RUNTIMES.add(self)

    def run(
        self, inputs: Arrays, outputs: Sequence[str], signature: str = "serving_default"
    ) -> Arrays:
        is_single = len(inputs["deterministic"]) == 1
        key = (os.getpid(), is_single, *outputs)
        if (session := self._sessions.get(key)) is None:
            from tf_policy_dists.serving.runtime.onnx_pruning import keep_outputs

            session = self._open(keep_outputs(self._content, outputs), is_single)
            if all(map(_has_fixed_size, [*session.get_inputs(), *session.get_outputs()])):
                session = _BoundSession(session, self._onnxruntime.OrtValue.ortvalue_from_numpy)
            self._sessions[key] = session
        fed = {name: inputs[name] for name in self._inputs}
        for name in self._string_inputs:
            fed[name] = _as_text(name, fed[name])
        try:
            reply = dict(zip(outputs, session.run(outputs, fed), strict=True))
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise refused_inputs(inputs, error) from error
        for name in self._string_outputs:
            if name in reply:
                reply[name] = _encode(reply[name])
        return reply

    def close(self) -> None:
        """Ends the sessions and their threads. The next `run` opens another."""
        self._sessions.clear()

    def _open(self, content: bytes, is_single: bool) -> Any:
        options = self._onnxruntime.SessionOptions()
        if is_single:
            # With one row, every shape is known in advance, and sharing buffers only costs time.
            for axis in self._batch_axes:
                options.add_free_dimension_override_by_name(axis, 1)
            options.enable_mem_reuse = options.enable_cpu_mem_arena = False
        # ONNX Runtime has one seed for the process. Without a new seed, this session would repeat
        # the noise of an earlier session.
        self._onnxruntime.set_seed(secrets.randbits(31))
        return self._onnxruntime.InferenceSession(
            content, options, providers=["CPUExecutionProvider"]
        )


class _BoundSession:
    """A session of fixed shapes that reuses its input and output arrays. That saves `act` 15%."""

    def __init__(self, session: Any, share_memory: Callable[[np.ndarray], Any]) -> None:
        self._session, self._share_memory = session, share_memory
        self._binding = session.io_binding()
        self._inputs: Arrays = {}
        self._outputs: list[np.ndarray] = []
        self._lock = threading.Lock()

    def run(self, outputs: Sequence[str], inputs: Arrays) -> list[np.ndarray]:
        """As the session's `run`, for inputs whose shapes are checked, and the same `outputs`."""
        if not self._lock.acquire(blocking=False):  # Another thread is using the arrays.
            return self._session.run(outputs, inputs)
        try:
            if not self._outputs:
                self._bind(outputs, inputs)
            for name, array in self._inputs.items():
                array[...] = inputs[name]
            self._session.run_with_iobinding(self._binding)
            return [array.copy() for array in self._outputs]
        finally:
            self._lock.release()

    def _bind(self, outputs: Sequence[str], inputs: Arrays) -> None:
        examples = [array.copy() for array in self._session.run(outputs, inputs)]
        self._inputs = {name: array.copy() for name, array in inputs.items()}
        for name, array in self._inputs.items():
            self._binding.bind_ortvalue_input(name, self._share_memory(array))
        for name, array in zip(outputs, examples, strict=True):
            self._binding.bind_ortvalue_output(name, self._share_memory(array))
        self._outputs = examples


def _has_fixed_size(entry: Any) -> bool:
    """Whether an input or output always takes the same number of bytes."""
    sizes = entry.shape or [None]  # An unknown rank is given as [].
    return entry.type != "tensor(string)" and all(isinstance(size, int) for size in sizes)


def _as_text(name: str, strings: np.ndarray) -> np.ndarray:
    """ONNX Runtime takes `str`. It would look the bytes b"a" up as the text "b'a'"."""
    try:
        return _decode(strings)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"Input {name!r} must be UTF-8, as all of ONNX's strings are. Received: "
            f"{error.object!r:.200}. Decode it yourself, or use another format."
        ) from error


_decode, _encode = np.frompyfunc(bytes.decode, 1, 1), np.frompyfunc(str.encode, 1, 1)
_RUNTIMES: weakref.WeakSet[OnnxRuntime] = weakref.WeakSet()


def _close_sessions() -> None:
    """Runs before a fork: a child would hang at exit, waiting for an open session's threads."""
    for runtime in list(_RUNTIMES):
        runtime.close()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(before=_close_sessions)
