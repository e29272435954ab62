"""Distillation in every layout, against two models of transformers and PyTorch's KL divergence."""

import pytest
import torch
import torch.distributed as dist

import te_quant as tq
from te_quant.megatron import distill
from te_quant.megatron.blueprint import Blueprint
from te_quant.megatron.gpt import Layout, build_like, wrap
from te_quant.megatron.steps import global_mean, run_batch
from tests.ranks.conftest import RANK, RUNTIME
from tests.ranks.models import LENGTH, build, everywhere, parameters, worst
from tests.ranks.pretrained import PLAIN, VOCABULARY, case, hugging_face, saved
from tests.support.samples import relative_error
from tests.test_distillation import definition

TOKENS = torch.randint(VOCABULARY, (4, LENGTH + 1), generator=torch.Generator().manual_seed(0))


def test_each_rank_holds_part_of_the_vocabulary():
    student, teacher = 4 * torch.randn(2, 3, 5, 70, generator=torch.Generator().manual_seed(0)).to(RUNTIME.device)
    own = slice(0, 30) if RANK == 0 else slice(30, 70)
    teacher[0, 0, :30] = float("-inf")
    part = student[..., own].clone().requires_grad_()
    loss = tq.distillation_loss(part, teacher[..., own], group=dist.group.WORLD, temperature=2)
    expected = definition(student.requires_grad_(), teacher.clamp(min=-1e4), 2)
    loss.sum().backward()
    expected.sum().backward()
    assert worst((loss - expected).abs().max()) < 1e-4
    assert worst((part.grad - student.grad[..., own]).abs().max()) < 1e-5


@pytest.mark.parametrize(
    ("kind", "layout", "settings"),
    [
        case("llama", Layout(tp=2)),
        case("llama", Layout(pp=2)),
        case("llama-biased", Layout(pp=2, virtual_stages=2), overlap_p2p_comm=True, batch_p2p_comm=False),
        case("mixtral", Layout(ep=2)),
        case("mixtral", Layout(pp=2), recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1),
        case("mixtral", Layout(tp=2, pp=2, ep=2, etp=1), ranks=4),
    ],
)
def test_the_loss_and_the_gradients_are_those_of_one_process(kind, layout, settings, folder):
    student, teacher, inputs = hugging_face(kind), hugging_face(kind), TOKENS[:, :-1].to(RUNTIME.device)
    for parameter in teacher.parameters():
        parameter.data *= 1.2
    expected = definition(student(inputs).logits, teacher(inputs).logits.detach()).mean()
    expected.backward()
    cross_entropy = student(TOKENS.to(RUNTIME.device), labels=TOKENS.to(RUNTIME.device)).loss.item()

    sizes = layout.activate(seed=0)

    def twin(source, name):
        chunks = build_like(RUNTIME, Blueprint.read(saved(source, folder / name)), **PLAIN | sizes | settings)
        tq.megatron.load_hf(chunks, folder / name)
        return chunks

    model, frozen = wrap(twin(student, "student")), twin(teacher, "teacher")
    for parameter in student.parameters():
        parameter.data = parameter.grad
    gradients = parameters(twin(student, "gradients"))

    with distill(model, frozen):
        assert global_mean(run_batch(model, TOKENS, 1, backward=True)) == pytest.approx(expected.item(), rel=1e-4)
        for chunk in model:
            chunk.eval()
        assert global_mean(run_batch(model, TOKENS, 1)) == pytest.approx(cross_entropy, rel=1e-4)
    found, wanted = (
        torch.cat([x.flatten() for x in xs]) for xs in ([p.main_grad for p in parameters(model)], gradients)
    )
    assert worst(relative_error(found, wanted.detach())) < 1e-3
    assert everywhere(all(parameter.grad is None for parameter in parameters(frozen)))
    for chunk in model:
        chunk.train()
    assert global_mean(run_batch(model, TOKENS, 1)) == pytest.approx(cross_entropy, rel=1e-4)
    assert not model[0].config.variable_seq_lengths


def test_what_would_not_distill_is_refused():
    model, teacher, tokens = build("dense"), build("dense"), TOKENS[:1, :-1].to(RUNTIME.device)
    with pytest.raises(tq.QuantizationError, match="the teacher is the model itself"), distill(model, model):
        pass
    with pytest.raises(tq.QuantizationError, match="not Linear"), distill(model, torch.nn.Linear(1, 1)):
        pass
    with distill(model, teacher):
        with pytest.raises(tq.QuantizationError, match="pass it labels"):
            model[0](tokens, None, torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=tokens.device).triu(1))
        with pytest.raises(tq.QuantizationError, match="without the teacher"):
            model[0].compute_language_model_loss(tokens, torch.zeros(LENGTH, 1, 128))
    sharded = build("dense", Layout(tp=2))
    with pytest.raises(tq.QuantizationError, match="tensor_model_parallel_size is 2"), distill(model, sharded):
        pass
