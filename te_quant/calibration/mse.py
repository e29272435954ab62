"""Weight scales with the least squared error."""

from collections.abc import Sequence

from torch import Tensor

from te_quant.calibration.search import choose_extents
from te_quant.calibration.whole_rows import batches, has_weight, hold_extents, own_extents, read_rows, whole_extents
from te_quant.patches.layer import Layer


def choose_weight_scales(layers: Sequence[Layer], importance: Tensor | None = None) -> None:
    """`importance`, as [matrix, in], weighs each column's error. One scale for a whole weight goes on following it."""
    for layer in filter(has_weight, layers):
        if (format := layer.quantizers.formats["weight"]).granularity == "tensor":
            continue
        whole, parts = whole_extents(layer), []
        for experts in batches(layer):
            weights = read_rows(layer, experts)
            weigh = weights.new_ones(1, 1) if importance is None else importance[experts]
            parts.append(
                own_extents(layer, choose_extents(weights, format, None if whole is None else whole[experts], weigh))
            )
        hold_extents(layer, parts)
