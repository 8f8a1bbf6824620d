"""What a collector knows of each agent's present episode, as arrays with a row for each agent."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tf_policy_dists.training.data.trajectory import NO_SIGHTING


class AgentTable:
    """An agent takes a row when its id is first seen, and frees it when it ends.

    An id that comes back finds its freed row, unless that has been given up to make room.

    Args:
        blanks: Each column's entry in a free row. The column "sighting" has `NO_SIGHTING`.

    Attributes:
        columns: The arrays by name.
    """

    def __init__(self, blanks: Mapping[str, np.ndarray]) -> None:
        self.columns = {name: blank[None].copy() for name, blank in blanks.items()}
        self._blanks = blanks
        # The ids in order, and the row of each. One free row spares `find` the empty case.
        self._ids, self._rows = np.zeros(1, np.int64), np.zeros(1, np.intp)

    def find(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A row for each id, and whether it is really that agent's."""
        indices = self._ids.searchsorted(ids)
        return self._rows.take(indices, mode="clip"), self._ids.take(indices, mode="clip") == ids

    def rows_for(self, ids: np.ndarray) -> np.ndarray:
        """The row of each of the distinct `ids`. If some are new, the other rows may move."""
        rows, is_known = self.find(ids)
        if np.count_nonzero(is_known) == len(ids):
            return rows
        new_ids = ids[~is_known]
        if len(self._ids) + len(new_ids) > len(self.columns["sighting"]):
            self._make_room(len(new_ids), keep=rows[is_known])
        new_rows = len(self._ids) + np.arange(len(new_ids))
        all_ids = np.concatenate([self._ids, new_ids])
        order = all_ids.argsort(kind="stable")  # It is quick on ids that are nearly in order.
        self._ids, self._rows = all_ids[order], np.concatenate([self._rows, new_rows])[order]
        return self.find(ids)[0]

    def free(self, rows: np.ndarray | slice) -> None:
        for name, blank in self._blanks.items():
            self.columns[name][rows] = blank

    def _make_room(self, count: int, keep: np.ndarray) -> None:
        """Gives up the free rows but for `keep`, and grows to twice the rows then needed."""
        is_kept = self.columns["sighting"] != NO_SIGHTING
        is_kept[keep] = True
        self._ids, kept = self._ids[is_kept[self._rows]], self._rows[is_kept[self._rows]]
        self._rows = np.arange(len(kept))
        for name, blank in self._blanks.items():
            spare = np.broadcast_to(blank, (len(kept) + 2 * count, *blank.shape))
            self.columns[name] = np.concatenate([self.columns[name][kept], spare])
