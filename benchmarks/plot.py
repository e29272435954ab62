"""Draw the README's plot from a run of the step benchmark: python -m benchmarks.plot RESULTS.json PLOT.png"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

MODELS = "dense-8b", "dense-1b", "moe-128"


def draw(axes, rows):
    places = range(len(rows))
    peer = [min(row["ModelOpt"], row["ModelOpt cached"]) / row["BF16"] if "ModelOpt" in row else None for row in rows]
    ours = axes.barh([place - 0.2 for place in places], [row["ratio"] for row in rows], 0.4, color="#0b6e99")
    timed = [(place + 0.2, ratio) for place, ratio in zip(places, peer, strict=True) if ratio]
    theirs = axes.barh(*zip(*timed, strict=True), 0.4, color="#c9c9c9")
    for bars in (ours, theirs):
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8, bbox={"color": "white", "pad": 0})
    axes.set_yticks(places, [row["preset"] for row in rows])
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlim=(0, 2.2), title=rows[0]["model"])
    axes.spines[["top", "right"]].set_visible(False)
    return ours, theirs, axes.axvline(1, color="black", linewidth=0.8, linestyle=":", zorder=0)


def main(results, path):
    rows = [row for row in json.loads(Path(results).read_text())["steps"] if row["preset"] != "none"]
    figure, panels = pyplot.subplots(1, len(MODELS), figsize=(10, 4.6), sharey=True, layout="constrained")
    for axes, model in zip(panels, MODELS, strict=True):
        handles = draw(axes, [row for row in rows if row["model"] == model])
    figure.supxlabel("Time of a QAT step over that of a BF16 step, on one H100 (lower is better)", fontsize=10)
    figure.legend(handles, ["te_quant", "ModelOpt", "BF16"], loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
