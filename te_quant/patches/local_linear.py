"""Megatron's and Apex's `ColumnParallelLinear` and `RowParallelLinear`, reached through `_forward_impl`."""

from importlib import import_module
from typing import Any

from torch import Tensor

from te_quant.patches.layer import ParallelLayer
from te_quant.patches.stand_in import stand_in
from te_quant.structure import is_from


class LocalLinear(ParallelLayer):
    classes = tuple(
        f"{package}.{split}ParallelLinear" for package in ("megatron", "apex") for split in ("Column", "Row")
    )

    def shape(self) -> tuple[int, int]:
        if self.module.weight is None:  # a tied output layer is handed its weight at each call
            return self.module.output_size_per_partition, self.module.input_size
        return super().shape()

    def tp_group(self) -> Any:
        if is_from(self.module, "apex"):
            return import_module("apex.transformer.parallel_state").get_tensor_model_parallel_group()
        return super().tp_group()

    def refusal(self) -> str | None:
        if not hasattr(self.module, "_forward_impl"):
            return "it has no _forward_impl through which to reach its GEMM; upgrade its library"
        if getattr(self.module, "embedding_activation_buffer", None) is not None:
            return "its weight gradient is computed outside the layer; turn defer_embedding_wgrad_compute off"
        return None

    def attach(self) -> None:
        super().attach()
        self.plain_gemm = self.override(self.module, "_forward_impl", self.gemm)

    def gemm(self, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
        if not self.switches.enabled:
            return self.plain_gemm(input=input, weight=weight, **options)
        self.switches.path = "its own GEMM"
        with stand_in(self.quantizers, weight, fused=options["gradient_accumulation_fusion"]) as quantized:
            return self.plain_gemm(input=self.quantize("input", input), weight=quantized, **options)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        output, bias = self.plain(*args, **kwargs)
        return self.quantize("output", output), bias
