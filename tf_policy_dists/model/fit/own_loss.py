"""The `loss` that a user gives to `compile`: how it is checked, called and saved."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import keras
import tensorflow as tf

from tf_policy_dists.distributions.math.numerics import keep_where
from tf_policy_dists.model.fit.batches import per_row
from tf_policy_dists.model.fit.targets import Targets
from tf_policy_dists.model.sublayers import is_of_keras
from tf_policy_dists.specs.names import leaves, tensor_name
from tf_policy_dists.specs.numbers import IMPOSSIBLE

if TYPE_CHECKING:
    from tf_policy_dists.model.contract import ModelRun

Loss = Callable[..., tf.Tensor]

_BROADCAST_REMEDY = (
    " Don't reduce over rows. Note that [B, 1] times [B] is [B, B]: take `[..., 0]` of "
    "`total_log_probs`, of a Dense(1) and of an extra [B, 1]."
)
# No ordinary loss is this many times that of every other row.
_FAR_LARGER = 1e12


def check_loss(loss: Any) -> None:
    """Refuses Keras's own losses, which compare arrays and can't read a head's outputs."""
    is_function = callable(loss) and not isinstance(loss, keras.Loss) and not is_of_keras(loss)
    if not (loss is None or is_function):
        raise TypeError(
            "Leave out `loss` to minimise minus the log-prob of the actions, or give a "
            f"function of (targets, outputs). Received: {loss!r}."
        )


def row_losses(loss: Loss, targets: Any, run: ModelRun, rows: tf.Tensor) -> tf.Tensor:
    """Calls `loss`, for a result like `rows`. Adds the remedy to the errors of common slips."""
    takes_distribution = "distribution" in inspect.signature(loss).parameters
    asked = {"distribution": run.distribution} if takes_distribution else {}
    try:
        losses = loss(targets, run.outputs, **asked)
    except AttributeError as error:
        if isinstance(targets, Targets) or error.name not in Targets._fields:
            raise
        raise TypeError(
            f"The `loss` reads `.{error.name}`, but the data has the actions alone. Give "
            "tpd.Targets(actions, extras) in their place, in any `validation_data` too."
        ) from error
    except (TypeError, tf.errors.InvalidArgumentError) as error:
        extras = leaves(targets.extras) if isinstance(targets, Targets) else ()
        suspects = [
            tensor_name(("extras", *path))
            for path, x in extras
            if (x.dtype.is_integer or x.dtype.is_bool) and x.dtype.name in str(error)
        ]
        if not suspects or "float" not in str(error):
            raise
        raise TypeError(
            f"The `loss` failed: {error}\nInteger and bool extras keep their dtype. To multiply "
            f"a log-prob by one of {suspects}, give it as floats, or `tf.cast` it in the loss."
        ) from error
    return per_row(losses, rows, "The result of `loss`", _BROADCAST_REMEDY)


def row_losses_and_swamped(
    loss: Loss, targets: Targets, run: ModelRun, rows: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """`row_losses`, and whether the log-prob of an impossible action reached each of them.

    Size alone can't tell, since a tiny weight may multiply the -1e30. The derivative can: it is 0
    for an importance weight, and not for a multiple of the log-prob.
    """
    log_probs = [output["total_log_probs"] for output in run.head_outputs]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(log_probs)
        losses = row_losses(loss, targets, run, rows)
    slopes = tape.gradient(losses, log_probs, unconnected_gradients="zero")
    is_impossible = tf.stack([x[..., 0] <= IMPOSSIBLE for x in log_probs])
    has_slope = tf.stack([tf.convert_to_tensor(x)[..., 0] != 0 for x in slopes])
    # The tape misses a log-prob that the loss computes itself, as from `distribution`. For that,
    # compare the row's loss with those of the possible rows.
    sizes = tf.abs(losses)
    is_usual = ~tf.reduce_any(is_impossible, 0) & tf.math.is_finite(sizes)
    usual = tf.reduce_max(keep_where(is_usual, sizes, 0.0))
    is_usual_size = sizes / _FAR_LARGER <= keep_where(usual > 0, usual, 1.0)
    return losses, tf.reduce_any(is_impossible & has_slope, 0) | ~is_usual_size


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
