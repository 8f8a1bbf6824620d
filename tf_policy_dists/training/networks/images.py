"""Which observations are images, how their axes are laid out, and the encoders that read them."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import Any

import gymnasium
import keras
import numpy as np

from tf_policy_dists.layers.activations import silu

logger = logging.getLogger(__name__)

# For each encoder: (filters, kernel size, stride) of its layers, and the smallest side they fit.
_CONVOLUTIONS = {
    "simple": ([(16, 8, 4), (32, 4, 2)], 20),
    "nature_cnn": ([(32, 8, 4), (64, 4, 2), (64, 3, 1)], 36),
    "match3": ([(35, 3, 1), (144, 3, 1)], 5),
}
_SMALLEST_SIDE_OF_UNPADDED_RESNET = 15
# PyTorch's default, where Keras has 0.2.
_ML_AGENTS_LEAK = 0.01
# With two or four axes, a Box may also be a table or a stack of vectors. It is an image only if
# its sides are at least this long. Bounds of 0 to 1 are the weaker hint, so they need more.
_SMALLEST_SIDE_OF_BYTES = 5
_SMALLEST_SIDE_OF_FRACTIONS = 20


@dataclasses.dataclass(frozen=True)
class ImageLayout:
    """How to read an observation as an image.

    Attributes:
        shape: The observation's shape.
        height_axis: The axis of the height. The width is the next axis, and all other axes
            (colours and stacked frames) become channels.
        scale: The factor that brings the space's bounds to the range 0 to 1.
    """

    shape: tuple[int, ...]
    height_axis: int
    scale: float

    @property
    def sides(self) -> tuple[int, ...]:
        """(height, width)."""
        return self.shape[self.height_axis : self.height_axis + 2]

    @property
    def channels(self) -> int:
        return math.prod(self.shape) // math.prod(self.sides)

    def by_channel(self, rows: np.ndarray) -> np.ndarray:
        """`rows` as [n, pixels, channels], in the order of `as_channels_last`."""
        before, pixels = math.prod(self.shape[: self.height_axis]), math.prod(self.sides)
        by_pixel = rows.reshape(-1, before, pixels, self.channels // before).swapaxes(1, 2)
        return by_pixel.reshape(-1, pixels, self.channels)


def image_layout(space: gymnasium.Space, channels_last: bool = False) -> ImageLayout | None:
    """Returns how to read `space` as an image, or None if it isn't one.

    A Box with three axes is always an image. One with two or four axes is an image if it holds
    pixels: uint8, or bounds of 0 to 255 or 0 to 1. Height and width are the two adjacent axes with
    the largest area, and a tie goes to channels-last. But (8, 8, 12) is a square board with twelve
    planes, and so is (12, 8, 8).

    Args:
        space: One part of an observation space.
        channels_last: Guess nothing: a Box with three axes is (height, width, channels), no other
            space is an image, and only uint8 is scaled. See `NetworkDesign`.
    """
    if not isinstance(space, gymnasium.spaces.Box) or not 2 <= len(space.shape) <= 4:
        return None
    shape, is_uint8 = space.shape, space.dtype == np.uint8
    if channels_last:
        return ImageLayout(shape, 0, 1 / 255 if is_uint8 else 1.0) if len(shape) == 3 else None

    bounds = (space.low.min(), space.high.max())
    holds_bytes = is_uint8 or bounds == (0, 255)
    scale = 1 / max(float(space.high.max()), 1.0) if holds_bytes else 1.0
    layout = ImageLayout(shape, _height_axis(shape), scale)
    if len(shape) == 3:
        return layout
    if holds_bytes:
        return layout if min(layout.sides) >= _SMALLEST_SIDE_OF_BYTES else None
    return layout if bounds == (0, 1) and min(layout.sides) >= _SMALLEST_SIDE_OF_FRACTIONS else None


def _height_axis(shape: tuple[int, ...]) -> int:
    if len(shape) == 3 and (shape[0] == shape[1] or shape[1] == shape[2] > 4):
        return 0 if shape[0] == shape[1] else 1
    return max(range(len(shape) - 1), key=lambda axis: shape[axis] * shape[axis + 1])


def as_channels_last(x: Any, layout: ImageLayout) -> Any:
    """A symbolic batch of images as float32 [B, height, width, channels]."""
    x = keras.ops.cast(x, "float32")
    before = math.prod(layout.shape[: layout.height_axis])
    if before > 1:
        # Three axes are enough to move, and every export format can transpose three.
        x = keras.layers.Reshape((before, math.prod(layout.sides), layout.channels // before))(x)
        x = keras.layers.Permute((2, 1, 3))(x)
    return keras.layers.Reshape((*layout.sides, layout.channels))(x)


def encode_image(image: Any, encoder: str, name: str) -> Any:
    """Convolves a symbolic batch of images, and returns flat features [B, F].

    This is lighter than ML-Agents' encoder, which a Unity run gets: no dense layer follows.

    Args:
        image: Scaled floats [B, height, width, channels].
        encoder: The setting `vis_encode_type`.
        name: The observation's name, for a notice.
    """
    if encoder == "resnet":
        image = _residual_network(image, keras.layers.Conv2D, pool_padding="same")
    elif encoder in _CONVOLUTIONS:
        for layer in _convolutions_that_fit(image, encoder, name):
            image = keras.layers.Conv2D(*layer, activation="leaky_relu")(image)
    return keras.layers.Flatten()(image)


def encode_image_as_ml_agents(image: Any, encoder: str, name: str, units: int) -> Any:
    """Like `encode_image`, with ML-Agents' layers. They end in a dense one, so F is `units`."""
    if encoder == "resnet":
        # ML-Agents doesn't pad its pooling, and so refuses the images that need the padding.
        fits = min(image.shape[1:3]) >= _SMALLEST_SIDE_OF_UNPADDED_RESNET
        image = _residual_network(image, _ml_agents_convolution, "valid" if fits else "same")
    elif encoder in _CONVOLUTIONS:
        for layer in _convolutions_that_fit(image, encoder, name):
            image = keras.layers.LeakyReLU(_ML_AGENTS_LEAK)(_ml_agents_convolution(*layer)(image))
    x = keras.layers.Dense(units, kernel_initializer="he_normal")(keras.layers.Flatten()(image))
    return (
        keras.layers.ReLU()(x)
        if encoder == "resnet"
        else keras.layers.LeakyReLU(_ML_AGENTS_LEAK)(x)
    )


