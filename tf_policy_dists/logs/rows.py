"""Checks the columns of a log, and cuts them into batches of whole episodes."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tf_policy_dists.specs.columns import stack_cells
from tf_policy_dists.specs.input_slot import flagged_rows
from tf_policy_dists.specs.numbers import IMPOSSIBLE, python_number

# Some rows of the logs. A slice reads an array without copying it.
Rows = slice | np.ndarray

# How far above 0 rounding may leave the log of a probability of 1.
_ROUNDING = 1e-6
# A density is exactly 1 only by chance, so more such rows than this share are greedy requests.
_CHANCE_SHARE = 1e-3


class Episodes(NamedTuple):
    """A batch of whole episodes: their `rows`, one episode after another, and their `lengths`."""

    rows: Rows
    lengths: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        """The place of each episode's first row among `rows`."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def steps(self) -> np.ndarray:
        """For each row, the number of earlier rows in its episode."""
        return np.arange(self.lengths.sum()) - np.repeat(self.starts, self.lengths)

    def rows_at(self, places: Rows) -> Rows:
        """The rows of the logs at some `places` among `rows`."""
        if not isinstance(self.rows, slice):
            return self.rows[places]
        if not isinstance(places, slice):
            return self.rows.start + places
        chosen = range(self.rows.start, self.rows.stop)[places]
        return slice(chosen.start, chosen.stop)


class EpisodeIndex:
    """Finds each episode's rows from their ids. Without ids, each row is an episode of one step.

    Attributes:
        lengths: The number of rows of each episode.
    """

    def __init__(self, ids: Any, count: int) -> None:
        self._order: np.ndarray | None = None
        if ids is None:
            self.lengths = np.broadcast_to(np.int64(1), count)
            return
        ids = _flat_column(ids, "episode", count)
        try:
            refuse_rows(ids != ids, "`episode` must hold an id for each row", ids)
            starts = _run_starts(ids)
            if len(np.unique(ids[starts])) < len(starts):  # Episodes are interleaved.
                self._order = np.argsort(ids, kind="stable")
                starts = _run_starts(ids[self._order])
        except TypeError as error:
            raise TypeError(
                f"`episode` must hold ids of one type, with none missing. The cause: {error}"
            ) from error
        self.lengths = np.diff(starts, append=count)

    def batches(self, size: int) -> Iterator[Episodes]:
        """Yields all episodes, about `size` rows at a time. A longer episode comes alone."""
        episode = row = 0
        while episode < len(self.lengths):
            ends = np.cumsum(self.lengths[episode : episode + size])
            taken = max(1, int(np.searchsorted(ends, size, side="right")))
            rows = slice(row, row + int(ends[taken - 1]))
            lengths = self.lengths[episode : episode + taken]
            yield Episodes(rows if self._order is None else self._order[rows], lengths)
            episode, row = episode + taken, rows.stop


def _run_starts(ids: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.concatenate([[True], ids[1:] != ids[:-1]]))


class NestedColumns:
    """An observation, action or mask with an entry for each row: arrays, tables, or nests of them.

    Args:
        name: What errors call the value.
        count: The number of rows.
        is_mask: If true, a part without that many rows is a mask that all rows share.
    """

    def __init__(self, value: Any, name: str, count: int, is_mask: bool = False) -> None:
        self._value, self._name, self._count = value, name, count
        self._parts: dict[Any, NestedColumns] | None = None
        self._is_shared = False
        if isinstance(value, Mapping) or _lists_columns(value, count):
            parts = value.items() if isinstance(value, Mapping) else enumerate(value)
            self._parts = {
                key: NestedColumns(part, f"{name}[{key!r}]", count, is_mask or key == "action_mask")
                for key, part in parts
            }
            return
        if hasattr(value, "numpy"):  # A tensor can't be indexed by an array of rows.
            self._value = value = np.asarray(value)
        if is_mask:
            self._is_shared = _length(value) != count or not _has_entries(value)
        else:
            _check_length(value, name, count)

    def refuse_other_lengths(self) -> None:
        """For a mask that failed as one that all rows share: raises if it seems to have rows."""
        for part in (self._parts or {}).values():
            part.refuse_other_lengths()
        if self._parts is None and _length(self._value) and _has_entries(self._value):
            _check_length(self._value, self._name, self._count)

    def __getitem__(self, rows: Rows) -> Any:
        """Those rows, in the form of the whole value."""
        value = self._value
        if self._parts is not None:
            parts = {key: part[rows] for key, part in self._parts.items()}
            return parts if isinstance(value, Mapping) else _sequence_like(value, parts.values())
        if self._is_shared:
            return value
        if isinstance(value, list | tuple) and not isinstance(rows, slice):
            return _sequence_like(value, (value[row] for row in rows))
        return getattr(value, "iloc", value)[rows]  # Pandas would read `rows` as labels.


def _sequence_like(sequence: Any, items: Any) -> Any:
    return tuple(items) if isinstance(sequence, tuple) else list(items)


def _length(value: Any) -> int | None:
    """The size of the first axis, or None for a number, a string or None."""
    is_scalar = isinstance(value, str | bytes) or getattr(value, "shape", None) == ()
    return len(value) if hasattr(value, "__len__") and not is_scalar else None


