"""Plain PyTorch in place of Transformer Engine's compiled extension, so that its Python code runs on a CPU.

Only the GEMMs, the norms, three activations and the optimizer's kernels exist. Calling anything else raises.
"""

import enum
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import re
import sys
import types
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch.nn import functional

from te_quant.megatron import cpu_mode

DTYPES = {
    "kByte": torch.uint8,
    "kInt32": torch.int32,
    "kFloat32": torch.float32,
    "kFloat16": torch.float16,
    "kBFloat16": torch.bfloat16,
    **dict.fromkeys(("kFloat8E4M3", "kFloat8E5M2", "kFloat8E8M0", "kFloat4E2M1", "kFloat8UE5M3")),
}


class Absent(type):
    """Serves as an annotation, a base class or an enum, and raises when called."""

    def __getattr__(cls, name):
        if name == "__members__":
            return [key for key in vars(cls) if not key.startswith("_")]
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, len(vars(cls)))
        return getattr(cls, name)

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"{cls.__name__} has no stand-in")


def gemm(a, transpose_a, b, transpose_b, out, dtype, bias, grad, accumulate):
    """cuBLAS is column-major, so this is op(b) @ op(a). Returns it and the bias gradient."""
    assert a.dtype == b.dtype, (a.dtype, b.dtype)
    left, right = b.flatten(0, -2).float(), a.flatten(0, -2).float()
    with torch.autocast("cpu", enabled=False):
        y = (left.T if transpose_b else left) @ (right.T if transpose_a else right)
    has_bias = bias is not None and bias.numel() > 0
    if has_bias and not grad:
        y += bias
    if out is None:
        out = torch.empty(y.shape if transpose_b else (*b.shape[:-1], y.shape[-1]), dtype=dtype)
    out.data.copy_(y.view(out.shape) + out if accumulate else y.view(out.shape))
    return out, left.sum(0).to(bias.dtype) if has_bias and grad else None


ACTIVATIONS = {
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "swiglu": lambda x: functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
}


def activation_forward(name, x, *unused):
    return ACTIVATIONS[name](x.detach().float()).to(x.dtype)


@torch.enable_grad()
def activation_backward(name, dy, x, *unused):
    exact = x.detach().float().requires_grad_()
    return torch.autograd.grad(ACTIVATIONS[name](exact), exact, dy.float())[0].to(x.dtype)


def gelu_epilogue(y, gelu_input, grad):
    """Forward keeps the GELU's input, and backward multiplies by its derivative there."""
    if not grad:
        gelu_input.copy_(y)
    y.copy_(activation_backward("gelu", y, gelu_input) if grad else activation_forward("gelu", y))


def generic_gemm(a, ta, b, tb, out, quantizer, out_dtype, bias, _, gelu, kept, grad, __, size, accumulate, *___, **kw):
    assert quantizer is None
    assert kw.get("alpha", 1) == 1
    dtype = a.dtype if out_dtype is None else DTYPES[out_dtype.name]
    y, bias_grad = gemm(a, ta, b, tb, out, dtype, bias, grad, accumulate)
    if gelu:
        gelu_epilogue(y, kept := kept if grad else torch.empty_like(y), grad)
    return y, bias_grad, kept, None


def release_1_gemm(*v):
    grouped_gemm([v[0]], v[4], [v[5]], v[9], [v[10]], None, [v[14]], False, v[17], v[20])
    if v[16].numel():
        gelu_epilogue(v[10], v[16], v[17])


def grouped_tensor_gemm(a, b, out, *, layout="TN", accumulate=False, bias=None, **unused):
    """In the place of the Python function around cuBLAS's grouped GEMM, which asks the GPU for its workspace."""

    def members(x):
        if isinstance(x, list):
            return x
        if x.first_dims is None:
            return list(x.rowwise_data.view(x.num_tensors, *x.tensor_shapes[0]))
        return x.rowwise_data.view(x.logical_shape).split(x.first_dims.tolist())

    biases = [None] * b.num_tensors if bias is None else bias.rowwise_data.view(b.num_tensors, -1)
    grouped_gemm(
        members(a), layout[0] == "T", members(b), layout[1] == "T", members(out), None, biases, False, False, accumulate
    )


def copy_rows(source, target, source_splits, target_splits):
    for rows, room in zip(source.split(list(source_splits)), target.zero_().split(list(target_splits)), strict=True):
        room[: len(rows)] = rows[: len(room)]


