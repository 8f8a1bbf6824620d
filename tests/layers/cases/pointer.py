from functools import partial

import keras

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


CASES = [
    Case("pointer", tpd.PointerHead, inputs=with_candidates),
    # The suite's mask leaves every other slate short.
    Case("pointer_slate", partial(tpd.PointerHead, FEATURES), inputs=with_candidates),
    Case("pointer_scores", partial(tpd.PointerHead, project=False), has_weights=False),
    Case("pointer_nested", type_and_targets, inputs=with_candidates),
]
