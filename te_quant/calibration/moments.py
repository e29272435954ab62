"""What methods that change weights need to know of a GEMM's input, gathered once for all layers that share it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from te_quant.calibration.blocks import Block, Enough
from te_quant.calibration.observations import Watcher
from te_quant.calibration.ranges import calibrate_ranges
from te_quant.calibration.whole_rows import has_weight, whole_width
from te_quant.collectives import gather_columns, reduce_max, reduce_sum, spanning, together
from te_quant.errors import QuantizationError
from te_quant.methods import Max
from te_quant.numerics import add_product, fits_our_kernels, kernels, uses_triton
from te_quant.patches.layer import Layer
from te_quant.structure import Ranks, megatron_group


class Moments:
    """Of one input, for each expert: its number of tokens, and its Hessian or each channel's largest size."""

    def __init__(self, layer: Layer, with_hessian: bool) -> None:
        self.layers, self.with_hessian = [layer], with_hessian
        self.column_groups = layer.groups("weight", per_row=True)
        count, width = len(layer.matrices()), whole_width(layer)
        self.tokens = torch.zeros(count, dtype=torch.int64, device=layer.device())
        self.values = self.tokens.new_zeros(
            (count, width, width) if with_hessian else (count, width), dtype=torch.float32
        )

    def add(self, x: Tensor, counts: Tensor | None) -> None:
        x = gather_columns(x.flatten(0, -2) if x.dim() > 1 else x[None], self.column_groups)
        if self.values.device != x.device:
            self.tokens, self.values = self.tokens.to(x.device), self.values.to(x.device)
        self.tokens += len(x) if counts is None else counts.to(x.device)
        if self.with_hessian and counts is not None and fits_our_kernels(x):
            kernels("grouped_gemm").wgrad(x, x, counts.to(x.device, torch.int64), self.values, accumulate=True)
            return
        sizes = [len(x)] if counts is None else counts.tolist()
        for total, rows in zip(self.values, x[: sum(sizes)].split(sizes), strict=True):
            if self.with_hessian:
                _add_lower_half(total, rows)
            elif len(rows):
                torch.maximum(total, rows.abs().amax(0), out=total)

    def finish(self, peers: Ranks) -> None:
        """A Hessian's size does not matter, so tokens that all tensor-parallel ranks have seen may count as often."""
        layer, groups = self.layers[0], peers.stage
        if (experts := layer.place.megatron_experts()) is not None:
            around = [experts, *(place.module for place in layer.place.ancestors())]
            groups = spanning(megatron_group(around, "expt_dp"))
        reduce_sum(self.tokens, groups)
        (reduce_sum if self.with_hessian else reduce_max)(self.values, groups)
        if self.with_hessian:
            for hessian in self.values:
                hessian.tril_().add_(hessian.tril(-1).T)

    def require_finite(self) -> None:
        if not (self.values.diagonal(dim1=1, dim2=2) if self.with_hessian else self.values).isfinite().all():
            raise QuantizationError(
                f"{self.layers[0].name}: the squares of its input overflow float32; check the data and the weights."
            )


def _add_lower_half(hessian: Tensor, x: Tensor) -> None:
    """Panel by panel, which spares nearly half of the products."""
    panel = 2048 if uses_triton(x) else 192
    with _exact_products(x) as x:
        for first in range(0, len(hessian), panel):
            add_product(
                hessian[first : first + panel, : first + panel], x[:, first : first + panel].T, x[:, : first + panel]
            )


@contextmanager
def _exact_products(x: Tensor) -> Iterator[Tensor]:
    """A CPU has no BF16 GEMM with float32 results, but a float32 one that rounds its operands to BF16."""
    if x.device.type != "cpu":
        yield x
        return
    settings: Any = torch.backends.mkldnn
    before = settings.matmul.fp32_precision
    settings.matmul.fp32_precision = "bf16" if x.dtype == torch.bfloat16 else before
    try:
        yield x.float()
    finally:
        settings.matmul.fp32_precision = before


class Collector(Watcher):
    """Watches some of a block's layers. Those that are handed the very same tensor share one `Moments`."""

    def __init__(self, layers: Sequence[Layer], with_hessian: bool) -> None:
        self.layers = [layer for layer in layers if has_weight(layer) and "input" in layer.observed]
        self.with_hessian = with_hessian
        self.moments: dict[Layer, Moments] = {}
        self._counts: dict[Layer, Tensor] = {}
        self._seen: list[tuple[Tensor, Moments]] = []

    def count(self, layer: Layer, tokens: Tensor | list[int]) -> None:
        self._counts[layer] = torch.as_tensor(tokens)

    def see(self, layer: Layer, kind: str, x: Tensor) -> None:
        if kind != "input" or layer not in self.layers:
            return
        if layer not in self.moments:
            shared = next(
                (moments for seen, moments in self._seen if seen is x and _alike(layer, moments.layers[0])), None
            )
            if shared is not None:
                shared.layers.append(layer)
            self.moments[layer] = shared or Moments(layer, self.with_hessian)
            self._seen.append((x, self.moments[layer]))
        if self.moments[layer].layers[0] is layer:
            self.moments[layer].add(x, self._counts.pop(layer, None))

    def next_batch(self) -> None:
        self._seen.clear()

    def finish(self, peers: Ranks) -> list[Moments]:
        """In the order of the model's layers, which is the same on all ranks."""
        self.next_batch()
        found = list(
            dict.fromkeys(self.moments.get(layer) or Moments(layer, self.with_hessian) for layer in self.layers)
        )
        self.moments.clear()
        for moments in found:
            moments.finish(peers)
        with together(peers.stage):
            for moments in found:
                moments.require_finite()
        return found


def _alike(layer: Layer, other: Layer) -> bool:
    return layer.experts == other.experts and (layer.split == "row") == (other.split == "row")


def collect(block: Block, layers: Sequence[Layer], peers: Ranks, with_hessian: bool) -> list[Moments]:
    """Run the block on its batches with these layers unquantized, and calibrate their ranges on the way."""
    collector, brake = Collector(layers, with_hessian), _Brake(layers, peers)

    def next_batch() -> None:
        collector.next_batch()
        brake.next_batch()

    calibrate_ranges(layers, peers, lambda: block.run(next_batch), Max(), [collector, brake])
    return collector.finish(peers)


class _Brake(Watcher):
    """Ends each pass at the last tensor that the first pass was seen to need.

    Not where ranks would be left inside a collective, nor where the layers that run depend on the data.
    """

    def __init__(self, layers: Sequence[Layer], peers: Ranks) -> None:
        self.usable = not peers.stage and not any(
            layer.experts and layer.experts.local < layer.experts.total for layer in layers
        )
        self.batches, self.seen, self.needed = 0, 0, 0

    def next_batch(self) -> None:
        self.batches, self.seen = self.batches + 1, 0

    def see(self, layer: Layer, kind: str, x: Tensor) -> None:
        if kind in layer.observed or kind in layer.quantizers.calibrated_kinds:
            self.seen += 1
            if self.batches == 1:
                self.needed = self.seen
            elif self.usable and self.seen == self.needed:
                raise Enough
