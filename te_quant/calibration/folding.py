"""Scaling a GEMM's input channels at no cost, by changing the weights that produce them.

No list of architectures says which weights those are. Each candidate is tried, and one under which the
block's output stays as it was is the right one.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from te_quant.calibration.blocks import Block
from te_quant.calibration.changes import Changes
from te_quant.calibration.observations import watched_by
from te_quant.calibration.whole_rows import own_part, whole_width
from te_quant.collectives import reduce_max
from te_quant.patches.layer import Layer
from te_quant.patches.layer import layers as quantized_layers
from te_quant.structure import Ranks
from te_quant.weights import weight_access

TOLERANCE = 0.05
"""Of what scales around two do to the block's output if nothing makes up for them."""
_MILD, _HARSH = (0.5, 1.0, 2.0), (0.25, 1.0, 16.0)
"""Powers of two, so that a right producer changes next to nothing. One that is nearly right fails on the harsh ones."""

UNSCALED = "inputs not scaled, as no weight before it can take the scales"


class Producer(NamedTuple):
    """`divide` divides the module's output channels by [matrix, channel] scales."""

    module: nn.Module
    divide: Callable[[Tensor], None]
    nearest: Callable[[Tensor], Tensor] = Tensor.detach
    """The scales next to these that `divide` can apply exactly."""


class Folder:
    def __init__(self, block: Block, peers: Ranks) -> None:
        self.block, self.peers = block, peers
        self._known: dict[str, int | None] = {}
        self._expected = self._output()

    def producer(self, layers: Sequence[Layer]) -> Producer | None:
        """Of the input that these layers share. The first of a layer's experts is tried for all of them."""
        candidates, key = list(self._candidates(layers)), layers[0].place.shared_name
        if key not in self._known:
            errors = {index: self._disturbance(layers, each, _HARSH) for index, each in enumerate(candidates)}
            best = min(errors, key=errors.__getitem__, default=None)
            fits = best is not None and errors[best] < TOLERANCE * self._disturbance(layers, None, _MILD)
            self._known[key] = best if fits else None
        return None if (index := self._known[key]) is None else candidates[index]

    def _candidates(self, layers: Sequence[Layer]) -> Iterator[Producer]:
        first, width = layers[0], layers[0].shape()[1]
        for other in self.block.layers:
            beside = other.place.parent is first.place.parent and other not in layers and other.matrices()
            if beside and other.experts == first.experts and other.shape()[0] in (width, 2 * width, 3 * width):
                for start in reversed(range(0, other.shape()[0], width)):
                    yield Producer(other.module, partial(_divide_rows, other, slice(start, start + width)))
        for module in () if first.experts or whole_width(first) > width else self.block.module.modules():
            for name in ("weight", "layer_norm_weight"):
                if (gain := module._parameters.get(name)) is not None and getattr(gain, "ds_shape", gain.shape) == (
                    width,
                ):
                    yield Producer(module, partial(_divide_gain, module, name, 0))
                    yield Producer(module, partial(_divide_gain, module, name, 1), partial(_reachable, module, name))

    def _disturbance(self, layers: Sequence[Layer], producer: Producer | None, choices: Sequence[float]) -> float:
        scales = torch.tensor(choices, device="cpu")[torch.arange(whole_width(layers[0]), device="cpu") % len(choices)]
        trial = Changes()
        try:
            fold(layers, producer, scales.expand(len(layers[0].matrices()), -1), trial)
            error = (self._output() - self._expected).norm().nan_to_num(float("inf"))
        finally:
            trial.revert()
        return reduce_max(error.cpu().view(1), self.peers.stage).item()

    def _output(self) -> Tensor:
        with watched_by(dict.fromkeys(quantized_layers(self.block.module))):
            tensors = [leaf for leaf in tree_leaves(self.block.output(0)) if isinstance(leaf, Tensor)]
        return torch.cat([tensor.float().flatten() for tensor in tensors])


def bounded(scales: Tensor) -> Tensor:
    """[matrix, in] scales around one, near enough to it for FP16 weights. Those of dead channels are one."""
    alive = scales.isfinite() & (scales > 0)
    logs = torch.where(alive, scales.log(), 0)
    return torch.where(alive, logs - logs.sum(1, keepdim=True) / alive.sum(1, keepdim=True), 0).exp().clamp(1 / 64, 64)


def fold(layers: Sequence[Layer], producer: Producer | None, scales: Tensor, changes: Changes) -> Tensor:
    """Multiply the layers' columns by [matrix, in] scales, and have the producer divide its outputs by them.

    Returns the scales as they were applied.
    """
    scales = scales if producer is None else producer.nearest(scales)
    own = own_part(layers[0], scales)
    for layer in layers:
        changes.make(layer.module, partial(_multiply_columns, layer, own))
    if producer is not None:
        changes.make(producer.module, partial(producer.divide, own))
    return scales


def _multiply_columns(layer: Layer, scales: Tensor) -> None:
    for expert, (matrix, scale) in enumerate(zip(layer.matrices(), scales, strict=True)):
        layer.assign(expert, matrix * scale.to(matrix.device))


def _divide_rows(layer: Layer, rows: slice, scales: Tensor) -> None:
    divisors = scales.new_ones((len(scales), layer.shape()[0]))
    divisors[:, rows] = scales
    for expert, (matrix, divisor) in enumerate(zip(layer.matrices(), divisors, strict=True)):
        layer.assign(expert, matrix / divisor.to(matrix.device)[:, None])
    biases = layer.biases()
    for bias, divisor in zip(
        biases, divisors.flatten().split([len(bias) for bias in biases]) if biases else (), strict=True
    ):
        bias.copy_(bias / divisor.to(bias.device))


def _reachable(module: Any, name: str, scales: Tensor) -> Tensor:
    """A 16-bit weight just above -1 has few values to give a small gain."""
    with weight_access(module, write=False, recurse=False):
        weight = module._parameters[name].to(scales.device, copy=True)
    gain = weight.float() + 1
    reached = gain / ((gain / scales - 1).to(weight.dtype).float() + 1)
    return torch.where(reached.isfinite() & (reached > 0), reached, 1)


def _divide_gain(module: Any, name: str, offset: int, scales: Tensor) -> None:
    """Some norms multiply by their weight plus one."""
    gain, shift = module._parameters[name], module._parameters.get(name.replace("weight", "bias"))
    scale = scales[0].to(gain.device)
    gain.copy_((gain.float() + offset) / scale - offset)
    if shift is not None:
        shift.copy_(shift / scale)
