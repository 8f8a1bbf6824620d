"""Packs one row of several arrays into one record of bytes.

Each tensor that crosses between Python and TensorFlow costs as much as a small network, so a step
sends one block of records in and gets one back. Buffers store the same records.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf


class RecordLayout:
    """Named arrays [B, ...], stored side by side as uint8 [B, width]."""

    def __init__(self, specs: Mapping[str, tf.TensorSpec]) -> None:
        self.specs = dict(specs)
        self.dtype = np.dtype(
            [
                (name, spec.dtype.as_numpy_dtype, tuple(spec.shape[1:]))
                for name, spec in specs.items()
            ]
        )
        self.width = self.dtype.itemsize
        self._opaque = np.dtype((np.void, self.width))

    def split(self, records: np.ndarray) -> list[bytes]:
        """One immutable value per record."""
        return records.view(self._opaque).tolist()

    def join(self, rows: Sequence[bytes]) -> np.ndarray:
        """The inverse of `split`."""
        return np.frombuffer(b"".join(rows), self.dtype)

    def encode(self, tensors: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Tensors [B, ...] by name -> uint8 [B, width]."""
        parts = []
        for name, spec in self.specs.items():
            convert = tf.cast if spec.dtype == tf.bool else tf.bitcast
            size = self.dtype[name].itemsize
            parts.append(tf.reshape(convert(tensors[name], tf.uint8), [-1, size]))
        return tf.concat(parts, axis=1)

    def decode(self, block: tf.Tensor) -> dict[str, tf.Tensor]:
        """uint8 [B, width] -> tensors [B, ...] by name."""
        sizes = [self.dtype[name].itemsize for name in self.specs]
        tensors = {}
        for (name, spec), part in zip(self.specs.items(), tf.split(block, sizes, 1), strict=True):
            convert = tf.cast if spec.dtype == tf.bool else tf.bitcast
            item = [spec.dtype.size] if spec.dtype.size > 1 else []
            tensors[name] = convert(tf.reshape(part, [-1, *spec.shape[1:], *item]), spec.dtype)
        return tensors


def as_block(records: np.ndarray) -> np.ndarray:
    """Views records [B] as uint8 [B, width]."""
    return records.view(np.uint8).reshape(len(records), -1)
