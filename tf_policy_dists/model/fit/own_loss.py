"""The `loss` that a user gives to `compile`: how it is checked, called and saved."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import keras
import tensorflow as tf

from tf_policy_dists.model.sublayers import is_of_keras

Loss = Callable[..., tf.Tensor]


def check_loss(loss: Any) -> None:
    """Refuses Keras's own losses, which compare arrays and can't read a head's outputs."""
    is_function = callable(loss) and not isinstance(loss, keras.Loss) and not is_of_keras(loss)
    if not (loss is None or is_function):
        raise TypeError(
            "Leave out `loss` to minimise minus the log-prob of the actions, or give a "
            f"function of (targets, outputs). Received: {loss!r}."
        )


def takes_distribution(loss: Loss) -> bool:
    """Whether `loss` asks for the distribution of the whole action, by an argument's name."""
    return "distribution" in inspect.signature(loss).parameters


@keras.saving.register_keras_serializable(package="tf_policy_dists")
def missing_loss(targets: Any, outputs: Any) -> NoReturn:
    """Stands for a loss that a file couldn't bring back. Without it, `fit` would silently clone."""
    raise ValueError(
        "This policy was saved with a `loss` that its file couldn't restore: a lambda, or a "
        "function that isn't registered with Keras. To go on with the same optimizer, call "
        "policy.compile(policy.optimizer, loss=...)."
    )


def serialize_loss(loss: Loss | None) -> Any:
    """The loss by name or config. Keras would store a lambda's code, and then refuse the file."""
    has_name = inspect.isfunction(loss) and loss.__name__ != "<lambda>"
    can_be_stored = loss is None or has_name or hasattr(loss, "get_config")
    return keras.saving.serialize_keras_object(loss if can_be_stored else missing_loss)


def deserialize_loss(config: Any) -> Loss | None:
    """The stored loss, or `missing_loss`: a policy must open in a program that only acts."""
    try:
        return keras.saving.deserialize_keras_object(config)
    except (TypeError, ValueError):
        return missing_loss
