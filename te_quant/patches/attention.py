"""The keys and values that enter Megatron's core attention, which is what a serving stack caches."""

from typing import Any

from torch import Tensor

from te_quant.patches.layer import Layer
from te_quant.structure import Place, is_a


class Attention(Layer):
    observed = ("key", "value")

    @staticmethod
    def is_at(place: Place) -> bool:
        return (
            place.leaf == "core_attention"
            and place.parent is not None
            and is_a(place.parent.module, "megatron.Attention")
        )

    def weights(self) -> None:
        return None

    def refusal(self) -> str | None:
        attention: Any = self.source()
        if not is_a(attention, "megatron.SelfAttention", "megatron.CrossAttention"):
            return f"{type(attention).__name__} does not cache plain keys and values; leave kv_cache out"
        if attention.config.flash_decode:
            return "flash_decode bypasses core attention; turn it off"
        return None

    def run(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.switches.path = "its own attention"
        return self.plain(query, self.quantize("key", key), self.quantize("value", value), *args, **kwargs)
