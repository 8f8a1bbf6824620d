"""The noise that only a served graph uses."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from tests.checks import assert_follows
from tf_policy_dists.distributions.random.runtime_noise import StatefulNoise


@pytest.mark.parametrize(("dtype", "bits"), [(tf.float32, 23), (tf.float64, 52)])
def test_uniforms_are_midpoints_and_so_never_0_or_1(dtype, bits):
    values = StatefulNoise().uniform(tf.zeros([5000, 1], dtype), 3).numpy()
    cells = values.astype(np.float64) * 2.0**bits - 0.5
    assert values.shape == (5000, 3)
    assert np.array_equal(cells, np.round(cells))
    assert set(cells.ravel() % 2) == {0, 1}
    assert_follows(values, stats.uniform.cdf)