def splits_to_offsets(splits, stride):
    return functional.pad(splits.cumsum(0), (1, 0)) * stride


def grouped_gemm(a, ta, b, tb, out, splits, bias, single_output, grad, accumulate):
    for index, part in enumerate(out[0].split(list(splits)) if single_output else out):
        _, bias_grad = gemm(a[index], ta, b[index], tb, part, None, bias[index], grad, accumulate)
        if bias_grad is not None:
            bias[index].copy_(bias_grad)
    return bias


def norm_forward(x, weight, bias, eps, out, zero_centered):
    centered = x.float()
    mean = None if bias is None else centered.mean(-1)
    centered = centered if mean is None else centered - mean[..., None]
    rsigma = (centered.square().mean(-1) + eps).rsqrt()
    y = centered * rsigma[..., None] * (weight.float() + zero_centered) + (0 if bias is None else bias)
    return y.to(x.dtype) if out is None else out.copy_(y), mean, rsigma


def norm_backward(dy, x, mean, rsigma, weight, margin, zero_centered):
    dy, rows, rsigma = dy.flatten(0, -2).float(), x.flatten(0, -2).float(), rsigma.view(-1, 1)
    normalized = (rows if mean is None else rows - mean.view(-1, 1)) * rsigma
    g = dy * (weight.float() + zero_centered)
    dx = g - normalized * (g * normalized).mean(-1, True) - (0 if mean is None else g.mean(-1, True))
    return (
        (dx * rsigma).to(x.dtype).view(x.shape),
        (dy * normalized).sum(0).to(weight.dtype),
        dy.sum(0).to(weight.dtype),
    )


def l2_norm(chunk, flag, lists, per_tensor=False):
    norms = torch.stack([tensor.float().norm() for tensor in lists[0]])
    return norms.norm().view(1), norms


@torch.no_grad()
def adam(chunk, flag, lists, lr, beta1, beta2, eps, step, decoupled, bias_correction, decay):
    assert decoupled
    assert bias_correction
    for grad, parameter, mean, square in zip(*lists, strict=True):
        mean.lerp_(grad, 1 - beta1)
        square.lerp_(grad.square(), 1 - beta2)
        parameter -= lr * (mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps) + decay * parameter)


def scale(chunk, flag, lists, factor):
    for source, target in zip(*lists, strict=True):
        target.copy_(source * factor)


def build_extension(root):
    tex = types.ModuleType("transformer_engine_torch")
    source = "".join(path.read_text() for path in (root / "pytorch").rglob("*.py"))
    vars(tex).update({name: Absent(name, (), {}) for name in re.findall(r"\btex\.(\w+)", source)})  # for `import *`

    def absent(name):
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(tex).setdefault(name, Absent(name, (), {}))

    constants = (root / "pytorch/constants.py").read_text()
    exact = "DType.__members__" in constants  # later releases assert the members
    vars(tex).update(
        __getattr__=absent,
        DType=enum.IntEnum("DType", [name for name in DTYPES if name in constants or not exact], start=0),
        get_cudnn_version=lambda: 99900,
        get_cublasLt_version=lambda: 0,
        get_num_cublas_streams=lambda: 1,
        _num_cublas_streams=1,
        generic_gemm=generic_gemm,
        te_general_grouped_gemm=lambda *v: grouped_gemm(*v[:5], v[6], v[7], v[9], v[11], v[14]),
        layernorm_fwd=lambda x, w, b, eps, out, q, dtype, margin, zc: norm_forward(x, w, b, eps, out, zc),
        rmsnorm_fwd=lambda x, w, eps, out, q, dtype, margin, zc: norm_forward(x, w, None, eps, out, zc),
        layernorm_bwd=norm_backward,
        rmsnorm_bwd=lambda dy, x, *rest: norm_backward(dy, x, None, *rest)[:2],
        **{name: partial(activation_forward, name) for name in ACTIVATIONS},
        **{f"d{name}": partial(activation_backward, name) for name in ACTIVATIONS},
        fused_multi_row_padding=copy_rows,
        fused_multi_row_unpadding=copy_rows,
        splits_to_offsets=splits_to_offsets,
        splits_to_offsets_multi=lambda v, device, strides, **kw: (v, [splits_to_offsets(v, s) for s in strides]),
        multi_tensor_adam=adam,
        multi_tensor_l2norm=l2_norm,
        multi_tensor_scale=scale,
        multi_tensor_scale_tensor=scale,
    )
    return tex


