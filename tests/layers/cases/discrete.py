from functools import partial

import tf_policy_dists as tpd
from tests.layers.cases import Case

CASES = [
    Case("bernoulli", partial(tpd.BernoulliHead, 3)),
    Case("epsilon_greedy", partial(tpd.EpsilonGreedyHead, [3, 4], epsilon=0.5)),
    Case("gumbel_softmax", partial(tpd.GumbelSoftmaxHead, [3, 4], temperature=0.5)),
    Case("ranking", partial(tpd.RankingHead, 303, top_k=3)),
    Case("dependent", partial(tpd.DependentCategoricalHead, [3, 4], [[], [0]], embedding_size=5)),
]
