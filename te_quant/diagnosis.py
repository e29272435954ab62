"""What is installed, and whether each patched layer computes the right numbers on it."""

import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from te_quant import __version__
from te_quant.formats import Format, reference
from te_quant.hardware import usable_device
from te_quant.numerics import straight_through, uses_triton
from te_quant.patches.layer import layers
from te_quant.preparation import attach
from te_quant.recipe import Recipe

PACKAGES = ("torch", "triton", "transformer-engine", "megatron-core", "transformers", "accelerate", "deepspeed")
TOLERANCE = 0.03
"""A few codes hinge on the last bit of a norm or an activation. One operand left unquantized gives 0.1."""

_FORMAT, _WIDTH, _SPLITS = Format.of("mxfp4"), 128, [48, 0, 80]


@dataclass(frozen=True)
class Check:
    """`error` is the largest relative one among the output and the gradients."""

    layer: str
    dtype: torch.dtype
    path: str
    error: float

    @property
    def passed(self) -> bool:
        return self.error < TOLERANCE


def versions() -> dict[str, str | None]:
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in PACKAGES}
    found = {name: package.version if package else None for name, package in installed.items()}
    return {"te-quant": __version__, "python": platform.python_version(), **found}


def back_end() -> str:
    if uses_triton(torch.empty(0, device=usable_device(None))):
        return f"Triton on {torch.cuda.get_device_name()}"
    return "plain PyTorch on the CPU"


def checks() -> Iterator[Check]:
    """Each layer in float32, where TE's own function runs, and in bfloat16, where ours may."""
    builders: dict[str, Callable[[], nn.Module]] = {"nn.Linear": partial(nn.Linear, _WIDTH, _WIDTH)}
    if find_spec("transformer_engine"):
        sizes = _WIDTH, _WIDTH
        builders |= {
            "te.Linear": lambda: _te().Linear(*sizes),
            "te.LayerNormLinear": lambda: _te().LayerNormLinear(*sizes, normalization="RMSNorm"),
            "te.LayerNormMLP": lambda: _te().LayerNormMLP(*sizes, normalization="RMSNorm", activation="relu"),
            "te.GroupedLinear": lambda: _te().GroupedLinear(len(_SPLITS), *sizes),
        }
    for name, build in builders.items():
        for dtype in (torch.float32, torch.bfloat16):
            try:
                yield Check(name, dtype, *_compare(build().to(usable_device(None), dtype)))
            except Exception as error:  # whatever a broken installation raises is the finding
                yield Check(name, dtype, f"{type(error).__name__}: {error}", float("nan"))


def _te() -> Any:
    return import_module("transformer_engine.pytorch")


def _compare(module: nn.Module) -> tuple[str, float]:
    generator, parameters = torch.Generator().manual_seed(0), dict(module.named_parameters())
    like = next(iter(parameters.values()))
    x, dy = (torch.randn(sum(_SPLITS), _WIDTH, generator=generator).to(like.device, like.dtype) for _ in range(2))
    for parameter in parameters.values():
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator))
    tensors = x.requires_grad_(), *parameters.values()

    def results(y: Tensor) -> list[Tensor]:
        return [y.detach().clone(), *torch.autograd.grad(y, tensors, dy.clone())]

    expected = results(_definition(x, parameters))
    attach(module, Recipe(weights=_FORMAT, inputs=_FORMAT))
    found = results(module(x, _SPLITS) if "weight0" in parameters else module(x))
    errors = [(a - b).float().norm() / b.float().norm().clamp(min=1e-30) for a, b in zip(found, expected, strict=True)]
    return layers(module)[0].switches.path or "", float(torch.stack(errors).max())


def _definition(x: Tensor, parameters: dict[str, Any]) -> Tensor:
    def linear(x: Tensor, name: str = "{}") -> Tensor:
        weight, bias = (parameters[name.format(kind)] for kind in ("weight", "bias"))
        return (_rounded(x).double() @ _rounded(weight).double().T + bias).to(x.dtype)

    if (gain := parameters.get("layer_norm_weight")) is not None:
        x = nn.functional.rms_norm(x.double(), [_WIDTH], gain.double(), 1e-5).to(x.dtype)
    if "weight0" in parameters:
        return torch.cat([linear(part, f"{{}}{expert}") for expert, part in enumerate(x.split(_SPLITS))])
    return linear(linear(x, "fc1_{}").relu(), "fc2_{}") if "fc1_weight" in parameters else linear(x)


def _rounded(x: Tensor) -> Tensor:
    return straight_through(x, lambda x: reference.fake_quantize(x, _FORMAT)) if len(x) else x
