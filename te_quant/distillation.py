"""The KL divergence between two models' logits, each of which may be one rank's part of the vocabulary."""

from collections.abc import Iterator
from math import inf
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from te_quant.collectives import Groups, gather_columns, spanning
from te_quant.errors import QuantizationError
from te_quant.numerics import DTYPES, kernels, rows_at_a_time, uses_triton


def distillation_loss(
    student: Tensor, teacher: Tensor, *, group: "dist.ProcessGroup | None" = None, temperature: float = 1.0
) -> Tensor:
    """KL(teacher || student) of [..., vocabulary] logits, in float32 nats for each token.

    Only `student` gets a gradient. The ranks of `group` hold parts of the vocabulary, and exchange three numbers for
    each token. With a `temperature`, the logits are divided by it and the loss is multiplied by its square.
    """
    for logits in (student, teacher):
        if not isinstance(logits, Tensor) or logits.dtype not in DTYPES or not logits.dim() or not logits.shape[-1]:
            raise QuantizationError("distillation_loss takes two tensors of logits, as [..., vocabulary].")
    if (student.shape, student.device) != (teacher.shape, teacher.device):
        raise QuantizationError(
            f"the student's logits are {list(student.shape)} on {student.device}, and the teacher's "
            f"{list(teacher.shape)} on {teacher.device}; give both the same tokens, vocabulary and device."
        )
    if not (isinstance(temperature, int | float) and 0 < temperature < inf):
        raise QuantizationError(f"temperature must be a positive number, not {temperature!r}.")
    if teacher.is_inference() and student.requires_grad:  # autograd could not save it
        teacher = teacher.clone()
    rows = (logits.reshape(-1, logits.shape[-1]) for logits in (student, teacher.detach()))
    return _Divergence.apply(*rows, spanning(group), float(temperature)).view(student.shape[:-1])


class _Divergence(torch.autograd.Function):
    """Keeps the logits and two numbers for each token. No probability outlives its chunk."""

    @staticmethod
    def forward(ctx: Any, student: Tensor, teacher: Tensor, groups: Groups, temperature: float) -> Tensor:
        summarize = kernels("distillation").summaries if uses_triton(student) else summaries
        parts = gather_columns(summarize(student, teacher, 1 / temperature)[..., None], groups)
        totals = parts[:, :2].logsumexp(-1)
        shares = (parts[:, 1] - totals[:, 1:]).exp()
        ctx.save_for_backward(student, teacher, totals)
        ctx.temperature = temperature
        return (_weighted(shares, parts[:, 2]).sum(-1) + (totals[:, 0] - totals[:, 1])) * temperature**2

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        student, teacher, totals = ctx.saved_tensors
        differentiate = kernels("distillation").gradient if uses_triton(student) else gradient
        return differentiate(student, teacher, totals, grad * ctx.temperature, 1 / ctx.temperature), None, None, None


def summaries(student: Tensor, teacher: Tensor, scale: float) -> Tensor:
    """For each row of scaled logits: both log-sum-exps, and the mean of teacher - student under the teacher."""
    result = student.new_empty((len(student), 3), dtype=torch.float32)
    for ours, theirs, rows in _chunks(student, teacher, result):
        ours, theirs = ours.float() * scale, theirs.float() * scale
        rows[:, 0], rows[:, 1] = ours.logsumexp(1), theirs.logsumexp(1)
        rows[:, 2] = _weighted(theirs.softmax(1), theirs - ours).sum(1)
    return result


def gradient(student: Tensor, teacher: Tensor, totals: Tensor, factors: Tensor, scale: float) -> Tensor:
    """The difference of the probabilities, times each row's factor. `totals` are the log-sum-exps over all ranks."""
    result = torch.empty_like(student)
    for *pair, total, factor, rows in _chunks(student, teacher, totals, factors[:, None], result):
        ours, theirs = ((x.float() * scale).sub_(total[:, side, None]).exp_() for side, x in enumerate(pair))
        rows.copy_(ours.sub_(theirs).mul_(factor))
    return result


def _chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = rows_at_a_time(tensors[0])
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def _weighted(probabilities: Tensor, values: Tensor) -> Tensor:
    """What the teacher rules out adds nothing, even where the logits are minus infinity."""
    return (probabilities * values).masked_fill_(probabilities == 0, 0)
