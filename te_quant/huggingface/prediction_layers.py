"""Layers for multi-token prediction, which checkpoints hold beside a model and transformers does not load."""

import re
from typing import Any

from te_quant.weights.checkpoint import text_config

_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_MARKED = re.compile(r"(?:^|\.)mtp[._]")


def is_for_prediction(key: str, config: dict[str, Any]) -> bool:
    """Of a tensor that has no place in the model. Such layers follow the decoder layers, or start with "mtp"."""
    text = text_config(config)
    first, count = text.get("num_hidden_layers") or 0, text.get("num_nextn_predict_layers") or 0
    layer = _LAYER.search(key)
    return bool(_MARKED.search(key)) or (layer is not None and first <= int(layer[1]) < first + count)
