"""The weights that algorithms and reward signals declare, for training and for checkpoints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_policy_dists.training.networks.variable_names import (
    Variables,
    name_optimizer_variables,
    name_variables,
    trainable,
)

# By name, one variable or a network's list of them. Join several of these dicts with `|`.
Weights = Mapping[str, keras.Variable | Sequence[keras.Variable]]


def named(weights: Weights, prefix: str = "") -> Variables:
    """Each variable of `weights`, under a name that is the same in every process."""
    rule = 'Weights must be a dict of Keras variables or lists of them, as {"name": model.weights}'
    if not isinstance(weights, Mapping):
        raise TypeError(f"{rule}, not a {type(weights).__name__}.")
    variables: Variables = {}
    for name, value in weights.items():
        if isinstance(value, keras.Variable):
            variables[prefix + name] = value
        elif not isinstance(value, Sequence) or any(
            not isinstance(x, keras.Variable) for x in value
        ):
            raise TypeError(f"{rule}, but {name!r} is {value!r}.")
        elif not value:
            raise ValueError(
                f"The weights {name!r} are empty, so nothing would be trained or saved. A layer "
                "has weights once it is built: call it, or its `build`, first."
            )
        else:
            variables |= name_variables(prefix + name, value)
    return variables


class SavedVariables:
    """The variables that one behaviour's checkpoints hold.

    Attributes:
        by_name: The variables. The policy's names start with "policy/".
        is_closed: Whether the algorithm is built. A resume would miss a variable that came later.
    """

    def __init__(self) -> None:
        self.by_name: Variables = {}
        self.is_closed = False

    def keep(self, variables: Variables) -> None:
        """Adds `variables`. One that is already here under its name may come again."""
        if self.is_closed:
            raise RuntimeError(
                "Checkpoints hold only what a constructor declares. Call `add_variable`, "
                "`build_optimizer`, `make_target` and `prepare` in __init__."
            )
        for name, variable in variables.items():
            if self.by_name.setdefault(name, variable) is not variable:
                raise ValueError(
                    f"Two variables are named {name!r}. Give each critic, optimizer and variable a "
                    "`name` of its own, and each network one target."
                )

    def add(self, name: str, value: Any, is_trainable: bool) -> keras.Variable:
        """A new variable that starts at `value`. It is float32, unless given NumPy integers."""
        is_integer = isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "i"
        start = np.asarray(value, None if is_integer else np.float32)
        if not np.isfinite(start).all():
            raise ValueError(
                f"The variable {name!r} must start finite in float32, not at {value!r}: any other "
                "value counts as a diverged update. Use a large number, such as 1e30."
            )
        is_trainable &= not is_integer
        variable = keras.Variable(start, dtype=start.dtype.name, trainable=is_trainable)
        self.keep({name: variable})
        return variable

    def build_optimizer(
        self, optimizer: keras.Optimizer, variables: Variables, name: str | None
    ) -> list[keras.Variable]:
        """Builds `optimizer` for the trainable `variables`, and returns those. Keeps them all."""
        self.keep(variables)
        # A layer that two networks share has two names, but must take only one step.
        first_names = {id(x): key for key, x in reversed(variables.items())}
        trained = {key: x for key, x in trainable(variables).items() if first_names[id(x)] == key}
        if not trained:
            raise ValueError(f"An optimizer needs a trainable weight, and got {list(variables)}.")
        optimizer.build(list(trained.values()))
        state = name_optimizer_variables(optimizer, trained)
        self.keep({key.replace("/", f"/{name}/" if name else "/", 1): state[key] for key in state})
        return list(trained.values())


class TargetWeights:
    """A copy of trainable weights that trails them. `Algorithm.make_target` makes one.

    It has no layers of its own, so it copies any model. Normalisers and head settings, such as
    `epsilon`, aren't trainable, so the target shares them with the original.

    Attributes:
        weights: The copies, by their names in a checkpoint.
    """

    def __init__(self, weights: Variables) -> None:
        originals = trainable(weights)
        self.weights = {
            f"target/{name.removeprefix('critic/')}": keras.Variable(
                x.numpy(), dtype=x.dtype, trainable=False, autocast=False
            )
            for name, x in originals.items()
        }
        self._pairs = list(zip(originals.values(), self.weights.values(), strict=True))

    def in_use(self) -> keras.StatelessScope:
        """A context in which the policy and the critics compute with the copies."""
        return keras.StatelessScope(self._pairs)

    def follow(self, tau: Any) -> None:
        """copy += tau * (original - copy). A `tau` of 1 copies the weights."""
        for original, copy in self._pairs:
            copy.assign_add(tf.cast(tau, copy.dtype) * (original - copy))
