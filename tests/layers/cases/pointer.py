from functools import partial

import keras
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.layers.cases import FEATURES, Case


def with_candidates(features):
    """A candidate of width 3 for each feature."""
    columns = [features, keras.ops.sin(3 * features), keras.ops.square(features)]
    return [features, keras.ops.stack(columns, -1)]


def type_and_targets(**arguments):
    target = tpd.ParameterizedHead(
        [tpd.PointerHead(**arguments), tpd.GaussianHead(1, **arguments)], **arguments
    )
    parts = {"kind": tpd.MultiCategoricalHead([3], **arguments), "target": target}
    return tpd.CompositeHead(parts | {"also": tpd.PointerHead(2, **arguments)}, **arguments)


def slates(top_k):
    return spaces.MultiDiscrete([FEATURES] * top_k)


NESTED = spaces.Dict(
    kind=spaces.MultiDiscrete([3]),
    target=spaces.OneOf([slates(1), spaces.Box(-9, 9)]),
    also=slates(2),
)
case = partial(Case, inputs=with_candidates)

CASES = [
    case("pointer", tpd.PointerHead, action_space=slates(1)),
    # The suite's mask leaves every other slate short.
    case("pointer_slate", partial(tpd.PointerHead, FEATURES), action_space=slates(FEATURES)),
    case("pointer_nested", type_and_targets, action_space=NESTED),
    Case(
        "pointer_scores",
        partial(tpd.PointerHead, project=False),
        has_weights=False,
        action_space=slates(1),
    ),
]
