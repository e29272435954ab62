"""`save_pretrained` of a prepared model, such that `load_state_dict` can read it back."""

from functools import partial
from typing import Any

from te_quant.patches.swap import Override
from te_quant.preparation import ATTACHMENT
from te_quant.structure import Model, is_a, modules


def save_under_own_keys(model: Model) -> None:
    """transformers would split experts and rename modules, and its Trainer resume without their weights and scales."""
    module: Any
    for module in modules(model):
        if is_a(module, "transformers.PreTrainedModel") and ATTACHMENT not in vars(module):
            save = partial(module.save_pretrained, save_original_format=False)
            vars(module)[ATTACHMENT] = Override(module, "save_pretrained", save)
