"""Decodes one sensor's observations in a .demo file. Images come out channels-last, from 0 to 1."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

# The last chunk of every PNG. Unity joins several PNGs when a sensor has over three channels.
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
# A PNG's width and height are two big-endian integers at this offset.
_PNG_SIDES = struct.Struct(">16xII")
# ML-Agents' DimensionProperty of an image's channel axis.
_PLAIN_AXIS = 1


def read_sensor(observations: Sequence[Any], is_from_unity: bool) -> np.ndarray:
    """Float32 [T, ...], from the sensor's `Observation` message in each of T records.

    Raises:
        ValueError: If an observation doesn't hold what its shape says.
    """
    first = observations[0]
    shape = tuple(first.shape)
    is_channels_first = len(shape) == 3 and _is_channels_first(first, is_from_unity)
    row_shape = (*shape[1:], shape[0]) if is_channels_first else shape
    rows = np.empty((len(observations), *row_shape), np.float32)
    for row, observation in enumerate(observations):
        if tuple(observation.shape) != shape:
            raise ValueError(f"a sensor's shape changes from {shape} to {tuple(observation.shape)}")
        if observation.is_compressed:
            rows[row] = _decoded_image(observation, row_shape)
        elif len(values := observation.floats.values) == math.prod(shape):
            array = np.array(values, np.float32).reshape(shape)
            rows[row] = np.moveaxis(array, 0, -1) if is_channels_first else array
        else:
            raise ValueError(f"a sensor of shape {shape} has {len(values)} values")
    return rows


def may_be_scrambled(observation: Any, is_from_unity: bool) -> bool:
    """Whether a sensor is an image of floats that would differ with its channels written last."""
    shape = observation.shape
    if observation.is_compressed or len(shape) != 3:
        return False
    return _is_channels_first(observation, is_from_unity) and 1 < shape[0] < math.prod(shape)


def _is_channels_first(observation: Any, is_from_unity: bool) -> bool:
    """Version 3 of the Unity package moved the channels from the last axis to the first."""
    if observation.is_compressed:
        return _sides(observation.png) == tuple(observation.shape[1:])
    if properties := observation.dimension_properties:
        return properties[0] <= _PLAIN_AXIS
    return not is_from_unity  # Unity wrote no properties until shortly before version 2.


def _sides(png: bytes) -> tuple[int, int]:
    """(height, width)."""
    if len(png) < _PNG_SIDES.size:
        raise ValueError("an image is not a whole PNG")
    width, height = _PNG_SIDES.unpack_from(png)
    return height, width


def _decoded_image(observation: Any, shape: tuple[int, ...]) -> np.ndarray:
    *pngs, rest = (part + _PNG_END for part in observation.png.split(_PNG_END))
    mapping = np.array(observation.channel_mapping, int)
    # Sizes are checked first, because a small PNG can decode to a huge image.
    if rest != _PNG_END or len(shape) != 3 or {_sides(png) for png in pngs} != {shape[:2]}:
        raise ValueError(f"an image is not a whole PNG for the shape {tuple(observation.shape)}")
    channels = shape[2]
    if len(pngs) > channels:
        raise ValueError(f"an image of {channels} channels has {len(pngs)} PNGs")
    try:
        planes = np.concatenate([tf.io.decode_png(png, channels=3).numpy() for png in pngs], -1)
    except tf.errors.InvalidArgumentError:
        raise ValueError("an image is not a valid PNG") from None
    planes = planes.astype(np.float32) / 255
    if not len(mapping):
        # Without a mapping, one channel means grey, and any spare planes are padding.
        mapping = np.zeros(3, int) if channels == 1 else np.arange(planes.shape[-1])
        mapping[mapping >= channels] = -1
    if len(mapping) != planes.shape[-1] or set(mapping[mapping >= 0]) != set(range(channels)):
        raise ValueError(f"an image's {planes.shape[-1]} planes don't make its {channels} channels")
    return np.stack([planes[..., mapping == channel].mean(-1) for channel in range(channels)], -1)
