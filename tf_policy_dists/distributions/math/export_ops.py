"""Tells a formula which kind of export it is traced for, so it can use the ops that suit it."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Literal

import tensorflow as tf

# A session runs a SavedModel, without XLA. A converter writes a LiteRT or ONNX file.
Target = Literal["session", "converter"]

_target: contextvars.ContextVar[Target | None] = contextvars.ContextVar("target", default=None)


@contextlib.contextmanager
def tracing_for(target: Target) -> Iterator[None]:
    """Declares what will take the graph that is being traced."""
    token = _target.set(target)
    try:
        yield
    finally:
        _target.reset(token)


def export_target() -> Target | None:
    """The target of the enclosing `tracing_for`, or None outside an export."""
    return _target.get()


def transpose(matrix: tf.Tensor) -> tf.Tensor:
    """The transpose of `matrix`."""
    # For a single row or column this is a reshape, which TensorFlow merges with its neighbours.
    if 1 in matrix.shape.as_list():
        return tf.reshape(matrix, [-1, 1] if matrix.shape[0] == 1 else [1, -1])
    if export_target() == "session" and matrix.dtype.is_floating:
        # oneDNN's Transpose wakes other threads however small the matrix is. Einsum does not.
        return tf.einsum("ij->ji", matrix)
    return tf.transpose(matrix)
