from functools import partial

from tests.layers.cases import Case
from tf_policy_dists.mlagents.scaled_gaussian import ScaledGaussianHead

CASES = [Case("scaled", partial(ScaledGaussianHead, 2, condition_sigma=False))]
