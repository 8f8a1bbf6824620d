"""An export takes seconds, so the tests share them: `exports(build)` makes each one once."""

import functools

import keras
import pytest

import tf_policy_dists as tpd
from tests.serving import models


class Exports:
    """A model, and its exports in each format, each written when a test first asks for it."""

    def __init__(self, model, folder):
        self.model, self._folder, self._paths = model, folder, {}
        # Every export of a plain model would inspect it anew.
        self._inspected = tpd.PolicyModel(model)

    def path(self, suffix="", **options):
        name = "-".join(["policy", *(f"{key}={x}" for key, x in sorted(options.items()))]) + suffix
        if name not in self._paths:
            keras.utils.set_random_seed(0)  # No export may keep this seed.
            export = models.EXPORTERS[suffix]
            self._paths[name] = export(self._inspected, self._folder / "new" / name, **options)
        return self._paths[name]

    def load(self, suffix="", **options):
        return tpd.load_policy(self.path(suffix, **options))


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """Returns the `Exports` of the model that a function builds. No test may change that model."""

    @functools.cache
    def exports_of(build):
        keras.utils.set_random_seed(0)
        return Exports(build(), tmp_path_factory.mktemp(build.__name__))

    return exports_of


@pytest.fixture(scope="session")
def agent(exports):
    return exports(models.agent_model).model


@pytest.fixture(scope="session")
def agent_export(exports):
    """Returns the path of `agent` in a format."""
    return exports(models.agent_model).path


@pytest.fixture(scope="session")
def agent_policy(exports):
    """Returns `agent` loaded from a format, at the start of an episode. Each format loads once."""
    load = functools.cache(exports(models.agent_model).load)

    def reset_policy(suffix):
        load(suffix).reset()
        return load(suffix)

    return reset_policy
