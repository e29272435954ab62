"""Transformer Engine's three layer types, and what they must compute, in float64."""

import inspect

import pytest
import torch
import transformer_engine.pytorch as te
from torch.nn import functional
from transformer_engine.pytorch import cpp_extensions
from transformer_engine.pytorch.module import grouped_linear, layernorm_linear, layernorm_mlp, linear

import te_quant as tq
from te_quant.formats import reference
from tests.support.machine import DEVICE
from tests.support.samples import relative_error

INPUTS, OUTPUTS, TOKENS = 256, 160, 48
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 6e-3, torch.float16: 1e-3}


def snapshot():
    """Everything in TE that a patch replaces or might."""
    functions = (
        linear._Linear,
        layernorm_linear._LayerNormLinear,
        layernorm_mlp._LayerNormMLP,
        grouped_linear._GroupedLinear,
    )
    classes = te.Linear, te.LayerNormLinear, te.LayerNormMLP, te.GroupedLinear
    owners = linear, layernorm_linear, layernorm_mlp, grouped_linear, cpp_extensions, *classes, *functions
    return [{name: id(value) for name, value in vars(owner).items() if not name.startswith("__")} for owner in owners]


def needs(layer, option):
    if option not in inspect.signature(layer.__init__).parameters:
        pytest.skip(f"this release of Transformer Engine has no {option}")


def rounded(x, format, dtype, extent=None):
    """`x` quantized by the plain definition, with a straight-through gradient."""
    if format is None:
        return x
    exact = x.detach().to(dtype)
    return (
        x
        + (reference.fake_quantize(exact, format, reference.measure(exact) if extent is None else extent) - x).detach()
    )


class Case:
    """A layer with random parameters, its input, and float64 copies of both."""

    def __init__(
        self, kind, dtype=torch.float32, *, splits=(20, 0, 28), fused=False, shape=(OUTPUTS, INPUTS), **options
    ):
        self.outputs, self.inputs = shape
        self.kind, self.dtype, self.fused = kind, dtype, fused
        self.splits = list(splits) if kind == "grouped" else None
        options |= {"params_dtype": dtype, "fuse_wgrad_accumulation": fused}
        if kind == "grouped":
            self.module = te.GroupedLinear(len(splits), self.inputs, self.outputs, **options)
        else:
            self.module = {"linear": te.Linear, "norm": te.LayerNormLinear}[kind](self.inputs, self.outputs, **options)
        self.parameters = dict(self.module.named_parameters())
        for index, (name, parameter) in enumerate(self.parameters.items()):
            parameter.data.normal_(std=0.1 * (1 + index % 3))
            if fused and name.startswith("weight"):
                parameter.main_grad = torch.ones(parameter.shape, device=DEVICE)
        shape = (sum(splits), self.inputs) if self.splits else (TOKENS // 2, 2, self.inputs)
        self.x = torch.randn(shape, device=DEVICE).to(dtype).requires_grad_()
        self.dy = torch.randn(*shape[:-1], self.outputs, device=DEVICE).to(dtype)
        self.recipe, self.input_extent = None, None

    def __call__(self, x=None, **kwargs):
        return self.module(self.x if x is None else x, *([self.splits] if self.splits else []), **kwargs)

    def quantize(self, recipe):
        """Calibrate on other data than the layer is then run on, so that some of its input saturates."""
        self.recipe = tq.Recipe.of(recipe)
        calibration = (torch.randn_like(self.x) * 0.7).clamp(-2, 2)
        tq.quantize(self.module, self.recipe, lambda _: self(calibration))
        if self.recipe.inputs and self.recipe.inputs.calibrated:
            self.input_extent = reference.measure(self.gemm_input(calibration, grad=False).cpu())
        return self

    def gemm_input(self, x, grad):
        """A code can hinge on the last bit of the norm's output, so that is taken from an unpatched TE layer."""
        if self.kind != "norm":
            return x.detach()
        options = {name: getattr(self.module, name) for name in ("normalization", "zero_centered_gamma")}
        twin = te.LayerNormLinear(
            self.inputs, self.outputs, params_dtype=self.dtype, return_layernorm_output=True, **options
        )
        for name, parameter in twin.named_parameters():
            if name.startswith("layer_norm"):
                parameter.data.copy_(self.parameters[name])
        with torch.set_grad_enabled(grad):
            return twin(x)[1].detach().view(x.shape)

    def expected(self, quantized=True):
        """The output, and the gradients by name."""
        tensors = {
            name: p.detach().cpu().double().requires_grad_() for name, p in (self.parameters | {"x": self.x}).items()
        }
        formats = self.recipe if quantized else tq.Rule("none")
        x = tensors["x"]
        if self.kind == "norm":
            gain = tensors["layer_norm_weight"] + self.module.zero_centered_gamma
            if self.module.normalization == "RMSNorm":
                x = functional.rms_norm(x, [self.inputs], gain, 1e-5)
            else:
                x = functional.layer_norm(x, [self.inputs], gain, tensors["layer_norm_bias"], 1e-5)
            actual = self.gemm_input(self.x, grad=True).cpu()
            assert relative_error(actual, x) < TOLERANCE[self.dtype]
            x = x + (actual - x).detach()
        x = rounded(x, formats.inputs, self.dtype, self.input_extent) if x.numel() else x

        def linear(x, suffix):
            bias = tensors.get(f"bias{suffix}") if self.module.apply_bias else None
            return functional.linear(x, rounded(tensors[f"weight{suffix}"], formats.weights, self.dtype), bias)

        y = (
            torch.cat([linear(part, i) for i, part in enumerate(x.split(self.splits))])
            if self.splits
            else linear(x, "")
        )
        y.backward(self.dy.cpu().double())
        return y, {name: tensor.grad for name, tensor in tensors.items()}

    def gradients(self):
        tensors = self.parameters | {"x": self.x}
        return {
            name: t.main_grad - 1 if hasattr(t, "main_grad") else t.grad
            for name, t in tensors.items()
            if t.requires_grad
        }

    def check(self, y, passes=1, quantized=True):
        """`y` is the output, and backward has run `passes` times."""
        expected, gradients = self.expected(quantized)
        errors = {"y": relative_error(y, expected)}
        for name, gradient in self.gradients().items():
            if gradients[name] is not None:
                errors[name] = relative_error(gradient, passes * gradients[name])
        assert all(error < TOLERANCE[self.dtype] for error in errors.values()), errors

    def run_and_check(self, quantized=True):
        y = self()
        y.backward(self.dy.clone())
        self.check(y, quantized=quantized)
        return y
