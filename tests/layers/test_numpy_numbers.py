"""NumPy's scalars and arrays without axes stand for Python's numbers."""

import keras
import numpy as np
import pytest

import tf_policy_dists as tpd
from tests.checks import assert_same_structure

as_numpy = pytest.mark.parametrize("number", [np.array, lambda x: np.array(x)[()]])


@as_numpy
def test_heads(number):
    def run(n):
        keras.utils.set_random_seed(0)
        parts = [
            tpd.GaussianHead(n(2), n(True), n(True), n(-3.0), n(1), n(False), n(0.0), n(2.0)),
            tpd.BetaHead(n(1), min_concentration=n(0.5), use_bias=n(False)),
            tpd.DeterministicHead(n(1), noise_sigma=n(0.5), noise_clip=n(0.25)),
            tpd.MultiCategoricalHead([n(3)], temperature=n(2)),
            tpd.RankingHead(n(3), top_k=n(2)),
            tpd.DependentCategoricalHead([2, 2], [[], [n(0)]], embedding_size=n(2)),
        ]
        stored = keras.saving.serialize_keras_object(tpd.CompositeHead(parts))
        head = keras.saving.deserialize_keras_object(stored)
        return head(np.ones([2, 3]), seed=n(7), deterministic=n(False))

    assert_same_structure(run(number), run(lambda x: x), 0)


@as_numpy
def test_losses(number):
    with pytest.raises(ValueError, match="`gamma` must be from 0 to 1"):
        tpd.losses.q_targets([1.0], [1.0], [False], gamma=number(1.5))
    with pytest.raises(ValueError, match="`lambd` must be from 0 to 1"):
        tpd.losses.generalized_advantages(*[[1.0]] * 5, gamma=1, lambd=number(np.nan))
    with pytest.raises(ValueError, match="`epsilon` must be at least 0"):
        tpd.losses.clipped_surrogate([0.0], [0.0], [1.0], epsilon=number(-1))
    loss = tpd.losses.entropy_coefficient_loss(number(-2.0), [0.5], number(-1.0))
    assert (loss.dtype, loss.numpy().tolist()) == ("float32", [-3])
