import runpy

import keras
import pytest

from tests.checks import ROOT


@pytest.mark.slow
def test_a_pointer_trained_on_20_cities_beats_nearest_neighbour_on_20_and_50():
    example = runpy.run_path(ROOT / "examples" / "routing.py")
    keras.utils.set_random_seed(0)
    policy = example["make_policy"]()
    example["train"](policy, updates=100)
    # The best tours through n random cities average over 0.71 sqrt(n), so less would skip some.
    for size in (20, 50):
        ours, nearest_neighbour = example["mean_lengths"](policy, size, maps=100)
        assert 0.71 * size**0.5 < ours < nearest_neighbour
