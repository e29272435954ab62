"""The distillation loss, against PyTorch's KL divergence in float64."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import te_quant as tq
from tests.support.machine import DEVICE, GPU
from tests.support.samples import relative_error


@pytest.fixture(params=["plain", "triton"])
def device(request):
    if request.param == "triton":
        request.getfixturevalue("triton_kernels")
    return DEVICE if request.param == "triton" else "cpu"


def definition(student, teacher, temperature=1.0):
    ours, theirs = ((logits.double() / temperature).log_softmax(-1) for logits in (student, teacher))
    return torch.nn.functional.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1) * temperature**2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("vocabulary", "temperature"), [(1, 1.0), (101, 1), (101, 2.5), (50257, 1.0)])
def test_the_loss_and_its_gradient(vocabulary, temperature, dtype, device):
    teacher = (3 * torch.randn(2, 5, vocabulary, device=device) + 20).requires_grad_()
    student = (teacher.detach() + torch.randn_like(teacher)).to(dtype).requires_grad_()
    weights = torch.rand(4, 2, device=device).T
    loss = tq.distillation_loss(student[:, 1:], teacher[:, 1:], temperature=temperature)
    expected = definition(student[:, 1:], teacher[:, 1:], temperature)
    assert loss.dtype == torch.float32
    torch.testing.assert_close(loss.double(), expected, rtol=1e-4, atol=2e-5)
    loss.backward(weights)
    assert teacher.grad is None
    (wanted,) = torch.autograd.grad(expected, student, weights.double())
    assert (student.grad - wanted).norm() <= (1e-5 if dtype == torch.float32 else 2e-3) * wanted.norm()


def test_a_teacher_that_ran_in_inference_mode(device):
    student = torch.randn(3, 50, device=device, requires_grad=True)
    with torch.inference_mode():
        teacher = torch.randn_like(student)
    tq.distillation_loss(student, teacher).sum().backward()
    torch.testing.assert_close(student.grad, student.softmax(1) - teacher.softmax(1))


@pytest.mark.parametrize("hidden", [float("-inf"), torch.finfo().min / 2])
def test_tokens_that_both_rule_out_count_for_nothing(hidden, device):
    student, teacher = torch.randn(2, 3, 5000, device=device)
    student[:, :4500] = teacher[:, :4500] = hidden
    loss = tq.distillation_loss(student.requires_grad_(), teacher)
    assert relative_error(loss, definition(student[:, 4500:], teacher[:, 4500:])) < 1e-5
    loss.sum().backward()
    assert student.grad.isfinite().all() and not student.grad[:, :4500].any()


@pytest.mark.parametrize("side", [0, 1])
def test_an_overflow_shows_in_the_loss(side, device):
    logits = torch.randn(2, 3, 64, device=device)
    logits[side, 0, 5], logits[side, 1, 5] = float("nan"), float("inf")
    assert tq.distillation_loss(*logits).isfinite().tolist() == [False, False, True]


def test_no_tokens(device):
    empty = torch.zeros(2, 0, 8, device=device, requires_grad=True)
    tq.distillation_loss(empty, empty).sum().backward()
    assert empty.grad.shape == empty.shape


def test_nothing_but_the_gradient_is_as_large_as_the_logits():
    student, teacher = torch.randn(2, 512, 8192, device=DEVICE).bfloat16()
    sizes, alive = {x.untyped_storage().data_ptr(): 0 for x in (student, teacher)}, []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                alive.append(result.untyped_storage())  # or another would get its address
                sizes.setdefault(result.untyped_storage().data_ptr(), result.untyped_storage().nbytes())
            return result

    with Sizes():
        tq.distillation_loss(student.requires_grad_(), teacher).sum().backward()
    *_, second, largest = sorted(sizes.values())
    assert largest == student.nbytes >= 8 * second


@pytest.mark.skipif(not GPU, reason="needs 13 GB")
def test_more_logits_than_an_int32_counts():
    student, teacher = (torch.randn(16400, 131072, device=DEVICE, dtype=torch.bfloat16) for _ in range(2))
    loss = tq.distillation_loss(student.requires_grad_(), teacher)
    loss.sum().backward()
    expected = definition(last := student[-4:].detach().requires_grad_(), teacher[-4:])
    assert relative_error(loss[-4:], expected) < 1e-5
    assert relative_error(student.grad[-4:], torch.autograd.grad(expected.sum(), last)[0]) < 2e-3


@pytest.mark.parametrize(
    ("arguments", "temperature", "message"),
    [
        ((torch.zeros(2, 8), torch.zeros(2, 9)), 1, r"\[2, 8\] on cpu, and the teacher's \[2, 9\]"),
        ((torch.zeros(2, 8), torch.zeros(2, 8).long()), 1, "two tensors of logits"),
        (({"logits": 1}, torch.zeros(8)), 1, "two tensors of logits"),
        ((torch.zeros(8), torch.zeros(8)), 0, "temperature must be a positive number"),
    ],
)
def test_bad_arguments(arguments, temperature, message):
    with pytest.raises(tq.QuantizationError, match=message):
        tq.distillation_loss(*arguments, temperature=temperature)
