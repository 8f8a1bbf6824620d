"""The rules by which networks are built from settings and spaces, in each release."""

from __future__ import annotations

import dataclasses
import enum

LATEST_VERSION = 4


class ModelNormalizers(enum.IntEnum):
    """What stands between the observations and a user's own model."""

    NONE = 0
    # If `normalize` is set, new normalisers, which learn during the run.
    NEW = 1
    # The normalisers that the model was trained behind in an earlier run, frozen.
    KEPT = 2


@dataclasses.dataclass(frozen=True)
class NetworkDesign:
    """Which rules build a run's networks. A resumed or initialised run keeps its source's rules.

    Attributes:
        version: Rises whenever the same settings come to give other networks.
        for_unity: Whether the networks were first built for a Unity environment.
    """

    version: int = LATEST_VERSION
    for_unity: bool = False

    @property
    def infers_image_layout(self) -> bool:
        """If False, the images are the Boxes with three axes, and their channels are last."""
        return self.version >= 2 and not self.for_unity

    @property
    def reads_sensor_types(self) -> bool:
        """If False, an environment's goals and entities are ordinary observations."""
        return self.version >= 2

    @property
    def scales_images_by_peak(self) -> bool:
        """If False, an image of bytes is divided by its space's upper bound."""
        return self.version >= 3

    @property
    def pads_one_hots(self) -> bool:
        """If True, every entry of a MultiDiscrete is one-hot to the largest entry's size."""
        return self.version < 3

    @property
    def requires_masks(self) -> bool:
        """If False, a mask input that the environment doesn't feed allows every action."""
        return self.version >= 3

    @property
    def follows_ml_agents(self) -> bool:
        """Whether the image encoders are ML-Agents', and there is at least one hidden layer."""
        return self.version >= 3 and self.for_unity

    @property
    def keeps_mask_sources_raw(self) -> bool:
        """If False, `normalize` may rescale an input from which a user's model computes a mask."""
        return self.version >= 4
