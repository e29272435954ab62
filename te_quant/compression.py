"""Replacing a prepared model's weights by packed ones."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from te_quant.errors import QuantizationError
from te_quant.export.source import encode_weight, formats_of
from te_quant.formats.encoded import Encoded
from te_quant.methods import Method
from te_quant.packed import PackedWeight
from te_quant.packed_layers import PackedGemm, Piece, forbid_save_pretrained, install
from te_quant.patches.fused_experts import FusedExperts
from te_quant.patches.layer import Layer
from te_quant.preparation import detach, link_fused, prepared_layers
from te_quant.quantizer import Quantizers
from te_quant.structure import Experts, Model, Place, is_a, is_sharded, modules, walk
from te_quant.weights import weight_access


def pack_model(model: Model) -> None:
    """The model changes only once every weight has been packed."""
    layers = prepared_layers(model)
    require_packable(layers)
    for layer in layers:
        formats_of(layer)
    gemms = [_pack(layer) for layer in layers]
    detach(model)
    for layer, gemm in zip(layers, gemms, strict=True):
        install(layer.module, layer.parameter, gemm)
    forbid_save_pretrained(model)


def require_packable(layers: Sequence[Layer]) -> None:
    for layer in layers:
        plain = is_a(layer.module, "torch.Linear", "torch.Embedding", "transformers.Conv1D")
        if is_sharded(layer.module) or not (plain or isinstance(layer, FusedExperts)):
            raise QuantizationError(
                f"{layer.name}: {'a sharded ' * is_sharded(layer.module)}{type(layer.module).__name__} cannot run on "
                "packed weights; export the model, and load that."
            )
        if "weight" not in layer.quantizers.formats:
            raise QuantizationError(f"{layer.name}: its weight has no format to be packed in; give it one, or skip it.")


def _pack(layer: Layer) -> PackedGemm:
    with weight_access(layer.module, write=False):
        weight = encode_weight(layer)
    is_stack = weight.codes.dim() == 3
    return packed_gemm(layer, [weight[expert] for expert in range(len(weight.codes))] if is_stack else [weight])


def packed_gemm(layer: Layer, matrices: Iterable[Encoded]) -> PackedGemm:
    """What takes the place of the layer's weight, with whichever scales it holds for its input and output."""
    pieces = []
    for matrix in matrices:
        if not matrix.scales.are_finite():
            raise QuantizationError(f"{layer.name}: its weight holds NaN or infinity, which no code stands for.")
        pieces.append([Piece(PackedWeight(matrix))])
    formats = layer.quantizers.formats
    quantizers = Quantizers(inputs=formats.get("input"), outputs=formats.get("output"))
    quantizers.to(pieces[0][0].weight.codes.device).site.name = layer.name
    quantizers.hold(**{f"{kind}_extent": layer.quantizers.extent(kind) for kind in quantizers.calibrated_kinds})
    return PackedGemm(pieces, quantizers, getattr(layer.module, layer.parameter))


def require_unpacked(model: Model) -> None:
    for place in _packed_places(model):
        raise QuantizationError(f"{place.label} is packed for inference; start from the unquantized model.")


def _packed_places(model: Model) -> list[Place]:
    return [place for place in walk(model) if isinstance(place.module, PackedGemm)]


class _PackedLayer(Layer):
    """A packed weight as calibration sees it: there are only activations left to quantize."""

    def __init__(self, place: Place) -> None:
        gemm, owner = place.module, place.parent
        assert owner is not None
        super().__init__(owner if place.leaf == "weight" else place, gemm.quantizers)
        if is_a(owner.module, "torch.Embedding"):
            self.observed = ()  # type: ignore[misc]
        if len(gemm.shape) == 3:
            self.experts = Experts(0, len(gemm.matrices), len(gemm.matrices))

    def weights(self) -> None:
        return None


@contextmanager
def packed_as_layers(model: Model, method: Method) -> Iterator[None]:
    """A context in which the model's packed weights, if it has any, count among its quantized layers."""
    places = _packed_places(model) if any(isinstance(module, PackedGemm) for module in modules(model)) else []
    if places and method.changes_weights:
        raise QuantizationError(f"{method.name} changes weights, and {places[0].label} is packed; load it unquantized.")
    with ExitStack() as restore:
        for quantizers in (place.module.quantizers for place in places):
            restore.callback(setattr, quantizers, "site", quantizers.site)
        link_fused([_PackedLayer(place) for place in places])
        yield
