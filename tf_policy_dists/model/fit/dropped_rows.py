"""The rule for rows that `fit` can't learn from: a few are dropped, and more are refused."""

import enum
import itertools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

MAX_SHARE = 0.1
# A single batch may hold more than its share by chance, so this many rows are always a few.
FEW_ROWS = 10


class Cause(enum.Enum):
    """Why a row is dropped, and the remedy. A row counts under the first cause that it has."""

    BAD_OBSERVATION = "an observation is NaN, infinite or huge: clean or clip it"
    BAD_ID = (
        "a value doesn't fit the input {inputs}: give whole numbers in its range, or declare the "
        "input with a dtype that holds them"
    )
    BAD_WEIGHT = "the `sample_weight` is NaN, infinite or huge: clip the weights"
    BAD_EXTRA = "one of the `extras` is NaN or infinite: clean it, or leave it out of the Targets"
    NO_ACTION = (
        "a branch is wholly masked: give a mask of True where an action is allowed, "
        "with at least one in each branch"
    )
    MASKED = (
        "the action is masked or out of range: give a mask of True where an action is "
        "allowed, and the action that was taken under it"
    )
    OUT_OF_RANGE = (
        "the action is outside the head's bounds or support: give the head the range of the "
        "actions, or rescale them; for a pointer or a ranking, give distinct items that aren't "
        "padding, and -1 only where no item is left"
    )
    NO_GRADIENT = (
        "the loss or the batch's gradient is not finite: look for NaN or huge "
        "values in the inputs, the model's weights and your own `loss`, or lower the learning rate"
    )


def can_be_squared(values: tf.Tensor) -> tf.Tensor:
    """False at NaN and infinity, and where a variance or an optimizer's moment would overflow."""
    wide = values if values.dtype == tf.float64 else tf.cast(values, tf.float32)
    return tf.math.is_finite(tf.square(wide))


def by_first_cause(found: Mapping[Cause, Any], among: Any) -> tuple[dict[Cause, Any], Any]:
    """Puts each row of `among` under its first cause only. Also returns the rest of `among`."""
    dropped = {}
    for cause in Cause:
        dropped[cause], among = among & found[cause], among & ~found[cause]
    return dropped, among


def _is_many(count: int, rows: int) -> bool:
    return count > max(FEW_ROWS, MAX_SHARE * rows)


def report_dropped(
    kept: int, dropped: Mapping[Cause, int], rows: str, inputs: str = ""
) -> str | None:
    """What to tell the user, if any row was dropped. Raises ValueError for more than a few.

    Args:
        kept: The number of rows that were learned from or scored.
        dropped: The number of the other rows, by cause.
        rows: What to call them all, such as "training rows".
        inputs: The names and dtypes of the inputs that had a bad id.
    """
    count = sum(dropped.values())
    if not count:
        return None
    share = f"{count} of the {count + kept} {rows}"
    causes = " ".join(f"In {number}, {cause.value}." for cause, number in dropped.items() if number)
    causes = causes.format(inputs=inputs)
    if not kept or _is_many(count, count + kept):
        raise ValueError(f"{share} can't be used, which is too many to leave out. {causes}")
    return f"Left out {share}. {causes}"


class RowFates(NamedTuple):
    """What became of the rows of one batch. Each tensor has a bool for each row.

    Attributes:
        is_step: False in the padding that a sequence mask marks.
        has_weight: False at a weight of 0, with which users also mark padding.
        counts: False if the row is padding, or is dropped.
        is_scored: `counts`, less the actions that the policy can't take. Metrics use these rows.
        is_outside: Whether the action is outside the action space, and not just masked.
        dropped: The dropped rows, by cause.
        bad_inputs: The rows in which an input had a bad number, by its name.
    """

    is_step: tf.Tensor
    has_weight: tf.Tensor
    counts: tf.Tensor
    is_scored: tf.Tensor
    is_outside: tf.Tensor
    dropped: dict[Cause, tf.Tensor]
    bad_inputs: dict[str, tf.Tensor]


