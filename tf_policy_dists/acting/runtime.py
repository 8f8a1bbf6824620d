"""What `Policy` needs from whatever runs its network, also in the workers of a forking server."""

import os
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from tf_policy_dists.specs.description import Description

Arrays = dict[str, np.ndarray]
# By process id, so that forked workers don't share their noise.
_generators: dict[int, np.random.Generator] = {}
# Empty until a policy uses TensorFlow. A forked child inherits its parent's entry.
_tensorflow_process: list[int] = []


class Runtime(Protocol):
    """A loaded export."""

    description: Description

    def run(self, inputs: Arrays, outputs: Sequence[str], signature: str = ...) -> Arrays:
        """Returns the named `outputs`, given the model's inputs and those that `signature` adds.

        The description lists both. A .tflite or .onnx file has only `serving_default`.
        """


def refused_inputs(inputs: Arrays, cause: object) -> ValueError:
    """The error for inputs on which a model fails, in the terms of its caller."""
    shapes = ", ".join(f"{name!r} {array.shape}" for name, array in inputs.items())
    return ValueError(
        f"The model refused its inputs, of shapes {shapes}. Check that sizes which belong together "
        f"are equal, such as those of candidates and their mask. The cause: {cause}"
    )


def fresh_seeds(batch_size: int) -> np.ndarray:
    """Returns a random int64 seed for each row."""
    return process_generator().integers(2**63, size=batch_size)


def as_seeded(inputs: Arrays, signature: str) -> Arrays:
    """Returns the inputs that make `seeded` do the job of `serving_default` or `deterministic`."""
    batch_size = len(next(iter(inputs.values())))
    is_greedy = np.full(batch_size, signature == "deterministic")
    return inputs | {"seed": fresh_seeds(batch_size), "deterministic": is_greedy}


def process_generator() -> np.random.Generator:
    """Returns this process's random generator, which the operating system seeds on first use."""
    process = os.getpid()
    if process not in _generators:
        _generators[process] = np.random.default_rng()
    return _generators[process]


def claim_tensorflow() -> None:
    """Call before using TensorFlow. Raises if a policy used it before this process was forked."""
    if not _tensorflow_process:
        _tensorflow_process.append(os.getpid())
    elif _tensorflow_process[0] != os.getpid():
        raise RuntimeError(
            "This process was forked after a policy had started TensorFlow, whose threads don't "
            "survive a fork, so the call could hang. Load the policy in each worker only (in "
            "gunicorn, without --preload), start workers with multiprocessing's 'spawn' method, or "
            "use a .tflite or .onnx export, which survives a fork."
        )
