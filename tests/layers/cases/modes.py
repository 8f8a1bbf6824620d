from functools import partial

import tf_policy_dists as tpd
from tests.layers.cases import Case

CASES = [
    Case("mixture", partial(tpd.MixtureGaussianHead, 2, 3, True, [0, -1], [9, 0.5])),
    Case("binned", partial(tpd.BinnedHead, 3, [5, 12, 2], [0, -1, 0.1], [9, 0.5, 0.1])),
]
