import functools

import keras
import pytest

import tf_policy_dists as tpd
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


@pytest.fixture(scope="session")
def logits_file(tmp_path_factory):
    """A LiteRT export of branches [3, 2], whose observation is its logits."""
    path = tmp_path_factory.mktemp("logits") / "logits.tflite"
    return tpd.export_litert(models.logits_model([3, 2]), path)
