"""Refuses a buffer that can't fit in the memory that this process may use."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from pathlib import Path

import tensorflow as tf

from tf_policy_dists.training.algorithms.algorithm import Algorithm
from tf_policy_dists.training.algorithms.off_policy import OffPolicyAlgorithm, batches_per_call

# A container's limit, in versions 2 and 1 of Linux's control groups.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# With one agent, a step that waits in a collector is several small arrays, about this size in all.
WAITING_STEP_BYTES = 500


def require_memory(algorithm: Algorithm) -> None:
    """Raises if the steps that the run will store can't fit in memory."""
    policy, hyper = algorithm.policy, algorithm.hyperparameters
    max_steps = algorithm.setup.settings.max_steps
    is_checkpointed = algorithm.replay_buffer is not None
    # A stored step has the inputs before and after it, and the action as played and as drawn.
    specs = [*policy.input_specs.values(), *tf.nest.flatten(policy.action_specs)]
    step_bytes = 2 * sum(math.prod(spec.shape[1:]) * spec.dtype.size for spec in specs)
    if isinstance(algorithm, OffPolicyAlgorithm):
        stored = min(hyper.buffer_size, max_steps) * (2 if is_checkpointed else 1)
        needed = (stored + batches_per_call(algorithm.setup) * hyper.batch_size) * step_bytes
    else:  # An update copies the steps that were collected.
        needed = min(algorithm.steps_per_update, max_steps) * (2 * step_bytes + WAITING_STEP_BYTES)
    if needed > (limit := _memory_limit()):
        remedy = "Lower `buffer_size`, or use smaller observations."
        if is_checkpointed:
            remedy += " `save_replay_buffer: false` halves the need, as no checkpoint copies it."
        raise ValueError(
            f"The buffer needs about {needed / 2**30:,.1f} GiB of memory, for steps of "
            f"{step_bytes:,} bytes, but there are {limit / 2**30:,.1f} GiB. {remedy}"
        )


def _memory_limit() -> float:
    """In bytes, the least of the machine's memory and the container's and the process's limits."""
    limits = [math.inf]
    if sys.platform != "win32":
        import resource

        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
        if address_space != resource.RLIM_INFINITY:
            limits.append(address_space)
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # The file is missing, or says "max".
            limits.append(int(Path(path).read_text()))
    return min(limits)
