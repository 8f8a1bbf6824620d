"""Prints the tables of the last run of `benchmarks.heads`, and draws its chart."""

import json
import statistics
from pathlib import Path

import numpy as np

from benchmarks.accuracy.cases import CONVENTIONS, ERROR, MATHS

RESULTS = Path(__file__).parent / "results" / "heads.json"
CHART = Path(__file__).parent.parent / "docs" / "images" / "heads.png"
NAMES = {"dense": "dense alone", "ours": "ours", "tfp": "TFP", "distrax": "Distrax", "sb3": "SB3"}
PEERS = ("tfp", "distrax", "sb3")


def beside_for_sets(results):
    """The file for the pointer and the grid, which are timed in a run of their own."""
    return results.with_stem(f"{results.stem}_sets")


def store(results, path):
    path.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


def is_peer(label):
    return label.startswith(PEERS)


def best_mode(row, library, kind="seconds"):
    return min(seconds for label, seconds in row[kind].items() if label.startswith(library))


def print_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(cells) + " |")
    print()


def _print_times(rows, kind):
    libraries = [name for name in NAMES if any(label.startswith(name) for label in rows[0][kind])]

    def cells(row):
        times = [1e6 * best_mode(row, library, kind) for library in libraries]
        times = [f"{time:,.{int(time < 10)}f}" for time in times]
        speed_up = best_mode(row, PEERS, kind) / best_mode(row, "ours", kind)
        return [*_case(row), *times, f"{speed_up:.2f}"]

    header = ["workload", "task", "batch", *map(NAMES.get, libraries), "fastest peer / ours"]
    print_table(header, map(cells, rows))


def _case(row):
    return [row["workload"], row["task"], str(row["batch"])]


def print_speed(rows):
    print("Microseconds a call, in each library's best mode:\n")
    _print_times(rows, "seconds")
    if looped := [row for row in rows if "loop_seconds" in row]:
        print("Microseconds a step, inside one compiled loop:\n")
        _print_times(looped, "loop_seconds")
    print("Seconds of the first call under XLA:\n")
    print_table(
        ["workload", "task", "batch", "ours", "TFP"],
        [
            _case(row) + [f"{row['first_call'][x + ' XLA']:.2f}" for x in ("ours", "tfp")]
            for row in rows
            if row["workload"] == rows[0]["workload"]
        ],
    )


def print_small_batches(rows):
    """Sums up the rows that were also timed in a loop, as geometric means."""

    def cells(label, rows):
        yield from (label, str(len(rows)))
        for kind in ("seconds", "loop_seconds"):
            ours, limit = (
                [best_mode(row, PEERS, kind) / best_mode(row, library, kind) for row in rows]
                for library in ("ours", "dense")
            )
            yield f"{statistics.geometric_mean(ours):.2f} ({min(ours):.2f})"
            yield f"{statistics.geometric_mean(limit):.2f}"

    groups = {}
    for row in rows:
        if "loop_seconds" in row:
            batch = "1" if row["batch"] == 1 else "16 or 256"
            groups.setdefault(f"{row['task']}, batch {batch}", []).append(row)
    print("The fastest peer's time over ours, with the worst row in brackets:\n")
    header = ["task", "rows", "a call", "dense alone", "a step of a loop", "dense alone"]
    print_table(header, [cells(*group) for group in sorted(groups.items())])


def _answer_cell(answer, wrong=False):
    if answer is None:
        return "none"
    text = answer if answer == ERROR else ", ".join(f"{x + 0:.5g}" for x in np.ravel(answer))
    return text + " ✗" * wrong


def print_accuracy(accuracy):
    libraries = [NAMES[library] for library in accuracy]
    print_table(
        ["case", "right answer", *libraries],
        [
            [name, _answer_cell(case.right)]
            + [_answer_cell(each[name], not case.accepts(each[name])) for each in accuracy.values()]
            for name, case in MATHS.items()
        ],
    )
    print("Where maths leaves the answer open:\n")
    print_table(
        ["case", *libraries],
        [[name, *(_answer_cell(each[name]) for each in accuracy.values())] for name in CONVENTIONS],
    )


def draw_chart(results):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    colours = ["#c8c8c8", "#0072b2", "#e69f00", "#009e73", "#cc79a7"]
    for axis, task in zip(axes, ("acting", "training"), strict=True):
        rows = [row for row in results["rows"] if (row["task"], row["batch"]) == (task, 4096)]
        for place, (library, name) in enumerate(NAMES.items()):
            ratios = [best_mode(row, library) / best_mode(row, "ours") for row in rows]
            places = [index + (place - 2) / 6 for index in range(len(rows))]
            bars = axis.barh(places, ratios, 1 / 6, label=name, color=colours[place])
            axis.bar_label(bars, fmt="%.1f", fontsize=7, padding=2)
        axis.set_yticks(range(len(rows)), [row["workload"] for row in rows])
        axis.margins(x=0.08)
        axis.set(title=f"{task}, batch 4096", xlabel="time relative to ours (shorter is faster)")
    axes[0].invert_yaxis()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=5)
    figure.savefig(CHART, dpi=100)


if __name__ == "__main__":
    stored = json.loads(RESULTS.read_text(encoding="utf-8"))
    sets = json.loads(beside_for_sets(RESULTS).read_text(encoding="utf-8"))["rows"]
    print_speed(stored["rows"])
    print_speed(sets)
    print_small_batches(stored["rows"] + sets)
    print_accuracy(stored["accuracy"])
    draw_chart(stored)
