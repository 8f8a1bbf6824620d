"""Set-up for the tests and for the examples in docstrings.

TensorFlow is imported inside the functions, since xdist's controlling process doesn't need it.
"""

import gc
import logging
import os

import hypothesis
import numpy as np
import pytest

import tf_policy_dists as tpd

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Some tests import ONNX Runtime themselves.
# The tests' XLA programs take longer to compile than to run, so LLVM optimises them less. Level 0
# would be quicker still, but it rounds differently from the level that users get.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1",
)

# A program for another Python, which the search for docstring examples must not import.
collect_ignore = ["tests/mlagents/player.py"]

hypothesis.settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


def pytest_configure(config):
    # xdist would start the files with the fewest tests last, and those are the slowest.
    config.option.loadscopereorder = False
    # Tracing makes millions of objects, and by default Python looks for cycles after every 700.
    gc.set_threshold(100_000)


def pytest_sessionstart(session):
    if session.config.pluginmanager.has_plugin("dsession"):  # xdist's controlling process.
        return
    import tensorflow as tf

    # MirroredStrategy needs two devices, which can only be set up before TensorFlow first runs.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )


@pytest.fixture(autouse=True, scope="module")
def _earlier_objects_are_not_collected_again():
    """`train` collects garbage, which would walk all that the imports and earlier files keep."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _same_random_state_for_every_test():
    import keras

    keras.utils.set_random_seed(0)


@pytest.fixture
def notices(caplog, monkeypatch):
    """`caplog` for the package's loggers, whose propagation the command line turns off."""
    logger = logging.getLogger("tf_policy_dists")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    return caplog


@pytest.fixture(params=["eager", "graph", "xla"])
def compiled(request):
    """A decorator that runs a function in each execution mode."""
    import tensorflow as tf

    if request.param == "eager":
        return lambda function: function
    return lambda function: tf.function(function, jit_compile=request.param == "xla")


@pytest.fixture(autouse=True)
def _doctest_setting(request, doctest_namespace, monkeypatch):
    if isinstance(request.node, pytest.DoctestItem):
        import keras
        import tensorflow as tf

        doctest_namespace.update(tpd=tpd, tf=tf, keras=keras, np=np)
        monkeypatch.chdir(request.getfixturevalue("tmp_path"))
