"""The heads that the shared suite runs. Each module here lists some in its `CASES`."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable

FEATURES = 6


@dataclasses.dataclass(frozen=True)
class Case:
    """`make(**layer_arguments)` builds the head. Masks are generated from its `mask_size`."""

    name: str
    make: Callable
    # False for a head whose draws take no noise.
    is_random: bool = True
    # False for a head that takes its parameters as its input.
    has_weights: bool = True
    # For a head with several inputs: maps random features [..., FEATURES] to what it is called on.
    inputs: Callable = lambda features: features
    # For a head that leaves a size open: an environment's space, which the trainer reads it from.
    action_space: object = dataclasses.field(default=None, compare=False)


def all_cases():
    modules = pkgutil.iter_modules(__path__, f"{__name__}.")
    return [case for module in modules for case in importlib.import_module(module.name).CASES]
