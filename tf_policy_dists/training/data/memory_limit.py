"""Refuses a buffer that can't fit in the memory that this process may use."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from pathlib import Path

import tensorflow as tf

from tf_policy_dists.training.networks.policy_network import PolicyNetwork

# A container's limit, in versions 2 and 1 of Linux's control groups.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def bytes_per_step(policy: PolicyNetwork) -> int:
    """A stored step has the inputs before and after it, and the action as played and as drawn."""
    specs = [*policy.input_specs.values(), *tf.nest.flatten(policy.action_specs)]
    return 2 * sum(math.prod(spec.shape[1:]) * spec.dtype.size for spec in specs)


def require_room(needed: int, step_bytes: int, is_checkpointed: bool) -> None:
    """Raises if a buffer of `needed` bytes can't fit."""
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
