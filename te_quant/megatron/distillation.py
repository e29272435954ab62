"""Training a `GPTModel` on a teacher's predictions, under Megatron's own schedules.

Each chunk runs the teacher's chunk just before itself. Between pipeline stages, the teacher's hidden states travel
in one tensor with the student's, so no schedule, data iterator or loss function has to know of the teacher.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from te_quant import patches
from te_quant.distillation import distillation_loss
from te_quant.errors import QuantizationError
from te_quant.patches.swap import Override
from te_quant.patches.te_grouped_linear import TEGroupedLinear
from te_quant.structure import Model, chunks, is_a, unwrap


@contextmanager
def distill(model: Model, teacher: Model, *, temperature: float = 1.0) -> Iterator[None]:
    """A context in which a model in training mode returns each token's KL divergence in place of its cross entropy.

    `teacher` is a second `GPTModel`, or this rank's list of its chunks, in the same layout. It is put in eval mode.
    Every rank must enter this, between steps.
    """
    ours, theirs = ([unwrap(chunk) for chunk in chunks(each)] for each in (model, teacher))
    if len(ours) != len(theirs):
        raise QuantizationError(f"the model has {len(ours)} chunk(s), and the teacher {len(theirs)}; pass them all.")
    student: Any
    with ExitStack() as restore:
        for student, own in zip(ours, theirs, strict=True):
            _require_pair(student, own)
            _Lesson(student, own.eval(), temperature, restore)
            if not (student.pre_process and student.post_process):  # the stages then tell each other the shapes
                restore.callback(setattr, student.config, "variable_seq_lengths", student.config.variable_seq_lengths)
                student.config.variable_seq_lengths = True
        yield


def _require_pair(student: Any, teacher: Any) -> None:
    for each in (student, teacher):
        if not is_a(each, "megatron.GPTModel"):
            raise QuantizationError(
                f"distill takes Megatron's GPTModel, not {type(each).__name__}; use te_quant.distillation_loss."
            )
        if each.config.mtp_num_layers:
            raise QuantizationError("distillation does not cover multi-token prediction; build the models without it.")
    if student is teacher:
        raise QuantizationError("the teacher is the model itself; build a second one, and load the original into it.")
    for name, value in _outline(student).items():
        if (found := _outline(teacher)[name]) != value:
            raise QuantizationError(f"the teacher's {name} is {found}, and must be the model's {value}.")


def _outline(chunk: Any) -> dict[str, object]:
    shared = {name: getattr(chunk, name) for name in ("pre_process", "post_process", "vocab_size")}
    names = ["tensor_model_parallel_size", "context_parallel_size"]
    if not (chunk.pre_process and chunk.post_process):
        names += ["hidden_size", "sequence_parallel", "params_dtype"]
    return shared | {name: getattr(chunk.config, name) for name in names}


class _Lesson:
    """One chunk and its teacher."""

    def __init__(self, student: Any, teacher: Any, temperature: float, restore: ExitStack) -> None:
        self.student, self.teacher, self.temperature = student, teacher, temperature
        self.target: Tensor | None = None
        self.is_grouped = any(map(TEGroupedLinear.takes, teacher.modules())) and not teacher.config.fp8
        self.plain = Override(student, "forward", self.forward)
        self.cross_entropy = Override(student, "compute_language_model_loss", self.loss)
        own_logits = Override(teacher, "compute_language_model_loss", lambda labels, logits: logits)
        for override in (self.plain, self.cross_entropy, own_logits):
            restore.callback(override.undo)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        student = self.student
        if not student.training:
            return self.plain(*args, **kwargs)
        if not student.pre_process:
            ours, theirs = student.decoder.input_tensor.chunk(2, -1)
            student.set_input_tensor(ours.contiguous())
            self.teacher.set_input_tensor(theirs.detach().contiguous())
        with torch.no_grad(), self._single_launches():  # Megatron turns grad back on for each residual addition
            self.target = self.teacher(*args, **kwargs).detach()
        output = self.plain(*args, **kwargs)
        target, self.target = self.target, None
        if not student.post_process:
            return torch.cat([output, target], -1)
        if target is not None:
            raise QuantizationError("the model computed no loss, and so was not distilled; pass it labels.")
        return output

    def _single_launches(self) -> AbstractContextManager[object]:
        return patches.grouped_linear(patches.Quantizers()) if self.is_grouped else nullcontext()

    def loss(self, labels: Tensor, logits: Tensor, **options: Any) -> Tensor:
        """[sequence, batch, vocabulary] logits give a [batch, sequence] loss."""
        if not self.student.training:
            return self.cross_entropy(labels, logits, **options)
        target, self.target = self.target, None
        if target is None:
            raise QuantizationError(
                "the schedule ran the model's layers without its forward pass, and so without the teacher; "
                "turn overlap_moe_expert_parallel_comm off."
            )
        head = self.student.output_layer
        group = head.tp_group if logits.shape[-1] < head.output_size else None
        return distillation_loss(logits, target, group=group, temperature=self.temperature).T.contiguous()
