"""The solver, against the algorithm as its paper states it, in float64."""

import pytest
import torch

from te_quant import Format
from te_quant.calibration.solver import factorize, solve
from te_quant.formats import reference
from tests.support.machine import DEVICE, GPU
from tests.support.samples import relative_error

FORMATS = [
    Format("int4", "group", 32),
    Format("int4", "group", 32, symmetric=False),
    Format("int4", "row", grid="signed"),
    Format("int2", "group", 16, symmetric=False),
    Format("int8", "row"),
    *map(Format.of, ["fp8", "nvfp4", "mxfp4"]),
]


def problem(rows, columns, tokens=512):
    x = (
        torch.randn(tokens, columns)
        @ (torch.eye(columns) + torch.randn(columns, columns) / 8)
        * torch.rand(columns).exp()
    )
    return torch.randn(rows, columns), x.T @ x


def scales_of(weight, format):
    """As [out, block column]."""
    scales = reference.split_into_blocks(weight, format, reference.measure(weight))[1]
    return [None if x is None else x[0, :, 0, :, 0].expand(len(weight), -1) for x in (scales.step, scales.zero_point)]


def as_in_the_paper(weight, hessian, format, activation_order):
    """One column at a time, eliminating it from the inverse Hessian."""
    (steps, zero_points), weight, hessian = scales_of(weight, format), weight.double(), hessian.double()
    inverse = torch.linalg.inv(hessian + 0.01 * hessian.diag().mean() * torch.eye(len(hessian)))
    result = torch.empty_like(weight)
    for column in hessian.diag().argsort(descending=True) if activation_order else range(len(hessian)):
        group = column * steps.shape[1] // len(hessian)
        scales = reference.Scales(steps[:, group], None if zero_points is None else zero_points[:, group])
        result[:, column] = reference.decode(reference.encode(weight[:, column].float(), scales, format), scales)
        weight = weight - torch.outer(
            (weight[:, column] - result[:, column]) / inverse[column, column], inverse[column]
        )
        inverse = inverse - torch.outer(inverse[:, column], inverse[column]) / inverse[column, column]
    return result


def ours(problems, format, activation_order):
    weights, hessians = (torch.stack(same).to(DEVICE) for same in zip(*problems, strict=True))
    parts = zip(*(scales_of(weight, format) for weight, _ in problems), strict=True)
    scales = reference.Scales(*(None if same[0] is None else torch.stack(same).to(DEVICE) for same in parts))
    return solve(weights, factorize(hessians, 0.01, activation_order), format, scales).cpu()


def check(problems, format, activation_order):
    """A value within rounding of a tie can take the other code, and the rest of its row then goes another way."""
    for (weight, hessian), found in zip(problems, ours(problems, format, activation_order), strict=True):
        expected = as_in_the_paper(weight, hessian, format, activation_order)
        assert (found == expected).all(1).float().mean() >= 0.8
        assert not torch.equal(found, reference.fake_quantize(weight, format, reference.measure(weight)))


@pytest.mark.parametrize("activation_order", [False, True])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_batch_of_matrices(format, activation_order):
    check([problem(50, 288) for _ in range(2)], format, activation_order)


@pytest.mark.skipif(GPU, reason="there the test above runs the kernel")
@pytest.mark.parametrize("format", [FORMATS[1], FORMATS[-2]], ids=str)
def test_the_kernel(format, triton_kernels):
    check([problem(5, 160) for _ in range(2)], format, activation_order=True)


def test_only_a_singular_hessian_gets_more_damping():
    weights, hessians = (torch.stack(same).to(DEVICE) for same in zip(problem(4, 256, 8), problem(4, 256), strict=True))
    hessians[1, 7], hessians[1, :, 7] = 0, 0  # an input that is always zero
    factor = factorize(hessians, 0.0, True)
    assert factor.dampings == [1e-3, 0]
    assert relative_error(factor.squared_outputs(weights), ((weights @ hessians) * weights).sum((1, 2))) < 1e-2
