"""A prepared shell's parts on their way out: what each writes, what it reports, and how much memory it takes."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from torch import nn

from te_quant.calibration.mse import choose_weight_scales
from te_quant.export.source import Entry, Module, Quantized, Source, encode_weight, extent_of, with_any_scales
from te_quant.formats.grids import ELEMENTS
from te_quant.huggingface.names import Names, matrices
from te_quant.huggingface.shell import Shell
from te_quant.huggingface.source import huggingface_source
from te_quant.methods import AWQ, GPTQ, MSE, Method
from te_quant.patches.layer import Layer, layers
from te_quant.quantizer import CHOSEN
from te_quant.reporting import LayerReport, build_report

_ROUNDING_BYTES, _SOLVING_BYTES = 24, 48
"""Of float32 copies, for each element of the weight at hand."""
_FACTORING_COPIES = 4
_CARRIED_SHARD = 2**27


def choose_without_data(layers: Sequence[Layer], method: Method) -> None:
    """Weight scales follow the weights, unless the method searches for them."""
    if isinstance(method, MSE):
        choose_weight_scales(layers)


class Parts:
    """Made while the shell is empty. `source` has the outline, and no entries."""

    def __init__(self, shell: Shell) -> None:
        self.shell, self._names = shell, Names(shell.model)
        self.layers = {layer.name + ("" if layer.place.gemm else ".weight"): layer for layer in layers(shell.model)}
        with with_any_scales(self.layers.values()):
            outline = huggingface_source(shell.model).outline
        shapes: dict[str, Any] = {key: shell.checkpoint.shape(key) for key in shell.carried}
        carried = {key.removesuffix(".weight"): Module(shape[-2:]) for key, shape in shapes.items() if len(shape) > 1}
        outline = replace(outline, modules={**outline.modules, **carried})  # so that the config lists them as left out
        self.source = Source(outline, lambda: iter(()), shell.checkpoint.folder)
        quantized = (matrix for matrix in matrices(shell.model) if matrix.key in self.layers)
        self._pieces = {matrix.key: self._names.pieces(matrix) for matrix in quantized}

    def layers_of(self, keys: Collection[str]) -> list[Layer]:
        return [self.layers[key] for key in keys if key in self.layers]

    def entries(self, keys: Collection[str], repeat_tied: bool = False) -> Iterator[Entry]:
        """Of slots that are loaded. Stacks of experts hold those that their layers say."""
        written: set[int] = set()
        for key in keys:
            if (layer := self.layers.get(key)) is not None:
                weight, extent, held = encode_weight(layer), extent_of(layer, "input"), layer.experts
                experts = range(held.first, held.first + held.local) if held and layer.place.gemm else ()
                for name, rows in self._pieces[key].items():
                    yield name, Quantized(weight.rows(rows) if len(self._pieces[key]) > 1 else weight, extent, experts)
            elif repeat_tied or id(self.shell.slots[key]) not in written:
                written.add(id(self.shell.slots[key]))
                yield from self._names.tensors(key, self.shell.model.get_parameter_or_buffer(key)).items()

    def carried_shards(self) -> Iterator[list[Entry]]:
        """The tensors for multi-token prediction, unquantized. Such a layer can be as large as any other."""
        shard: list[Entry] = []
        size = 0
        for key in self.shell.carried:
            shard.append((key, tensor := self.shell.read_carried(key)))
            if (size := size + tensor.nbytes) >= _CARRIED_SHARD or key == self.shell.carried[-1]:
                yield shard
                shard, size = [], 0

    def reports(self, module: nn.Module, keys: Collection[str]) -> list[LayerReport]:
        """Of these slots of the module. Their chosen scales are then let go, as they would add up over the layers."""
        prefix = f"{self.shell.name(module)}."
        rows = [replace(row, name=(prefix + row.name).lstrip(".")) for row in build_report(module)]
        for layer in self.layers_of(keys):
            layer.quantizers.hold(**dict.fromkeys(CHOSEN))
        return [row for row in rows if row.name in keys or f"{row.name}.weight" in keys]

    def stored_bytes(self) -> int:
        """A lower bound of the export's size."""
        sizes = {id(slot): slot.nbytes for key, slot in self.shell.slots.items() if key not in self.layers}
        bits = (
            self.shell.slots[key].numel() * ELEMENTS[layer.quantizers.formats["weight"].element].bits
            for key, layer in self.layers.items()
        )
        carried = sum(prod(self.shell.checkpoint.shape(key)) for key in self.shell.carried)
        return sum(sizes.values()) + sum(bits) // 8 + 2 * carried

    def working_bytes(self, keys: Collection[str], method: Method) -> int:
        """An estimate for quantizing these slots together, which grows in step with a stack's experts."""
        weights = sum(self.shell.slots[key].nbytes for key in keys) * (3 if method.changes_weights else 1)
        solves, hessians, copies = isinstance(method, GPTQ | AWQ), 0, 0
        for layer in self.layers_of(keys):
            count, shape = len(layer.matrices()), layer.shape()
            hessian = 4 * count * shape[1] ** 2 if solves else 0
            own = count * prod(shape) * (_SOLVING_BYTES if solves else _ROUNDING_BYTES) + _FACTORING_COPIES * hessian
            hessians, copies = hessians + hessian, max(copies, own)
        return weights + hessians + copies
