from functools import partial

import numpy as np
from gymnasium import spaces

import tf_policy_dists as tpd
from tests.layers.cases import Case

NESTED = spaces.Dict(
    gear=spaces.Discrete(3, start=-1),
    arm=spaces.Tuple([spaces.Box(0, 2, (2, 1), np.float64), spaces.Box(-1, 1, ())]),
)
ONE_OF = spaces.OneOf([spaces.Box(-1, 1, (2,)), spaces.Discrete(2), spaces.MultiBinary(2)])

# The suite rescores rounded actions, and with a wide sigma tanh rounds some of them onto a bound.
make = partial(tpd.head_for_space, log_sigma_max=0.0)

CASES = [
    Case("composite", partial(make, NESTED, {"arm": (None, "uniform")})),
    Case("parameterized", partial(make, ONE_OF)),
]
