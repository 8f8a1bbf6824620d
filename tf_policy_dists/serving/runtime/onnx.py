"""Runs an .onnx file in ONNX Runtime."""

import os
import secrets
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tf_policy_dists.acting.runtime import Arrays, refused_inputs
from tf_policy_dists.extras import import_extra
from tf_policy_dists.specs.checksums import verify_file
from tf_policy_dists.specs.description import METADATA_KEY, damaged, decode_description

_STRING = "tensor(string)"


class OnnxRuntime:
    """Runs the content of an .onnx file, with a session for each set of requested outputs.

    A single row, which is the usual call of `act`, gets sessions of its own with fixed shapes.
    """

    def __init__(self, content: bytes, source: Path) -> None:
        self._onnxruntime = import_extra("onnxruntime", "onnx")
        verify_file(content, source)
        self._content = content
        self._sessions: dict[tuple[Any, ...], _Session] = {}
        try:
            session = self._open(content, is_single=False)
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise damaged(source, error) from error
        metadata = session.get_modelmeta().custom_metadata_map
        self.description = decode_description(metadata.get(METADATA_KEY), source)
        self._batch_axes = [entry.shape[0] for entry in session.get_inputs()]
        _RUNTIMES.add(self)

    def run(
        self, inputs: Arrays, outputs: Sequence[str], signature: str = "serving_default"
    ) -> Arrays:
        is_single = len(inputs["deterministic"]) == 1
        key = (os.getpid(), is_single, *outputs)
        if (session := self._sessions.get(key)) is None:
            from tf_policy_dists.serving.runtime.onnx_pruning import keep_outputs

            opened = self._open(keep_outputs(self._content, outputs), is_single)
            is_fixed = all(map(_has_fixed_size, [*opened.get_inputs(), *opened.get_outputs()]))
            kind = _BoundSession if is_fixed else _Session
            session = self._sessions[key] = kind(opened, outputs)
        return session.run(inputs)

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


class _Session:
    """An `InferenceSession` that gives `outputs` by name, and whose strings are bytes."""

    def __init__(self, session: Any, outputs: Sequence[str]) -> None:
        self._session, self._outputs = session, list(outputs)
        self._inputs = [entry.name for entry in session.get_inputs()]
        entries = (*session.get_inputs(), *session.get_outputs())
        self._strings = {entry.name for entry in entries if entry.type == _STRING}

    def run(self, inputs: Arrays) -> Arrays:
        fed = {
            name: _as_text(name, inputs[name]) if name in self._strings else inputs[name]
            for name in self._inputs
        }
        try:
            arrays = self._session.run(self._outputs, fed)
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise refused_inputs(inputs, error) from error
        pairs = zip(self._outputs, arrays, strict=True)
        return {name: _encode(x) if name in self._strings else x for name, x in pairs}


class _BoundSession(_Session):
    """A session of fixed shapes that reuses its input and output arrays. That saves `act` 15%."""

    def __init__(self, session: Any, outputs: Sequence[str]) -> None:
        super().__init__(session, outputs)
        self._binding = session.io_binding()
        self._bound_inputs: Arrays = {}
        self._bound_outputs: Arrays = {}
        self._lock = threading.Lock()

    def run(self, inputs: Arrays) -> Arrays:
        """The caller has checked the shapes of `inputs`."""
        if not self._lock.acquire(blocking=False):  # Another thread is using the arrays.
            return super().run(inputs)
        try:
            if not self._bound_outputs:
                self._bind(inputs)
            for name, array in self._bound_inputs.items():
                array[...] = inputs[name]
            try:
                self._session.run_with_iobinding(self._binding)
            except Exception as error:
                raise refused_inputs(inputs, error) from error
            return {name: array.copy() for name, array in self._bound_outputs.items()}
        finally:
            self._lock.release()

    def _bind(self, inputs: Arrays) -> None:
        share_memory = import_extra("onnxruntime", "onnx").OrtValue.ortvalue_from_numpy
        examples = {name: array.copy() for name, array in super().run(inputs).items()}
        self._bound_inputs = {name: inputs[name].copy() for name in self._inputs}
        for name, array in self._bound_inputs.items():
            self._binding.bind_ortvalue_input(name, share_memory(array))
        for name, array in examples.items():
            self._binding.bind_ortvalue_output(name, share_memory(array))
        self._bound_outputs = examples


def _has_fixed_size(entry: Any) -> bool:
    """Whether an input or output always takes the same number of bytes."""
    sizes = entry.shape or [None]  # An unknown rank is given as [].
    return entry.type != _STRING and all(isinstance(size, int) for size in sizes)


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
