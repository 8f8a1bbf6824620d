"""`Targets`: logged actions, with whatever else a loss needs to know about each row."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Targets(NamedTuple):
    """The `y` of `PolicyModel.fit` and `evaluate`, for a `loss` that needs more than the actions.

    It works in arrays, `tf.data` and generators, and is batched and shuffled with the inputs. The
    `loss` gets one batch of it. A row with a NaN or infinite extra is left out and reported; the
    loss sees the mean of the batch's other values in its place.

    Actions are scored as `PolicyModel.log_prob` scores them, so none is moved off a bound. One
    that the policy can't take reaches the loss with a log-prob of -1e30: an importance weight of 0.
    Its row counts in the mean loss and in `forbidden_share`, and is left out only if the -1e30
    reaches its loss. There is a warning if many actions are outside the space, and not just masked.

    `fit` runs dropout and batch normalisation in training mode, so with them a ratio to stored
    log-probs doesn't start at 1.

    Attributes:
        action: The logged actions, shaped and nested like `sample`.
        extras: A dict of arrays [B, ...], which may be nested: rewards, propensities, advantages or
            value targets. Floats reach the loss in the dtype of the log-probs. Integers and bools
            stay as they are, so give clicks as floats. With sequences, an extra is [B, T, ...] for
            each step, or [B] for each sequence.

    Example:
        >>> def loss(targets, outputs):
        ...     logged, rewards = targets.extras["log_propensity"], targets.extras["reward"]
        ...     log_prob = outputs["total_log_probs"][:, 0]
        ...     return tpd.losses.importance_weighted(log_prob, logged, rewards)
        >>> model = keras.Sequential([keras.Input((1,)), tpd.MultiCategoricalHead([2])])
        >>> policy = tpd.PolicyModel(model)
        >>> policy.compile("sgd", loss)
        >>> extras = {"log_propensity": np.log([0.5, 0.5]), "reward": np.array([0.0, 1.0])}
        >>> _ = policy.fit(np.zeros((2, 1)), tpd.Targets(np.array([0, 1]), extras), verbose=0)
        >>> policy.act([0.0], deterministic=True)
        array([1])
    """

    action: Any
    extras: Any


def check_targets(*values: Any) -> None:
    """Refuses any `Targets` among `values` with None for its actions, its extras or an extra."""
    for targets in values:
        if isinstance(targets, Targets):
            extras = targets.extras if isinstance(targets.extras, Mapping) else {}
            named = targets._asdict() | {f"extras[{key!r}]": x for key, x in extras.items()}
            if missing := [name for name, x in named.items() if x is None]:
                raise TypeError(
                    f"Targets need actions and a dict of arrays, but `{missing[0]}` is None. "
                    "With no extras, give the actions alone, or {} as `extras`."
                )
