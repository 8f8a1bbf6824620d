"""The public names, and what importing the package does."""

import pytest

import tf_policy_dists as tpd
from tests.checks import run_python

FAMILIES = """Bernoulli Beta ClippedGaussian Composite DependentCategorical Deterministic Dirichlet
EpsilonGreedy Gaussian GumbelSoftmax MultiCategorical Parameterized Ranking
StateDependentGaussian"""
OTHERS = """Distribution Draw HeadOutput Policy PolicyHead RowBoundsHead TfpHead evaluate
export_litert export_onnx export_saved_model head_for_space inputs_for_space load_policy mlagents
train write_diagnostics"""


def test_public_names_are_pinned_and_documented():
    expected = {*FAMILIES.split(), *(f"{name}Head" for name in FAMILIES.split()), *OTHERS.split()}
    assert set(tpd.__all__) == expected
    assert [name for name in tpd.__all__ if not getattr(tpd, name).__doc__] == []


REGISTERED = """
import sys, keras
assert keras.saving.get_registered_object("tf_policy_dists>GaussianHead")
print([name for name in ("gymnasium", "tensorflow_probability", "onnx") if name in sys.modules])
"""


@pytest.mark.parametrize(
    "imports",
    [
        "import tensorflow, tf_policy_dists",
        "import tf_policy_dists, tensorflow",
        "from tf_policy_dists import Gaussian",
        "import tf_policy_dists as tpd; tpd.mlagents.GaussianDistribution",
    ],
)
def test_any_import_order_registers_the_heads_and_loads_nothing_heavy(imports):
    assert run_python("-c", imports + REGISTERED).strip() == "[]"
