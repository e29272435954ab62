"""Running batches of tokens through Megatron's own schedules."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from te_quant.structure import unwrap


@cache
def _causal_mask(length: int, device: torch.device) -> Tensor:
    return torch.ones(1, 1, length, length, dtype=torch.bool, device=device).triu(1)


def _forward_step(microbatches: Iterator[Tensor], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
    tokens = next(microbatches)
    inputs, labels = (_context_shard(part).contiguous() for part in (tokens[:, :-1], tokens[:, 1:]))
    losses = model(inputs, None, _causal_mask(inputs.shape[1], tokens.device), labels=labels)

    def mean_loss(losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        count = torch.full((), losses.numel(), dtype=torch.int32, device=losses.device)
        return losses.sum(), count, {"loss": losses.detach().mean()}

    return losses, mean_loss


def _context_shard(tokens: Tensor) -> Tensor:
    """Context parallelism gives each rank one early and one late piece, which evens out causal attention."""
    size, rank = parallel_state.get_context_parallel_world_size(), parallel_state.get_context_parallel_rank()
    if size == 1:
        return tokens
    pieces = tokens.chunk(2 * size, 1)
    return torch.cat((pieces[rank], pieces[-1 - rank]), 1)


def run_batch(model: list[Any], tokens: Tensor, micro_batch_size: int, *, backward: bool = False) -> Tensor:
    """Run this rank's share of a global batch of [sequences, length + 1] tokens, and return its mean loss.

    Only the last pipeline stage has a loss; `global_mean` makes it everyone's.
    """
    share = tokens.chunk(parallel_state.get_data_parallel_world_size())[parallel_state.get_data_parallel_rank()]
    microbatches = share.to(next(unwrap(model[0]).parameters()).device).split(micro_batch_size)
    with torch.set_grad_enabled(backward):
        results = get_forward_backward_func()(
            forward_step_func=_forward_step,
            data_iterator=[iter(microbatches) for _ in model],
            model=model,
            num_microbatches=len(microbatches),
            seq_length=tokens.shape[1] - 1,
            micro_batch_size=micro_batch_size,
            forward_only=not backward,
        )
    losses = [result["loss"] for result in results]
    return torch.stack(losses).mean() if losses else microbatches[0].new_zeros((), dtype=torch.float32)


def global_mean(loss: Tensor) -> float:
    total = loss.double()
    dist.all_reduce(total)
    return total.item() * parallel_state.get_pipeline_model_parallel_world_size() / dist.get_world_size()


def train_step(
    model: list[Any],
    optimizer: Any,
    tokens: Tensor,
    micro_batch_size: int,
    around_microbatches: AbstractContextManager[Any] | None = None,
) -> Tensor:
    """One optimizer step. `around_microbatches` is where `te_quant.reuse_weights` goes."""
    for chunk in model:
        chunk.zero_grad_buffer()
    optimizer.zero_grad()
    with around_microbatches or nullcontext():
        loss = run_batch(model, tokens, micro_batch_size, backward=True)
    optimizer.step()
    return loss