class RowTally(keras.Metric):
    """Counts what became of the rows, in compiled steps and across replicas.

    XLA drops assertions, so a step can't raise. It counts, and `report` raises afterwards.
    """

    def __init__(self, rows: str, id_dtypes: Mapping[str, tf.DType]) -> None:
        super().__init__(name="row_tally", dtype="float32")
        self._rows = rows
        self._id_labels = {name: f"{name!r} ({dtype.name})" for name, dtype in id_dtypes.items()}
        self._counts = self.add_variable((5 + len(Cause) + len(id_dtypes),), "zeros", name="counts")

    def update_state(self, fates: RowFates, is_lost: Any = False) -> None:
        """Adds a batch. `is_lost` says that its gradient couldn't be used."""
        every, lost = tf.ones_like(fates.is_step), fates.counts & is_lost
        is_kept = fates.counts & ~lost & fates.has_weight
        dropped = fates.dropped | {Cause.NO_GRADIENT: fates.dropped[Cause.NO_GRADIENT] | lost}
        dropped = {cause: rows & fates.has_weight for cause, rows in dropped.items()}
        flags = [
            every,
            fates.is_step,
            is_kept,
            is_kept & fates.is_scored,
            is_kept & fates.is_outside,
        ]
        flags += [dropped[cause] for cause in Cause]
        flags += [dropped[Cause.BAD_ID] & fates.bad_inputs.get(x, False) for x in self._id_labels]
        flat = tf.reshape(tf.stack(flags, -1), [-1, len(flags)])
        self._counts.assign_add(tf.reduce_sum(tf.cast(flat, tf.float32), 0))

    def result(self) -> tf.Tensor:
        return tf.convert_to_tensor(self._counts)

    def report(self) -> str | None:
        """As `report_dropped`, for the rows since `reset_state`."""
        rows, steps, kept, possible, outside, *counts = map(int, self.result().numpy())
        if rows and not steps:
            raise ValueError(
                f"The model's sequence mask marks all {rows} {self._rows} as padding. Check the "
                "`mask_value` of its Masking layer, or `mask_zero` of its Embedding."
            )
        dropped = dict(zip(Cause, counts, strict=False))
        inputs = " or ".join(itertools.compress(self._id_labels.values(), counts[len(Cause) :]))
        notice = report_dropped(kept, dropped, self._rows, inputs)
        if kept and not possible:
            return (
                f"The policy can take the logged action in none of the {kept} {self._rows}, so "
                "each has an importance weight of 0. Check the masks and the head's bounds."
            )
        if _is_many(outside, kept):
            return (
                f"The logged action is outside the action space in {outside} of the {kept} "
                f"{self._rows}, so each of those has an importance weight of 0. Check that indices "
                f"start where the head's do, normally at 0, and the head's bounds. {notice or ''}"
            ).strip()
        return notice


class RowCheck(keras.callbacks.Callback):
    """Refuses an epoch that dropped too many rows, and warns of the first that dropped any."""

    def __init__(self, tally: RowTally) -> None:
        super().__init__()
        self._tally, self._has_warned = tally, False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._tally.reset_state()

    def on_test_begin(self, logs: Any = None) -> None:
        self._check()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._check()

    def _check(self) -> None:
        if (notice := self._tally.report()) and not self._has_warned:
            self._has_warned = True
            warnings.warn(notice, stacklevel=1)


def with_row_check(
    tally: RowTally | None, method: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Calls `method`, then refuses or warns of the rows that it dropped."""
    if tally is None:
        return method(*args, **kwargs)  # Keras raises: the model isn't compiled.
    tally.reset_state()
    result = method(*args, **kwargs)
    if notice := tally.report():
        warnings.warn(notice, stacklevel=3)
    return result
