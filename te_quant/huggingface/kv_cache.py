"""A loaded model's keys and values, rounded as its checkpoint's KV-cache scales say."""

from typing import Any

from torch import Tensor, nn

from te_quant.errors import QuantizationError
from te_quant.quantizer import Quantizers


class QuantizedCache(nn.Module):
    """A child of an attention module, which hands that module a cache that quantizes what enters it."""

    def __init__(self, quantizers: Quantizers) -> None:
        super().__init__()
        self.quantizers = quantizers

    def attach(self, attention: nn.Module) -> None:
        attention.add_module("kv_cache", self)
        attention.register_forward_pre_hook(self._wrap, with_kwargs=True)

    def extents(self) -> tuple[Tensor, Tensor]:
        return self.quantizers.get_buffer("key_extent"), self.quantizers.get_buffer("value_extent")

    def _wrap(self, attention: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        for name in ("cache", "past_key_values"):  # which one depends on the release and on the model
            if name in kwargs:
                return args, kwargs | {name: _Cache(kwargs[name], self.quantizers)}
        raise QuantizationError(f"{self.quantizers.site.name}: its KV cache is out of reach, and cannot be quantized.")


class _Cache:
    """Attention uses what `update` returns, so this is there also in a pass that has no cache."""

    def __init__(self, cache: Any, quantizers: Quantizers) -> None:
        self._cache, self._quantizers = cache, quantizers

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        key, value = self._quantizers.activation("key", key), self._quantizers.activation("value", value)
        return (key, value) if self._cache is None else self._cache.update(key, value, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)
