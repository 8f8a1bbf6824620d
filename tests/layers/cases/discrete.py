from functools import partial

import tf_policy_dists as tpd
from tests.layers.cases import Case

CASES = [
    Case("bernoulli", partial(tpd.BernoulliHead, 3)),
    Case("epsilon_greedy", partial(tpd.EpsilonGreedyHead, [3, 4], epsilon=0.5)),
]
