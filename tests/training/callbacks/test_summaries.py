import csv
import re

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tests.training.toy_tasks import Guess, config, logged
from tf_policy_dists import training
from tf_policy_dists.training.callbacks.progress_table import ProgressTable


def rows_of(path):
    with open(path, encoding="utf-8", newline="") as file:  # noqa: PTH123
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_progress_csv_holds_every_summary_and_the_numbers_in_info(train):
    class Chatty(Guess):
        def info(self):
            numbers = {"won": True, "höhe, in m": np.array(2.5), "team": {"goals": np.int64(3)}}
            return numbers | {"name": "Ada", "path": np.zeros(3), "odds": np.nan}

    train(Chatty, config(max_steps=200, summary_freq=64, jit_compile=False))
    rows, events = rows_of("results/Chatty/Chatty/progress.csv"), logged("results/Chatty/Chatty")
    assert [row["step"] for row in rows] == ["64", "128", "192", "200"]
    assert rows[0].keys() - {"step"} == events.keys() - {"Environment/Cumulative Reward_hist"}
    for tag in rows[0].keys() - {"step"}:
        cells = {int(row["step"]): float(row[tag]) for row in rows if row[tag]}
        assert cells == pytest.approx({step: float(x) for step, x in events[tag].items()})
    info = {tag: float(cell) for tag, cell in rows[0].items() if tag.startswith("Info/")}
    assert info == {"Info/won": 1, "Info/höhe, in m": 2.5, "Info/team/goals": 3}
    for tag in ("Approximate KL", "Clip Fraction", "Explained Variance"):
        assert [bool(row[f"Policy/{tag}"]) for row in rows] == [False, True, False, False]
    assert all(float(row["Performance/Steps per Second"]) > 0 for row in rows)


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_no_tag_becomes_a_formula_in_a_spreadsheet(tmp_path, delimiter):
    tags = ["=1+1", "@SUM(A1)", "Info/a;=1+1", "Info/b\t-1", "Info/c\n+1", 'Info/d,"=1', "Info/e-f"]
    path = tmp_path / "progress.csv"
    for step in (1, 2):  # The second table reads the columns that the first wrote.
        ProgressTable(path, step).append(step, dict.fromkeys(tags, -1.5))
    with path.open(newline="") as file:
        cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
    assert not [cell for cell in cells if re.match(r"[=+\-@]", cell) and cell != "-1.5"]
    assert [list(row.values()) for row in rows_of(path)] == [[x, *["-1.5"] * 7] for x in "12"]
    assert "Info/e-f" in rows_of(path)[0]


def test_a_resumed_table_drops_lost_rows_and_reads_a_file_that_a_spreadsheet_saved(tmp_path):
    path = tmp_path / "progress.csv"
    path.write_bytes(b"\xef\xbb\xbfstep,a\r\n10,1\r\n20,2\r\n")
    ProgressTable(path, last_step=10).append(15, {"b": 3.0})
    assert rows_of(path) == [{"step": "10", "a": "1", "b": ""}, {"step": "15", "a": "", "b": "3.0"}]


@pytest.mark.parametrize(
    "edited",
    [
        b"step;a\r\n10;1,5\r\n",
        "step,höhe\r\n10,1\r\n".encode("cp1252"),
        "step,a\r\n10,1\r\n".encode("utf-16"),
        b"step,a,,\r\n10,1,good,run\r\n",
        b"step,a\r\n10,1,a note\r\n",
        b'step,a\r\n"10,000",1\r\n',
    ],
    ids=["semicolons", "cp1252", "utf-16", "unnamed-columns", "further-cell", "thousands"],
)
def test_a_table_that_was_saved_in_another_form_is_kept_whole(tmp_path, edited):
    path = tmp_path / "progress.csv"
    for number in (1, 2):
        path.write_bytes(edited)
        ProgressTable(path, last_step=10).append(15, {"a": 3.0})
        assert (tmp_path / f"progress-{number}.csv").read_bytes() == edited
        assert rows_of(path) == [{"step": "15", "a": "3.0"}]


def test_a_table_that_is_saved_with_semicolons_during_the_run_is_kept_whole(tmp_path):
    table = ProgressTable(tmp_path / "progress.csv", last_step=0)
    table.append(10, {"a": 1.5})
    (tmp_path / "progress.csv").write_bytes(edited := b"step;a\r\n10;1,5\r\n")
    table.append(20, {"b": 2.0})
    assert (tmp_path / "progress-1.csv").read_bytes() == edited


def train_reporting(train, name, metrics):
    class Reporting(training.Algorithm):
        is_on_policy = True

        def __init__(self, setup):
            super().__init__(setup)
            self.steps_per_update = 4

        def update(self, trajectory, step, random):
            return metrics

    training.register_algorithm(name, Reporting, training.Hyperparameters)
    train(Guess, {"default_settings": {"trainer_type": name}}, max_steps=8, num_envs=1)


def test_a_metric_may_be_a_tensor_or_an_array(train):
    train_reporting(train, "tensors", {"Own/a": tf.constant(1.5), "Own/b": np.array([2])})
    table = pd.read_csv("results/Guess/Guess/progress.csv")
    assert table[["Own/a", "Own/b"]].to_numpy().tolist() == [[1.5, 2]]


@pytest.mark.parametrize(("name", "value"), [("row", [1, 2]), ("text", "1"), ("nothing", None)])
def test_a_metric_that_is_not_one_number_is_refused(train, name, value):
    with pytest.raises(ValueError, match=r"'Own/a' .* must be one number"):
        train_reporting(train, name, {"Own/a": value})
