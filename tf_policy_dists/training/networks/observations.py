"""Turns each part of an observation into a network's input: normalised, one-hot or convolved."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import gymnasium
import keras
import numpy as np

from tf_policy_dists.layers.normalization import RunningNormalizer
from tf_policy_dists.layers.peak_scaling import PeakScaling
from tf_policy_dists.specs.names import TreePath
from tf_policy_dists.training.envs.environment import SensorType
from tf_policy_dists.training.networks.attention import WIDTH, Entities, attend
from tf_policy_dists.training.networks.dense import dense, flat, joined
from tf_policy_dists.training.networks.design import NetworkDesign
from tf_policy_dists.training.networks.images import (
    ImageLayout,
    as_channels_last,
    encode_image,
    encode_image_as_ml_agents,
    image_layout,
)
from tf_policy_dists.training.settings.networks import NetworkSettings


class Part(NamedTuple):
    """One part of the observation: its input's name, its symbolic input, its space and its keys."""

    name: str
    tensor: Any
    space: Any
    path: TreePath


class Encoded(NamedTuple):
    """An observation as the hidden layers take it.

    Attributes:
        features: [B, F] for each part, and last the mean of any entities.
        goals: Those of `features` from which a hypernetwork computes the last hidden layer.
        candidates: The entities that `points_at` names, after attention; or None.
    """

    features: list[Any]
    goals: list[Any]
    candidates: Any


