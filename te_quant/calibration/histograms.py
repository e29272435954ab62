"""Ranges that clip an activation: by a percentile, or for the least squared error."""

from bisect import bisect_left
from collections.abc import Sequence

import torch
from torch import Tensor

from te_quant.calibration.observations import Watcher
from te_quant.collectives import Groups, reduce_sum
from te_quant.formats import Format, reference
from te_quant.methods import Method, Percentile
from te_quant.patches.layer import Layer

_DROPPED_BITS = 18
_BINS = 2 ** (32 - _DROPPED_BITS)
"""A bin is a float32's sign, its exponent and five bits more. So no range is needed first, and ranks can add theirs."""

_USUAL_PERCENTILE = 99.999
_MOST_CLIPPED = 0.01
"""The squared error that the default percentile may add, as a share of the activation's sum of squares."""


class Histograms(Watcher):
    """One for each calibrated activation. A layer's experts share theirs, as they share the scale."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        keys = [(layer.place.shared_name, kind) for layer in layers for kind in layer.quantizers.calibrated_kinds]
        self._rows = {key: row for row, key in enumerate(dict.fromkeys(keys))}
        self._counts = torch.zeros((len(self._rows), _BINS), dtype=torch.int64, device="cpu")

    def see(self, layer: Layer, kind: str, x: Tensor) -> None:
        if (row := self._rows.get((layer.place.shared_name, kind))) is not None:
            bins = (x.float().view(torch.int32) >> _DROPPED_BITS).bitwise_and_(_BINS - 1)
            self._counts[row] += bins.flatten().bincount(minlength=_BINS).cpu()

    def reduce(self, groups: Groups) -> None:
        reduce_sum(self._counts, groups)

    def clip(self, sharing: Sequence[Layer], kind: str, extent: Tensor, method: Method) -> Tensor:
        """`extent` is that of all the values."""
        rows = [
            self._rows[layer.place.shared_name, kind] for layer in sharing if kind in layer.quantizers.calibrated_kinds
        ]
        counts = self._counts[rows].sum(0).double()
        bits = torch.arange(_BINS // 2 + 1, device="cpu").clamp_(max=_BINS // 2 - 1).int() << _DROPPED_BITS
        edges = bits.view(torch.float32).nan_to_num()
        middles = edges[:-1].lerp(edges[1:], 0.5)
        if isinstance(method, Percentile):
            sizes = counts.view(2, -1).sum(0)
            share = (_USUAL_PERCENTILE if method.percentile is None else method.percentile) / 100
            if not (last := int(torch.searchsorted(sizes.cumsum(0), sizes.sum() * share))):
                return extent  # if most are zero, it says nothing
            if method.percentile is None:
                last = max(last, _first_harmless_bin(middles, sizes))
            return extent.clamp(max=edges[last + 1])
        values = torch.cat([middles, -middles])[counts > 0].clamp(-extent[0], extent[1])
        return _least_error(values, counts[counts > 0], sharing[0].quantizers.formats[kind], extent)


def _first_harmless_bin(middles: Tensor, counts: Tensor) -> int:
    """The lowest at which clipping keeps within `_MOST_CLIPPED`. Language models depend on a few huge activations."""
    used = int(counts.nonzero().max()) + 1
    values, counts = middles[:used].double(), counts[:used]
    allowed = _MOST_CLIPPED * (values.square() @ counts)
    return bisect_left(
        range(used), True, key=lambda i: bool((values - values[i]).clamp(min=0).square() @ counts <= allowed)
    )


def _least_error(values: Tensor, counts: Tensor, format: Format, extent: Tensor) -> Tensor:
    """Floating-point codes are as exact for small values as for large ones, so clipping gains them nothing."""
    if not format.is_integer or format.has_global_scale:
        return extent
    candidates = torch.minimum(extent, extent.max() * torch.logspace(0, -2, 100, device="cpu")[:, None])
    rounded = reference.fake_quantize([values[None]] * len(candidates), format, candidates)[:, 0]
    return candidates[((rounded - values).double().square() @ counts).argmin()]