def _has_entries(mask: Any) -> bool:
    """Whether each item of `mask` is a row's mask, and not a single flag."""
    return len(getattr(mask, "shape", ())) > 1 or _length(next(iter(mask))) is not None


def _lists_columns(value: Any, count: int) -> bool:
    """Whether a list or tuple holds a column for each part, and not an item for each row."""
    if not isinstance(value, list | tuple):
        return False
    if len(value) == count and (isinstance(value, list) or _length(value[0]) != count):
        return False
    return any(
        isinstance(part, Mapping) or _length(part) == count or _lists_columns(part, count)
        for part in value
    )


def _check_length(column: Any, name: str, count: int) -> None:
    if (length := _length(column)) != count:
        received = f"{column!r:.100}" if length is None else f"{length:,} rows"
        raise ValueError(
            f"The logs must be of equal length: `reward` has {count:,} rows, so `{name}` needs an "
            f"entry for each of them. Received {received}."
        )


def _flat_column(value: Any, name: str, count: int | None) -> np.ndarray:
    array = np.asarray(value)
    if array.shape[1:] not in ((), (1,)) or not array.ndim or not len(array):
        raise ValueError(
            f"`{name}` must have one value for each row of the logs, in the shape [rows], and at "
            f"least one. Received shape {array.shape}."
        )
    if count is not None:
        _check_length(array, name, count)
    return array.reshape(-1)


def number_column(value: Any, name: str, count: int | None = None) -> np.ndarray:
    """Returns `value` as [rows]. An array of numbers isn't copied."""
    array = _flat_column(value, name, count)
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind not in "OV":  # A table's column of mixed cells is "O", and bfloat16 "V".
        raise TypeError(f"`{name}` must hold numbers. Received dtype {array.dtype}.")
    # One bad cell makes text of a file's whole column, so name that cell before any other.
    for is_number in (_reads_as_number, lambda cell: not isinstance(cell, str | bytes)):
        refuse_rows(~np.fromiter(map(is_number, array), bool), f"`{name}` must hold numbers", array)
    return array.astype(np.float64)


def _reads_as_number(cell: Any) -> bool:
    try:
        float(cell)
    except (TypeError, ValueError):
        return False
    return True


def check_propensities(log_propensity: np.ndarray, is_discrete: bool) -> None:
    """Raises ValueError, naming the rows, for values that can't be the log of a propensity."""
    rule = "`log_propensity` must be the log of the probability of the logged action"
    remedy = "Drop those rows, or correct the logger."
    refuse_rows(np.isnan(log_propensity), f"{rule}, and not NaN", log_propensity, remedy)
    refuse_rows(
        log_propensity <= np.float64(IMPOSSIBLE / 2),
        f"{rule}, and an action that was taken can't have had a probability of zero",
        log_propensity,
        remedy,
    )
    refuse_rows(log_propensity == np.inf, f"{rule}, which is finite", log_propensity, remedy)
    if is_discrete:
        is_positive = log_propensity > (0 if log_propensity.min() > 0 else _ROUNDING)
        remedy = "If these are probabilities, pass np.log of them. A density can't judge a mass."
        rule += ", which for a discrete action is never positive"
        refuse_rows(is_positive, rule, log_propensity, remedy)


def refuse_greedy_rows(is_greedy: np.ndarray, log_propensity: np.ndarray, action: Any) -> None:
    """Raises if logs of a continuous action hold greedy requests, which have no density.

    Args:
        is_greedy: The rows that the logger was sure of, although the target had a choice.
        action: The first few thousand logged actions.
    """
    is_chance = np.count_nonzero(is_greedy) <= max(1, _CHANCE_SHARE * len(is_greedy))
    if not is_chance and (log_propensity.any() or not _fills_unit_box(action)):
        refuse_rows(
            is_greedy,
            "`log_propensity` must be a log-density for a continuous action, and the 0 of a greedy "
            "request or a DeterministicHead is none",
            log_propensity,
            "Judge from drawn actions only. If these were drawn, give them -1e-30 instead.",
        )


def _fills_unit_box(action: Any) -> bool:
    """Whether the actions span a volume of 1, as do uniform draws whose log-density is truly 0."""
    if isinstance(action, Mapping | tuple):
        return False
    array = stack_cells(np.asarray(action), "`action`")
    sides = np.ptp(array.reshape(len(array), -1), axis=0)
    # A side of n draws falls short of its interval by about 2 / n.
    return 1 - 20 * len(sides) / len(array) <= sides.prod() <= 1 + _ROUNDING


def refuse_rows(flags: np.ndarray, rule: str, values: np.ndarray, remedy: str = "") -> None:
    """Raises ValueError if any flag is set, naming the first such rows and their `values`."""
    if count := np.count_nonzero(flags):
        rows = flagged_rows(flags)
        others = f" In all, {count:,} rows are wrong, first the rows {rows}." if count > 1 else ""
        received = f"Received {python_number(values[flags.argmax()])!r} in row {rows[0]}.{others}"
        raise ValueError(f"{rule}. {received} {remedy}".strip())
