import functools

import pytest

from tf_policy_dists.training import run


@pytest.fixture
def train(tmp_path, monkeypatch):
    """`train` in an empty folder. It returns the only result, if there is only one."""
    monkeypatch.chdir(tmp_path)

    @functools.wraps(run.train)
    def quietly(*args, **kwargs):
        results = run.train(*args, **kwargs, progress=False)
        return next(iter(results.values())) if len(results) == 1 else results

    return quietly


@pytest.fixture
def no_export(monkeypatch):
    """Saves the seconds that an export takes, in tests that don't look at it."""
    monkeypatch.setattr(run, "export_saved_model", lambda model, path: path)
