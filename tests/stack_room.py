"""A pytest plugin that runs the tests with room on Python's frame stack. It is a trick, for speed.

CPython 3.11 keeps frames in blocks of 16 KB. It maps a block when a call doesn't fit, and unmaps it
when that call returns. TensorFlow traces about a hundred calls deep, so a short training run does
this thousands of times. A frame that declares a huge stack gets a block of twice its size, and all
the calls beneath it fit in the rest. That takes a short run from 1.34 to 1.19 CPU seconds.
"""

import pytest


def _call_with_room(function, **arguments):
    return function(**arguments)


_call_with_room.__code__ = _call_with_room.__code__.replace(co_stacksize=2**16)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """Runs the loop of pytest or xdist. A hook wrapper wouldn't do: it calls nothing itself."""
    plugins = session.config.pluginmanager
    already_running = [
        hook.plugin
        for hook in plugins.hook.pytest_runtestloop.get_hookimpls()
        if hook.wrapper or hook.hookwrapper or hook.function is pytest_runtestloop
    ]
    loop = plugins.subset_hook_caller("pytest_runtestloop", already_running)
    return _call_with_room(loop, session=session)
