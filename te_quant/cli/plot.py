"""The plot of `te-quant report`: a map of the model for each figure, with decoder layers across."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import rc_context
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

if TYPE_CHECKING:
    from te_quant.huggingface.sensitivity import Assessment

_PANELS = {
    "divergence": "Divergence that each layer would cause alone, in nats a token (circles: worth skipping)",
    "output_error": "Error of the layer's output",
    "weight_error": "Error of its weight",
    "input_error": "Error of its input",
    "weight_clipping": "Weights that are clipped",
    "input_clipping": "Inputs that are clipped",
}


@rc_context({"text.parse_math": False, "font.size": 9, "axes.formatter.use_mathtext": False})
def draw(found: "Assessment", title: str, path: Path) -> None:
    places = {row.name: _place(row.name) for row in found.layers}
    kinds = {kind: row for row, kind in enumerate(dict.fromkeys(kind for kind, _ in places.values()))}
    panels = [key for key in _PANELS if any(getattr(row, key) for row in found.layers)] or ["divergence"]
    figure = Figure((11, 0.5 + len(panels) * (0.7 + 0.2 * len(kinds))), layout="constrained")
    figure.suptitle(f"{title}: divergence {found.divergence:.3g}, and {found.divergence_with_skip:.3g} after skipping")
    largest_error = max(getattr(row, key) or 0 for row in found.layers for key in _PANELS if key.endswith("error"))
    every: Any = figure.subplots(len(panels), squeeze=False)[:, 0]
    for key, axes in zip(panels, every, strict=True):
        grid = np.zeros((len(kinds), 1 + max(depth for _, depth in places.values())))
        for row in found.layers:
            kind, depth = places[row.name]
            grid[kinds[kind], depth] = max(grid[kinds[kind], depth], getattr(row, key) or 0)
        # Errors share one scale. The other figures span several orders of magnitude, and their zeros stay white.
        top = largest_error if key.endswith("error") else grid.max() or 1
        norm = Normalize(0, top) if key.endswith("error") else LogNorm(top / 1000, top)
        image = axes.imshow(np.ma.masked_equal(grid, 0), cmap="YlOrRd", norm=norm, aspect="auto")
        labels: Any = PercentFormatter(1, 1) if key.endswith("error") else "%.0e"
        figure.colorbar(image, pad=0.01, aspect=8, format=labels).minorticks_off()
        axes.set_title(_PANELS[key], loc="left")
        axes.set_yticks(list(kinds.values()), list(kinds))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for kind, depth in map(places.__getitem__, found.skipped):
        every[0].plot(depth, kinds[kind], "o", color="white", markeredgecolor="black")
    every[-1].set_xlabel("Decoder layer")
    figure.savefig(path, dpi=120)


def _place(name: str) -> tuple[str, int]:
    """The name within its decoder layer, and that layer's number. Experts of their own modules share a place."""
    inside = re.search(r"\.(\d+)\.(.*)", name)
    return (re.sub(r"\.\d+\.", ".*.", inside[2]), int(inside[1])) if inside else (name, 0)
