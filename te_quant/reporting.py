"""What was done to each layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from io import StringIO
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from te_quant.formats import Format
from te_quant.formats.reference import choose_scales, split_into_blocks
from te_quant.patches.families import gemm_places
from te_quant.patches.layer import Layer
from te_quant.preparation import LEFT_OUT, prepared_layers
from te_quant.structure import Model
from te_quant.weights import wait_for_weights

if TYPE_CHECKING:
    from rich.table import Table


@dataclass(frozen=True)
class LayerReport:
    """One layer, as this rank holds it.

    Attributes:
        formats: by kind of tensor: "weight", "input", "output", "key" or "value".
        scales: by kind, the smallest and the largest scale. NVFP4 inputs show their global scale.
            Dynamic and uncalibrated scales are absent.
        error: the norm of the weight's rounding error, over the norm of the weight.
        output_error: with GPTQ, the same for the layer's output on the calibration data.
        notes: where the calibration method had to do otherwise than asked.
        idle_experts: the experts, numbered over all ranks, that had no token during calibration.
        path: what ran the layer's last forward pass.
        left_out: why the layer is not quantized.
    """

    name: str
    formats: dict[str, Format] = field(default_factory=dict)
    scales: dict[str, tuple[float, float]] = field(default_factory=dict)
    error: float | None = None
    idle_experts: tuple[int, ...] = ()
    path: str | None = None
    left_out: str | None = None
    output_error: float | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Report:
    """Every layer with a weight matrix. Prints as a table; index it by a layer's name."""

    layers: Sequence[LayerReport]

    def __iter__(self) -> Iterator[LayerReport]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, name: str) -> LayerReport:
        return {layer.name: layer for layer in self.layers}[name]

    def __rich__(self) -> "Table":
        from rich.table import Table
        from rich.text import Text

        table = Table("Layer", "Format", "Scale", "Error", "Notes", box=None, pad_edge=False)
        for layer in self.layers:
            formats = "\n".join(f"{kind}: {format}" for kind, format in layer.formats.items())
            scales = "\n".join(_describe_scale(layer, kind) for kind in layer.formats)
            idle = ", ".join(map(str, layer.idle_experts))
            notes = [
                layer.left_out and f"left out: {layer.left_out}",
                None if layer.left_out else f"ran on {layer.path}" if layer.path else "has not run",
                idle and f"idle experts: {idle}",
                None if layer.output_error is None else f"output error {layer.output_error:.2%}",
                *layer.notes,
            ]
            error = "" if layer.error is None else f"{layer.error:.2%}"
            table.add_row(*map(Text, (layer.name, formats, scales, error, "\n".join(filter(None, notes)))))
        return table

    def __repr__(self) -> str:
        from rich.console import Console

        text = StringIO()
        Console(file=text, width=240, force_jupyter=False, color_system=None).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _describe_scale(layer: LayerReport, kind: str) -> str:
    if kind in layer.scales:
        return " to ".join(dict.fromkeys(f"{scale:.3g}" for scale in layer.scales[kind]))
    return "not calibrated" if layer.formats[kind].calibrated else "dynamic"


def build_report(model: Model) -> Report:
    quantized = {(layer.module, layer.place.gemm): layer for layer in prepared_layers(model)}
    wait_for_weights(*(module for module, _ in quantized))
    rows = []
    for place in gemm_places(model):
        if layer := quantized.get((place.module, place.gemm)):
            with layer.readable():
                rows.append(_describe(place.label, layer))
        elif reason := vars(place.module).get(LEFT_OUT, {}).get(place.gemm):
            rows.append(LayerReport(place.label, left_out=reason))
    return Report(rows)


@torch.no_grad()
def _describe(name: str, layer: Layer) -> LayerReport:
    quantizers, scales, error = layer.quantizers, {}, None
    for kind in quantizers.calibrated_kinds:
        if (extent := quantizers.extent(kind)) is not None:
            chosen = choose_scales(quantizers.formats[kind], extent, extent)
            scales[kind] = (float(chosen.scale if chosen.global_scale is None else chosen.global_scale),) * 2
    matrices = layer.matrices()
    if matrices and not matrices[0].is_meta and (weight := quantizers.weight(layer.weights())):  # type: ignore[arg-type]
        values = weight.value().view(len(matrices), *matrices[0].shape)
        figures = []
        for index, (matrix, value) in enumerate(zip(matrices, values, strict=True)):
            whole, blocks = (None if extent is None else extent[index] for extent in (weight.whole, weight.blocks))
            steps = split_into_blocks(matrix, weight.format, whole, blocks)[1].step.abs()
            figures.append(torch.stack([steps.min(), steps.max(), _norm(value.float() - matrix), _norm(matrix)]))
        smallest, largest, errors, norms = torch.stack(figures).cpu().T
        scales["weight"] = float(smallest.min()), float(largest.max())
        error = float(errors.norm() / norms.norm().clamp(min=torch.finfo().tiny))
    return LayerReport(
        name, dict(quantizers.formats), scales, error, layer.idle_experts, layer.switches.path, None, *layer.outcome
    )


def _norm(x: Tensor) -> Tensor:
    return x.float().norm()