def _ml_agents_convolution(*args: Any, **kwargs: Any) -> keras.layers.Conv2D:
    """A convolution whose kernel starts as in PyTorch: uniform within 1 / sqrt(inputs)."""
    initializer = keras.initializers.VarianceScaling(1 / 3, distribution="uniform")
    return keras.layers.Conv2D(*args, **kwargs, kernel_initializer=initializer)


def _convolutions_that_fit(image: Any, encoder: str, name: str) -> list[tuple[int, int, int]]:
    layers, smallest_side = _CONVOLUTIONS[encoder]
    if min(image.shape[1:3]) >= smallest_side:
        return layers
    logger.warning(
        "%s, read as (height, width, channels) = %s, is too small for the %r encoder, and is "
        "flattened instead. To convolve it, set vis_encode_type to match3 or resnet.",
        *(name, image.shape[1:], encoder),
    )
    return []


def _residual_network(x: Any, convolution: Callable[..., keras.Layer], pool_padding: str) -> Any:
    """The IMPALA encoder (Espeholt et al. 2018)."""
    for filters in (16, 32, 32):
        x = convolution(filters, 3, padding="same")(x)
        x = keras.layers.MaxPooling2D(3, 2, padding=pool_padding)(x)
        for _ in range(2):
            inner = keras.layers.Activation(silu)(x)
            inner = convolution(filters, 3, padding="same", activation=silu)(inner)
            x = x + convolution(filters, 3, padding="same")(inner)
    return keras.layers.Activation(silu)(x)
