from functools import partial

from examples.own_distribution import VonMisesHead
from tests.layers.cases import Case

CASES = [Case("von_mises", partial(VonMisesHead, 2))]
