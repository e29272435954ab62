"""Context managers that swap Transformer Engine's autograd functions for quantized ones.

`te_quant.prepare` enters them around each layer's forward pass. They also work on their own:

    with patches.linear(patches.Quantizers(weights="nvfp4", inputs="mxfp8")):
        y = te_linear(x)
    y.sum().backward()

A patch affects only the thread that entered it, and TE is restored when the last thread has left. On a GPU,
recomputation runs on another thread and so would be unquantized: use `te_quant.prepare` with it.
"""

from te_quant.patches.te_grouped_linear import grouped_linear
from te_quant.patches.te_layernorm_linear import layernorm_linear
from te_quant.patches.te_layernorm_mlp import layernorm_mlp
from te_quant.patches.te_linear import linear
from te_quant.quantizer import Quantizers

__all__ = ["Quantizers", "grouped_linear", "layernorm_linear", "layernorm_mlp", "linear"]
