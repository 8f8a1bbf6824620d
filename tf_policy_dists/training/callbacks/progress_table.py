"""progress.csv: every summary as a row, for readers without TensorBoard."""

from __future__ import annotations

import csv
import io
import itertools
import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from tf_policy_dists.storage import write_atomically

logger = logging.getLogger(__name__)

STEP = "step"
# A spreadsheet runs a cell that starts with =, +, - or @ as a formula. In many locales it also
# starts a new cell at a semicolon or a tab, and then ignores our quotes.
_FORMULA_START = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[ "]*[=+\-@])""")


class ProgressTable:
    """A CSV file with a column for each tag. A cell is empty if its summary lacks that tag.

    Args:
        path: The file. Rows that it already has are kept, up to `last_step`.
        last_step: The step from which the run continues. Later rows are from lost progress.
    """

    def __init__(self, path: Path, last_step: int) -> None:
        self._path, self._columns = path, [STEP]
        self._rewrite(self._read(last_step))

    def append(self, step: int, values: Mapping[str, float]) -> None:
        row = {STEP: step} | {_as_text(tag): value for tag, value in values.items()}
        if row.keys() <= set(self._columns):
            with self._path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self._columns).writerow(row)
        else:
            rows = self._read(step)
            self._columns = list(dict.fromkeys([*self._columns, *row]))
            self._rewrite([*rows, row])

    def _read(self, last_step: int) -> list[dict[str, str]]:
        """Takes the file's columns, and returns its rows up to `last_step`.

        A file that couldn't be written again without a loss is kept under another name.
        """
        self._columns = [STEP]
        if not self._path.is_file():
            return []
        try:
            with self._path.open(encoding="utf-8-sig", newline="") as file:
                reader = csv.DictReader(file)
                columns, rows = list(reader.fieldnames or [STEP]), list(reader)
            # The reader puts the cells beyond the last column under None.
            if (
                STEP not in columns
                or len({*columns}) < len(columns)
                or any(None in x for x in rows)
            ):
                raise ValueError(f"it lacks a {STEP!r}, or a name for each column, between commas")
            rows = [row for row in rows if float(row[STEP] or 0) <= last_step]
        except (ValueError, csv.Error) as error:
            names = (self._path.with_stem(f"{self._path.stem}-{n}") for n in itertools.count(1))
            kept = self._path.rename(next(name for name in names if not name.exists()))
            logger.warning("Can't add to %s: %s. It is kept as %s.", self._path, error, kept.name)
            return []
        self._columns = columns
        return rows

    def _rewrite(self, rows: Iterable[Mapping[str, object]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        writer.writeheader()
        writer.writerows(rows)
        write_atomically(self._path, text.getvalue().encode())


def _as_text(tag: str) -> str:
    return f"'{tag}" if tag == STEP else _FORMULA_START.sub("'", tag)
