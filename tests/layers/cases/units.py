from functools import partial

import keras
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.layers.cases import Case

UNITS = 2
SPACE = spaces.Tuple([spaces.MultiDiscrete([[3, 40]] * UNITS), spaces.Box(-9, 9, (UNITS, 2))])


@keras.saving.register_keras_serializable("tests")
class AsUnits(keras.layers.Layer):
    """Makes two units of each row, and passes on the rows' sequence mask."""

    def __init__(self, **kwargs):
        super().__init__(**{**kwargs, "autocast": False})
        self.supports_masking = True

    def call(self, features):
        return keras.ops.stack([features, keras.ops.sin(3 * features)], -2)


def per_unit(**arguments):
    parts = tpd.MultiCategoricalHead([3, 40], **arguments), tpd.GaussianHead(2, **arguments)
    return tpd.PerUnitHead(parts, **arguments)


CASES = [
    # The suite's mask puts the second branch out of play in every other row.
    Case("optional", partial(tpd.MultiCategoricalHead, [1, 1, 3], optional_branches=[1])),
    Case("per_unit", per_unit, inputs=lambda features: AsUnits()(features), action_space=SPACE),
]
