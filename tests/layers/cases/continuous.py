from functools import partial

import keras
import tensorflow as tf

import tf_policy_dists as tpd
from tests.layers.cases import Case

BOUNDS = {"low": [0, -1], "high": [9, 0.5]}


def with_bounds(features):
    """Bounds that differ by row, and are equal in about a third of the entries."""
    low = features[..., :2] * 1.0
    return [features, low, low + keras.ops.relu(features[..., 2:4] + 0.5)]


def mixture_head(**arguments):
    from tensorflow_probability import distributions as tfd

    components = tfd.MultivariateNormalDiag(
        tf.Variable([[-1.0, 0.0], [1.0, 2.0]]), tf.Variable(tf.ones([2, 2]))
    )
    choice = tfd.Categorical(tf.Variable([0.0, 0.0]))
    return tpd.TfpHead(tfd.MixtureSameFamily(choice, components), **arguments)


CASES = [
    Case("deterministic", partial(tpd.DeterministicHead, 2, True, noise_sigma=0.3, **BOUNDS)),
    Case("clipped", partial(tpd.ClippedGaussianHead, 2, tanh_mean=True, **BOUNDS)),
    Case("beta", partial(tpd.BetaHead, 2, reparameterize=True, **BOUNDS)),
    Case("dirichlet", partial(tpd.DirichletHead, 3, min_concentration=0.5)),
    Case("state_dependent", partial(tpd.StateDependentGaussianHead, 2)),
    Case("row_bounds", partial(tpd.RowBoundsHead, 2), inputs=with_bounds),
    Case("tfp_mixture", mixture_head),
]
