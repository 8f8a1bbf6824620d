import runpy

import keras
import numpy as np
import pytest

from tests.checks import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "least", "most"),
    [("Gaussian", 0, 0.3), ("mixture", 0.95, 1), ("bins per step", 0.8, 1)],
)
def test_only_heads_with_several_modes_get_round_the_obstacle(head, least, most):
    example = runpy.run_path(ROOT / "examples" / "obstacle.py")
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    policy = example["clone"](example["HEADS"][head](), *example["demonstrations"](random))
    assert least <= example["success_rate"](policy, random, 4, deterministic=True) <= most
