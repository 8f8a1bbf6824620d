import functools

import pytest

import tf_policy_dists as tpd
from tf_policy_dists.training.gradients import compilation


@pytest.fixture(autouse=True)
def _short_runs_compile_as_long_ones_do(monkeypatch):
    """Otherwise no test is long enough for XLA. `jit_compile: false` tests the plain graph."""
    monkeypatch.setattr(compilation, "XLA_MIN_ROWS", 0)


@pytest.fixture
def train(tmp_path, monkeypatch):
    """`train` in an empty folder, without an export unless it is given an `export_dir`.

    It returns the only result, if there is only one.
    """
    monkeypatch.chdir(tmp_path)

    @functools.wraps(tpd.train)
    def quietly(*args, **kwargs):
        results = tpd.train(*args, **{"export_dir": None, "progress": False, **kwargs})
        return next(iter(results.values())) if len(results) == 1 else results

    return quietly
