"""A model's tensors under the names of its checkpoint, where experts and some fused layers lie apart."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from te_quant.errors import QuantizationError
from te_quant.packed_layers import Piece
from te_quant.patches.fused_experts import FusedExperts
from te_quant.selection import special_kind
from te_quant.structure import Place, is_a, walk
from te_quant.weights.whereabouts import shape_of

_KNOWN: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()
"""What transformers has said of each model's keys. Asking takes longer than packing a weight."""


class Matrix(NamedTuple):
    """A weight as the model holds it, packed or not. `shape` is [out, in], of each expert if there are any."""

    place: Place
    parameter: str
    shape: tuple[int, int]
    experts: range
    kind: Any

    @property
    def key(self) -> str:
        return f"{self.place.name}.{self.parameter}".lstrip(".")

    @property
    def weight(self) -> Any:
        return getattr(self.place.module, self.parameter)


def matrices(model: nn.Module) -> Iterator[Matrix]:
    for place in walk(model):
        module = place.module
        if vars(module).keys() >= {"has_gate", "is_transposed"} and hasattr(module, "down_proj"):
            for gemm in FusedExperts.gemms(module):
                count, *shape = shape_of(getattr(module, gemm))
                yield Matrix(place, gemm, tuple(shape[:: -1 if module.is_transposed else 1]), range(count), "linear")
        elif len(shape := _weight_shape(module)) == 2 and not isinstance(module, Piece):
            kind = {"an embedding": "embedding", "a router": "router"}.get(special_kind(place) or "", "linear")
            if is_a(module, "transformers.Conv1D"):
                shape, kind = shape[::-1], "conv1d"
            yield Matrix(place, "weight", tuple(shape), range(0), kind)


def own_class(model: nn.Module) -> type:
    """Not the one that FSDP2 derives from it."""
    return next(cls for cls in type(model).__mro__ if not hasattr(cls, "reshard"))


def _weight_shape(module: nn.Module) -> Any:
    weight = getattr(module, "weight", None)
    return shape_of(weight) if hasattr(weight, "shape") else ()


class Names:
    """Asks transformers, which knows how it would save the model."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.known = model, _KNOWN.setdefault(model, {})

    @cached_property
    def _saver(self) -> Any:
        """The model with its architecture's conversions, whichever its own checkpoint happened to need."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange

        saver: Any = object.__new__(own_class(self.model))
        vars(saver).update(vars(self.model))
        conversions = get_model_conversion_mapping(saver, add_legacy=False)
        saver._weight_conversions = [each for each in conversions if not isinstance(each, PrefixChange)]
        return saver

    def tensors(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        if not is_a(self.model, "transformers.PreTrainedModel"):
            return {key: tensor}
        if key in self.known:
            return {self.known[key]: tensor}
        from transformers.core_model_loading import revert_weight_conversion

        converted = revert_weight_conversion(self._saver, {key: tensor})
        if len(converted) == 1 and next(iter(converted.values())) is tensor:
            (self.known[key],) = converted
        return converted

    def pieces(self, matrix: Matrix) -> dict[str, range]:
        """The checkpoint's modules for this weight, each with its rows. A "*" stands for an expert's number.

        Empty if the checkpoint holds the weight in another way, such as all experts in one tensor.
        """
        if (question := f"pieces of {matrix.key}") not in self.known:
            self.known[question] = self._follow_rows(matrix)
        return self.known[question]

    def _follow_rows(self, matrix: Matrix) -> dict[str, range]:
        """Convert a stand-in whose values are its rows' numbers, and see where they go."""
        rows, count = matrix.shape[0], 2 if matrix.experts else 1
        numbers = torch.arange(count * rows, device="cpu").view(count, rows, 1).expand(-1, -1, 2)
        if matrix.experts and matrix.place.module.is_transposed:
            numbers = numbers.mT
        pieces = {}
        for name, part in self.tensors(matrix.key, numbers if matrix.experts else numbers[0]).items():
            first = int(part.flatten()[0])
            if not name.endswith("weight") or part.tolist() != [[first + row] * 2 for row in range(len(part))]:
                return {}
            if first < rows:
                module = name.removesuffix("weight").rstrip(".")
                pieces[".*.".join(module.rsplit(".0.", 1)) if matrix.experts else module] = range(
                    first, first + len(part)
                )
        return dict(sorted(pieces.items(), key=lambda piece: piece[1].start))

    def require_pieces(self, matrix: Matrix) -> dict[str, range]:
        if not (pieces := self.pieces(matrix)):
            raise QuantizationError(
                f"{matrix.key}: this architecture's checkpoints do not hold it as plain linear layers, so no serving "
                "format has a layout for it; skip this layer."
            )
        return pieces


def each_expert(name: str, experts: range) -> list[str]:
    return [name.replace("*", str(expert)) for expert in experts] or [name]