class ObservationEncoder:
    """Encodes one behaviour's observations, with one normaliser for each input in all its networks.

    Args:
        settings: The behaviour's `network_settings`.
        design: The rules to build by. By default, the latest.
        sensor_types: What the environment says of its observations. See `Behavior`.

    Attributes:
        normalizers: The normaliser of each input that has one, by the input's name.
        sensor_types: The type of each special part of the observation, by its key in the settings.
    """

    def __init__(
        self,
        settings: NetworkSettings,
        design: NetworkDesign | None = None,
        sensor_types: Mapping[TreePath, SensorType] | None = None,
    ) -> None:
        self.settings, self.design = settings, design or NetworkDesign()
        self.normalizers: dict[str, RunningNormalizer | PeakScaling] = {}
        # Turns a batch of an input into the rows that its normaliser counts, where those differ.
        self._counted_rows: dict[str, Callable[[np.ndarray], np.ndarray]] = {}
        self.sensor_types = {key_of(path): kind for path, kind in (sensor_types or {}).items()}
        self.sensor_types |= dict.fromkeys(settings.goal_observations, SensorType.GOAL)
        self.sensor_types |= dict.fromkeys(
            settings.variable_length_observations, SensorType.VARIABLE_LENGTH
        )

    def encode(self, parts: Iterable[Part]) -> Encoded:
        """Applies new encoders to the parts of an observation."""
        settings, parts = self.settings, sorted(parts, key=lambda part: part.name)
        types = [self._sensor_type(part.path) for part in parts]
        is_hyper = settings.goal_conditioning_type == "hyper" and SensorType.GOAL in types
        features, goals = [], []
        sensors: dict[str, Entities] = {}
        for part, sensor_type in zip(parts, types, strict=True):
            if sensor_type is SensorType.VARIABLE_LENGTH:
                sensors[key_of(part.path)] = self._entities(part)
                continue
            x = self._features(part)
            if is_hyper and self._image_layout(part.space) and not self.design.follows_ml_agents:
                # The hypernetwork grows with its input, so an image's features are narrowed first.
                x = dense(settings.hidden_units, settings.activation)(x)
            features.append(x)
            if is_hyper and sensor_type is SensorType.GOAL:
                goals.append(x)
        if not sensors:
            return Encoded(features, goals, None)
        context = joined(features) if features else None
        if settings.points_at not in sensors:
            summary = attend(list(sensors.values()), context).mean()
            return Encoded([*features, summary], goals, None)
        target = sensors.pop(settings.points_at)  # It goes first, where `first` finds it.
        attended = attend([target, *sensors.values()], context, biased=True)
        # At full size, the mean's WIDTH features would drown out the other parts in the query.
        summary = attended.mean() / math.sqrt(WIDTH)
        return Encoded([*features, summary], goals, attended.first(target.size))

    def is_vector(self, space: gymnasium.Space, path: TreePath) -> bool:
        """Whether `normalize` standardises each element of the observation's part at `path`."""
        if self._sensor_type(path) is SensorType.VARIABLE_LENGTH:
            return False  # Rows of padding must stay zero.
        return isinstance(space, gymnasium.spaces.Box) and self._image_layout(space) is None

    def normalizer(self, name: str) -> RunningNormalizer:
        """The normaliser of the input `name`, which is made on first use."""
        if name not in self.normalizers:
            self.normalizers[name] = RunningNormalizer()
        return self.normalizers[name]

    def update_normalizers(
        self, inputs: Mapping[str, np.ndarray], sum_over_workers: Callable[[Any], np.ndarray]
    ) -> None:
        """Adds a batch of the policy's inputs to the normalisers' statistics."""
        for name, normalizer in self.normalizers.items():
            rows = self._counted_rows.get(name, np.asarray)(inputs[name])
            normalizer.update(rows, sum_over_workers)

    def image_scale(self, name: str, space: gymnasium.Space) -> Any:
        """The factor that brings an image input to about 0 to 1; for any other input, 1."""
        if isinstance(scaling := self.normalizers.get(name), PeakScaling):
            peak = keras.ops.max(scaling.peak)
            return 1 / keras.ops.where(peak > 0, peak, scaling.bound)
        layout = self._image_layout(space)
        return layout.scale if layout else 1.0

    def one_hot(self, indices: Any, sizes: Any) -> Any:
        """Floats [B, sum of sizes], for `indices` [B, ...], each from 0 to below its size."""
        sizes = np.ravel(sizes)
        if self.design.pads_one_hots or np.ptp(sizes) == 0:
            return flat(keras.ops.one_hot(indices, int(sizes.max())))
        # Entries of one size are encoded together, so that many entries need few operations.
        indices, parts = flat(indices), []
        for size in np.unique(sizes).tolist():
            entries = keras.ops.take(indices, np.flatnonzero(sizes == size).astype("int32"), axis=1)
            parts.append(flat(keras.ops.one_hot(entries, size)))
        return keras.ops.concatenate(parts, axis=1)

    def _sensor_type(self, path: TreePath) -> SensorType | None:
        return self.sensor_types.get(key_of(path))

    def _image_layout(self, space: gymnasium.Space) -> ImageLayout | None:
        return image_layout(space, channels_last=not self.design.infers_image_layout)

    def check_keys(self, paths: Iterable[TreePath]) -> None:
        """Raises unless each key that the settings name is among the observation's `paths`."""
        keys = sorted(map(key_of, paths))
        named = {key: f"{kind.value}_observations" for key, kind in self.sensor_types.items()}
        if (target := self.settings.points_at) is not None:
            named.setdefault(target, "points_at")
        for key, setting in named.items():
            if key not in keys:
                raise ValueError(
                    f"network_settings.{setting} names {key!r}, but the parts of the observation "
                    f"are {keys}. Name one of those."
                )
        if target is not None and self.sensor_types.get(target) is not SensorType.VARIABLE_LENGTH:
            raise ValueError(
                f"network_settings.points_at names {target!r}, which is not a variable-length "
                "observation. List it in variable_length_observations too or, in Unity, give the "
                "index of a buffer sensor."
            )

    def _features(self, part: Part) -> Any:
        """The features [B, F] of any part but a variable-length one."""
        name, x, space, path = part
        if layout := self._image_layout(space):
            return self._encode_image(name, x, layout)
        if isinstance(space, gymnasium.spaces.Discrete | gymnasium.spaces.MultiDiscrete):
            index = keras.ops.cast(x, "int32")
            if np.any(space.start):
                index = index - np.reshape(space.start, x.shape[1:]).astype("int32")
            sizes = space.n if isinstance(space, gymnasium.spaces.Discrete) else space.nvec
            return self.one_hot(index, sizes)
        x = keras.ops.cast(x, "float32")
        if self.settings.normalize and self.is_vector(space, path):
            x = self.normalizer(name)(x)
        return flat(x)

    def _encode_image(self, name: str, x: Any, layout: ImageLayout) -> Any:
        image, encoder = as_channels_last(x, layout), self.settings.vis_encode_type
        if layout.scale != 1 and self.design.scales_images_by_peak:
            if name not in self.normalizers:
                self.normalizers[name] = PeakScaling(1 / layout.scale)
                self._counted_rows[name] = layout.by_channel
            image = self.normalizers[name](image)
        elif layout.scale != 1:
            image = keras.layers.Rescaling(layout.scale)(image)
        if self.design.follows_ml_agents:
            return encode_image_as_ml_agents(image, encoder, name, self.settings.hidden_units)
        return encode_image(image, encoder, name)

    def _entities(self, part: Part) -> Entities:
        """The rows of a variable-length part."""
        name, x, space, path = part
        if not isinstance(space, gymnasium.spaces.Box) or len(space.shape) != 2:
            raise ValueError(
                f"The variable-length observation {key_of(path)!r} must be a Box of shape (most "
                f"entities, features), padded with rows of zeros. Its space is {space}."
            )
        if x.shape[1:] != space.shape:  # A user's model may take it in another shape.
            x = keras.ops.reshape(x, (-1, *space.shape))
        entities = Entities.of_padded(keras.ops.cast(x, "float32"))
        if not (self.settings.normalize and key_of(path) == self.settings.points_at):
            return entities
        # All entities share their statistics, so that an entity's position doesn't matter.
        self._counted_rows[name] = lambda batch: batch[batch.any(axis=-1)]
        rows = self.normalizer(name)(keras.ops.reshape(entities.features, (-1, space.shape[1])))
        return entities._replace(features=keras.ops.reshape(rows, (-1, *space.shape)))


def key_of(path: TreePath) -> str:
    """How the settings name a part of the observation: "goal", "1" or "arm/target"."""
    return "/".join(map(str, path)) or "observation"