def add_release_1(tex):
    """1.x has other signatures, reaches its GEMMs as TorchScript ops, and imports parts of torch that are gone."""
    ops = torch.ops.tex_ts
    ops.te_grouped_gemm_ts = lambda *v: grouped_gemm(v[0], v[4], v[5], v[9], v[10], None, v[15], False, v[18], v[21])
    ops.te_gemm_ts = release_1_gemm
    vars(ops).update({f"{name}_ts": partial(activation_forward, name) for name in ACTIVATIONS})
    ops.layernorm_fwd_inf_ts = lambda x, w, b, eps, margin, zc: norm_forward(x, w, b, eps, None, zc)[0]
    ops.rmsnorm_fwd_inf_ts = lambda x, w, eps, margin, zc: norm_forward(x, w, None, eps, None, zc)[0]
    vars(tex).update(
        layernorm_fwd_noalloc=lambda x, w, b, out, eps, margin, zc: norm_forward(x, w, b, eps, out, zc),
        rmsnorm_fwd_noalloc=lambda x, w, out, eps, margin, zc: norm_forward(x, w, None, eps, out, zc)[::2],
        layernorm_fwd=lambda x, w, b, eps, margin, zc: norm_forward(x, w, b, eps, None, zc),
        rmsnorm_fwd=lambda x, w, eps, margin, zc: norm_forward(x, w, None, eps, None, zc)[::2],
    )
    sys.modules["transformer_engine.pytorch.te_onnx_extensions"] = mock.MagicMock()
    torch.onnx._type_utils = mock.MagicMock()


def fake_flash_attention():
    """Releases before 1.12 insist on this CUDA extension, even where they never call it."""
    for name in ("flash_attn", "flash_attn.flash_attn_interface", "flash_attn_2_cuda"):
        sys.modules[name] = mock.MagicMock(__spec__=None)
    version = importlib.metadata.version
    return mock.patch("importlib.metadata.version", lambda name: "2.0.6" if name == "flash-attn" else version(name))


def install():
    """Import the Transformer Engine that is on the path, over the stand-in."""
    if "transformer_engine_torch" in sys.modules:
        return
    cpu_mode.enable()
    # TE evaluates Tensor's annotations, where "type[Tensor]" would now find the CPU mode's method.
    torch.Tensor.__annotations__.pop("_fake_pytype", None)
    os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_TORCH_COMPILE="0")  # the first keeps it from loading its library
    package = importlib.metadata.distribution("transformer_engine")
    root = Path(package.locate_file("transformer_engine"))
    tex = sys.modules["transformer_engine_torch"] = build_extension(root)
    if package.version.startswith("1."):
        add_release_1(tex)

    # The real top-level __init__ loads the extension, and hides import errors.
    top = sys.modules["transformer_engine"] = types.ModuleType("transformer_engine")
    vars(top).update(
        __path__=[str(root)],
        __file__=str(root / "__init__.py"),
        __version__=package.version,
        __spec__=importlib.machinery.ModuleSpec("transformer_engine", None, is_package=True),
        TE_DEVICE_TYPE="cpu",
    )
    importlib.import_module("transformer_engine.common").load_framework_extension = lambda framework: None
    spec = importlib.util.find_spec("transformer_engine.pytorch")
    top.pytorch = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    source = Path(spec.origin).read_text().replace("\n_load_library()\n", "\n\n")  # how 1.x and 2.1 load it
    with fake_flash_attention() if package.version.startswith(("1.9.", "1.10.", "1.11.")) else nullcontext():
        exec(compile(source, spec.origin, "exec"), vars(top.pytorch))
    # The CPU's generator has no state that a graph could hold.
    vars(top.pytorch.module.layernorm_mlp).update(
        _get_cuda_rng_state=torch.get_rng_state, _set_cuda_rng_state=torch.set_rng_state
    )

    # Without an accelerator, torch.device(0) raises.
    top.pytorch.GroupedLinear.__init__ = cpu_mode.on_cpu(top.pytorch.GroupedLinear.__init__)
    for name, module in list(sys.modules.items()):
        if name.startswith("transformer_engine.") and "canonicalize_device" in vars(module):
            module.canonicalize_device = lambda device: torch.device("meta" if str(device) == "meta" else "cpu")
