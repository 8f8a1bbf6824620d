"""Draws the manual's pictures of heads from real calls. Needs matplotlib: python docs/figures.py"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import tf_policy_dists as tpd

IMAGES = Path(__file__).with_name("images")
CHOSEN, ALLOWED, MASKED = "#e07b00", "#8fb8de", "#e4e4e4"


def as_text(value):
    numbers = [f"{x:.2g}" if abs(x) > 1e9 else f"{round(x, 2):g}" for x in np.ravel(value * 1.0)]
    text = ", ".join(numbers).replace("e+", "e")
    return str(value) if value.dtype == bool else f"[{text}]" if value.ndim else text


def list_outputs(axes, out):
    lines = [f"{key:<17}{as_text(value.numpy()[0])}" for key, value in out.items()]
    axes.text(0, 1, "\n".join(lines), family="monospace", size=9, va="top", linespacing=1.5)
    axes.axis("off")


def draw_head_outputs():
    figure, ((bars, curve), texts) = plt.subplots(2, 2, figsize=(10, 4.8), layout="constrained")

    head = tpd.MultiCategoricalHead([3, 2], project=False)
    out = head(np.float32([[1, 3, 0, 0, 1]]), action_mask=[1, 0, 1, 1, 1], seed=1)
    places, probs = [0, 1, 2, 4, 5], np.exp(out["log_probs"][0])
    bars.bar(places, probs, color=np.where(out["sample_onehot"][0], CHOSEN, ALLOWED))
    bars.text(1, 0.03, "masked", ha="center")
    bars.set_xticks(places, ["0", "1", "2", "0", "1"])
    bars.set_xticks([1.01, 4.5], ["\nbranch 0", "\nbranch 1"], minor=True)
    bars.tick_params(which="minor", length=0, pad=8)
    bars.set(title="MultiCategoricalHead([3, 2])", ylabel="probability")
    list_outputs(texts[0], out)

    head = tpd.GaussianHead(1, tanh_squash=True, project=False)
    out = head(np.float32([[0.9, -0.7]]), seed=1)
    actions = np.linspace(-0.999, 0.999, 400)
    density = np.exp(head.distribution(out["params"]).log_prob(actions[:, None]))
    curve.fill_between(actions, density, color=ALLOWED)
    curve.vlines(out["sample"][0], 0, np.exp(out["total_log_probs"][0]), CHOSEN, linewidth=3)
    curve.set(title="GaussianHead(1, tanh_squash=True)", ylabel="density", ylim=0)
    list_outputs(texts[1], out)

    for axes in (bars, curve):
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("One row of each head's output. Orange is the action that was drawn.", size=10)
    figure.savefig(IMAGES / "head_outputs.png", dpi=100)


def draw_grid_masks():
    figure, (board, masks) = plt.subplots(
        1, 2, figsize=(10, 2.9), width_ratios=[1, 3], layout="constrained"
    )
    legal = np.zeros((1, 4, 4, 11), bool)
    legal[0, 0, 0] = [1, 1, 0, 0, 1, 1, 0, 0, 0, 0, 0]
    legal[0, 2, 1] = [1, 1, 1, 1, 0, 1, 1, 0, 1, 0, 0]
    inner = tpd.MultiCategoricalHead([3, 4, 4], optional_branches=True)
    out = tpd.PerUnitHead(inner, unit_axes=2)(np.zeros((1, 4, 4, 1)), action_mask=legal, seed=0)

    def square(axes, x, y, color, text=""):
        axes.add_patch(plt.Rectangle((x, y), 1, 1, facecolor=color, edgecolor="white", lw=2))
        axes.text(x + 0.5, y + 0.5, text, ha="center", va="center", size=9)

    shown = {(0, 0): "A", (2, 1): "B", (3, 3): "empty"}
    for cell in np.ndindex(4, 4):
        color = ALLOWED if legal[0][cell].any() else MASKED
        square(board, cell[1], cell[0], color, shown.get(cell, ""))
    board.set(xlim=(0, 4), ylim=(4, 0), title="the board")

    branches = {0: ["wait", "move", "attack"], 3.5: "NESW", 8: "NESW"}
    columns = [(x + i, name) for x, names in branches.items() for i, name in enumerate(names)]
    for row, (cell, label) in enumerate(shown.items()):
        y = 1.7 * row
        masks.text(-0.2, y + 0.5, label, ha="right", va="center")
        for (x, name), is_legal in zip(columns, legal[0][cell], strict=True):
            square(masks, x, y, ALLOWED if is_legal else MASKED, name)
        for (x, names), term in zip(
            branches.items(), out["branch_log_probs"][0][cell], strict=True
        ):
            start = [column[0] for column in columns].index(x)
            in_play = legal[0][cell][start : start + len(names)].any()
            text = f"adds {round(float(term), 2) + 0:g}" if in_play else "out of play: adds 0"
            masks.text(x + len(names) / 2, y + 1.3, text, ha="center", va="center", size=9)
    total = float(out["total_log_probs"][0, 0])
    masks.set(xlim=(-1, 12), ylim=(5, 0))
    masks.set_title(f"each cell's mask (blue allows), for a total log-prob of {total:.2f}")

    for axes in (board, masks):
        axes.set_aspect("equal")
        axes.axis("off")
    figure.savefig(IMAGES / "grid_masks.png", dpi=100)


if __name__ == "__main__":
    draw_head_outputs()
    draw_grid_masks()
