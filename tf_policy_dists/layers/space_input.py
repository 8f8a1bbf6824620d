"""The input layer for a part of an observation space."""

import re
import warnings
from typing import Any

import keras

# The lowest and the highest value of an integer input, each nested like one row.
Bounds = dict[str, Any]


@keras.saving.register_keras_serializable(package="tf_policy_dists")
class SpaceInput(keras.layers.InputLayer):
    """An `InputLayer` that keeps, also in a `.keras` file, what a `keras.Input` can't.

    Args:
        key: The part's key, if it is in a Dict.
        bounds: {"low": ..., "high": ...} for a Discrete or MultiDiscrete, both inclusive.
    """

    def __init__(self, key: str | None = None, bounds: Bounds | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.key = key
        # The bounds go on the tensor, since a model and an `input_signature` hold only that.
        self.output.space_bounds = bounds
        if key is not None:
            _allow_name_to_differ(key, self.name)

    def get_config(self) -> dict[str, Any]:
        config = {"key": self.key, "bounds": bounds_of(self.output)}
        return {**super().get_config(), **config}


def bounds_of(model_input: Any) -> Bounds | None:
    """The bounds of an input from `inputs_for_space`, or None if it has none."""
    return getattr(model_input, "space_bounds", None)


def _allow_name_to_differ(key: str, name: str) -> None:
    """Filters Keras's warning that this one input's name is not its dict key.

    Keras matches a dict's inputs by key alone, so nothing is wrong. The key won't do as the name:
    it may hold a "/", or be the name of another layer.
    """
    pair = f"Received key '{re.escape(key)}' .* which has name '{re.escape(name)}'"
    warnings.filterwarnings("ignore", f"When providing `inputs` as a dict.* {pair}", UserWarning)
