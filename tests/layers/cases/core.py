from functools import partial

import tf_policy_dists as tpd
from tests.layers.cases import Case

CASES = [
    Case("gaussian", partial(tpd.GaussianHead, 2, condition_sigma=False)),
    Case(
        "squashed",
        partial(tpd.GaussianHead, 2, True, True, low=[0, -1], high=[9, 1], log_sigma_clip="smooth"),
    ),
    Case("categorical", partial(tpd.MultiCategoricalHead, [3, 40, 2], temperature=0.7)),
]
