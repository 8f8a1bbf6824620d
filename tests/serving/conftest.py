import functools

import keras
import pytest

from tests.serving import models


@pytest.fixture(scope="session")
def agent():
    keras.utils.set_random_seed(0)
    return models.agent_model()


@pytest.fixture(scope="session")
def agent_export(agent, tmp_path_factory):
    """Returns the path of `agent` in a format, exported once and under a global seed."""

    @functools.cache
    def export(suffix):
        keras.utils.set_random_seed(0)
        return models.EXPORTERS[suffix](agent, tmp_path_factory.mktemp("agent") / f"agent{suffix}")

    return export
