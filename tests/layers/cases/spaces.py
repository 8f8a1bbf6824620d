from functools import partial

import numpy as np
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.layers.cases import Case

REAL = spaces.Box(-np.inf, np.inf, (1,))
NESTED = spaces.Dict(
    gear=spaces.Discrete(3, start=-1), arm=spaces.Tuple([spaces.Box(0, 2, (2, 1), np.float64)])
)

CASES = [
    Case("composite", partial(tpd.head_for_space, NESTED, {"arm": "uniform"})),
    Case("parameterized", partial(tpd.head_for_space, spaces.OneOf([REAL, REAL, REAL]))),
]
