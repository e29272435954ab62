"""Two layers with the interface of `apex.transformer.tensor_parallel`, which cannot be installed from PyPI."""

import torch
import torch.distributed as dist
from torch import nn


def get_tensor_model_parallel_group():
    return dist.group.WORLD


def summed(x):
    x = x.clone()
    dist.all_reduce(x)
    return x


def linear(input, weight, bias, gradient_accumulation_fusion, async_grad_allreduce, sequence_parallel_enabled):
    if async_grad_allreduce and input.requires_grad:
        input = input.view_as(input)
        input.register_hook(summed)
    return nn.functional.linear(input, weight, bias)


class _Layer(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self._forward_impl = linear

    def gemm(self, x, reduce_gradient):
        options = {"gradient_accumulation_fusion": False, "sequence_parallel_enabled": False}
        return self._forward_impl(
            input=x, weight=self.weight, bias=None, async_grad_allreduce=reduce_gradient, **options
        )


class ColumnParallelLinear(_Layer):
    __module__ = "apex.transformer.tensor_parallel.layers"

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs // dist.get_world_size())

    def forward(self, input_):
        return self.gemm(input_, reduce_gradient=True), None


class RowParallelLinear(_Layer):
    __module__ = "apex.transformer.tensor_parallel.layers"

    def __init__(self, inputs, outputs):
        super().__init__(inputs // dist.get_world_size(), outputs)

    def forward(self, input_):
        partial = self.gemm(input_, reduce_gradient=False)
        return partial + (summed(partial.detach()) - partial.detach()), None
