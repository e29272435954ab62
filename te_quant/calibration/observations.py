"""What calibration has seen, as one table that every rank of a pipeline stage lays out alike."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from te_quant.collectives import Groups, reduce_max
from te_quant.numerics import measure
from te_quant.patches.layer import Layer


class Watcher:
    """Is shown layers' tensors while they run unquantized."""

    def see(self, layer: Layer, kind: str, x: Tensor) -> None:
        pass

    def count(self, layer: Layer, tokens: Tensor | list[int]) -> None:
        """How the rows of the input that comes next divide among the layer's experts."""


@dataclass(slots=True)
class _Tap:
    layer: Layer
    watchers: Sequence[Watcher]

    def see(self, kind: str, x: Tensor) -> None:
        for watcher in self.watchers:
            watcher.see(self.layer, kind, x)

    def count(self, tokens: Tensor | list[int]) -> None:
        for watcher in self.watchers:
            watcher.count(self.layer, tokens)


@contextmanager
def watched_by(watchers: Mapping[Layer, Sequence[Watcher] | None]) -> Iterator[None]:
    """A context in which these layers run unquantized, and show their tensors to their watchers, if any."""
    before = {layer: layer.switches.observer for layer in watchers}
    try:
        for layer, own in watchers.items():
            layer.switches.observer = _Tap(layer, own or ())
        yield
    finally:
        for layer, observer in before.items():
            layer.switches.observer = observer


class Observations(Watcher):
    """For each layer: its tensors' extents, whether it ran, and which of its experts had a token.

    A layer's experts share one entry, so the layout does not depend on which experts a rank holds or
    on what it saw. Extents stay on their devices, at one launch a tensor, until `reduce`.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._slices: dict[tuple[object, str], slice] = {}
        self._size = 0
        self._entries = dict(zip(layers, _entries(layers), strict=True))
        for layer, entry in self._entries.items():
            sizes = dict.fromkeys(self.kinds(layer), 2) | {
                "ran": 1,
                "tokens": layer.experts.total if layer.experts else 0,
            }
            for what, size in sizes.items():
                if (entry, what) not in self._slices:
                    self._slices[entry, what] = slice(self._size, self._size + size)
                    self._size += size
        self._tables: dict[torch.device, Tensor] = {}
        self.layers = {layer: LayerObserver(self, layer) for layer in layers}

    def see(self, layer: Layer, kind: str, x: Tensor) -> None:
        self.layers[layer].see(kind, x)

    def count(self, layer: Layer, tokens: Tensor | list[int]) -> None:
        self.layers[layer].count(tokens)

    @staticmethod
    def kinds(layer: Layer) -> list[str]:
        """The layer's observed tensors, in the order in which a NaN would spread through them."""
        weight = layer.quantizers.formats.keys() & {"weight"}
        return list(dict.fromkeys([*layer.observed, *weight, *layer.quantizers.calibrated_kinds]))

    def get(self, layer: Layer, what: str, device: torch.device | str = "cpu") -> Tensor:
        """A view of the extent of one kind of tensor, of the "ran" flag, or of the experts' "tokens"."""
        device = torch.device(device)
        if device not in self._tables:
            self._tables[device] = torch.zeros(self._size, dtype=torch.float32, device=device)
        return self._tables[device][self._slices[self._entries[layer], what]]

    def shared_extent(self, layer: Layer, kind: str) -> Tensor:
        """Over all the layers that share this scale."""
        return reduce(torch.maximum, (self.get(other, kind) for other in self.sharing(layer, kind)))

    def sharing(self, layer: Layer, kind: str) -> list[Layer]:
        return [layer, *(other for other in layer.fused if kind == "input" and other in self.layers)]

    def reduce(self, groups: Groups) -> None:
        """Bring everything to the host, with one read per device and one collective per group."""
        for observer in self.layers.values():
            observer.flush()
        tables = [table.cpu() for table in self._tables.values()]
        merged = reduce(torch.maximum, tables, torch.zeros(self._size, dtype=torch.float32, device="cpu")).abs_()
        self._tables = {merged.device: reduce_max(merged, groups) if self._size else merged}


class LayerObserver:
    """Takes one layer's tensors while it runs unquantized."""

    def __init__(self, observations: Observations, layer: Layer) -> None:
        self.observations, self.layer = observations, layer
        self._kinds = observations.kinds(layer)
        self._extents: dict[str, Tensor] = {}
        self._tokens: Tensor | None = None
        self._rows: int | None = None

    def see(self, kind: str, x: Tensor) -> None:
        if kind not in self._kinds:
            return
        extent = self._extents.get(kind)
        if extent is None or extent.device != x.device:
            extent = self._extents[kind] = self.observations.get(self.layer, kind, x.device)
        measure(x, into=extent)
        if kind != "weight":
            self._rows = (self._rows or 0) + x.shape[:-1].numel()

    def count(self, tokens: Tensor | list[int]) -> None:
        counts = torch.as_tensor(tokens)
        self._tokens = counts.clone() if self._tokens is None else self._tokens + counts.to(self._tokens.device)

    def see_weights(self) -> None:
        if "weight" not in self._kinds:
            return
        with self.layer.readable():
            weights = self.layer.weights()
            if isinstance(weights, Tensor) and not weights.is_meta:
                self.see("weight", weights)
            elif isinstance(weights, list) and not weights[0].is_meta:
                self.observations.get(self.layer, "weight", weights[0].device).copy_(measure(weights).amax((0, 1, 2)))

    def flush(self) -> None:
        """Enter into the table what was counted on the side."""
        if self._rows is not None or not self.layer.observed:
            self.observations.get(self.layer, "ran").fill_(1)
        if experts := self.layer.experts:
            counts = torch.tensor(self._rows or 0) if self._tokens is None else self._tokens
            tokens = self.observations.get(self.layer, "tokens", counts.device)
            tokens[experts.first : experts.first + experts.local] = counts


def _entries(layers: Sequence[Layer]) -> list[tuple[str, int]]:
    """Parts of a model that were prepared one by one can repeat a name; those stay apart."""
    seen: dict[str, int] = defaultdict(int)
    entries = []
    for layer in layers:
        seen[layer.name] += 1
        entries.append((layer.place.shared_name, seen[layer.name]))
    return entries
