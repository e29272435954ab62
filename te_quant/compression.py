"""Replacing a prepared model's weights by packed ones."""

from torch import nn

from te_quant.errors import QuantizationError
from te_quant.export.source import encode_weight, extent_of, formats_of
from te_quant.packed import PackedWeight
from te_quant.packed_layers import PackedGemm, Piece, forbid_save_pretrained, install
from te_quant.patches.fused_experts import FusedExperts
from te_quant.patches.layer import Layer
from te_quant.preparation import detach, prepared_layers
from te_quant.quantizer import Quantizers
from te_quant.structure import Model, is_a, walk
from te_quant.weights import weight_access


def pack_model(model: Model) -> None:
    """The model changes only once every weight has been packed."""
    layers = prepared_layers(model)
    for layer in layers:
        if not (
            isinstance(layer, FusedExperts)
            or is_a(layer.module, "torch.Linear", "torch.Embedding", "transformers.Conv1D")
        ):
            raise QuantizationError(
                f"{layer.name}: {type(layer.module).__name__} cannot run on packed weights; "
                "export the model, and load that."
            )
        if formats_of(layer).weights is None:
            raise QuantizationError(f"{layer.name}: its weight has no format to be packed in; give it one, or skip it.")
    gemms = [_pack(layer) for layer in layers]
    detach(model)
    for layer, gemm in zip(layers, gemms, strict=True):
        install(layer.module, layer.place.gemm or "weight", gemm)
    forbid_save_pretrained(model)


def _pack(layer: Layer) -> PackedGemm:
    with weight_access(layer.module):
        weight = encode_weight(layer)
    if not weight.scales.step.isfinite().all():
        raise QuantizationError(f"{layer.name}: its weight holds NaN or infinity, which no code stands for.")
    formats = formats_of(layer)
    quantizers = Quantizers(inputs=formats.inputs, outputs=formats.outputs).to(weight.codes.device)
    quantizers.site.name = layer.name
    quantizers.hold(**{f"{kind}_extent": extent_of(layer, kind) for kind in quantizers.calibrated_kinds})
    matrices = [weight[expert] for expert in range(len(weight.codes))] if weight.codes.dim() == 3 else [weight]
    replaced: nn.Parameter = getattr(layer.module, layer.place.gemm or "weight")
    return PackedGemm([[Piece(PackedWeight(matrix))] for matrix in matrices], quantizers, replaced)


def require_unpacked(model: Model) -> None:
    for place in walk(model):
        if isinstance(place.module, PackedGemm):
            raise QuantizationError(f"{place.label} is packed for inference; start from the unquantized model.")
