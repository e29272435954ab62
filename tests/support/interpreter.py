"""Triton's interpreter differs from a GPU in six operations that the kernels rely on, and does needless work."""

from dataclasses import replace
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

_cast, _dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
_splat, _atomic = InterpreterBuilder.create_splat, InterpreterBuilder.create_atomic_rmw
_launch, _patch_language = GridExecutor.__call__, interpreter._patch_lang


def _fused_multiply_add(self, x, y, z):
    """The interpreter rounds the product."""
    return TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)


def _rounding_cast(self, source, target):
    """The interpreter truncates to bfloat16, and mistakes its subnormals."""
    if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
        return TensorHandle(torch.from_numpy(source.data.copy()).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
    if (source.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
        return TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return _cast(self, source, target)


def _float8_cast(self, source, target, rounding):
    """The interpreter mistakes float8's subnormals and NaN."""
    if (source.dtype.scalar, target.scalar) == (tl.float8e4nv, tl.float32):
        return TensorHandle(torch.from_numpy(source.data.copy()).view(torch.float8_e4m3fn).float().numpy(), tl.float32)
    assert (source.dtype.scalar, target.scalar) == (tl.float32, tl.float8e4nv)
    codes = torch.from_numpy(source.data.copy()).to(torch.float8_e4m3fn)
    return TensorHandle(codes.view(torch.uint8).numpy(), tl.float8e4nv)


def _float_dot(self, a, b, *rest):
    """The interpreter multiplies the bit patterns of bfloat16."""
    if a.dtype.scalar == tl.float8e4nv:
        return _dot(self, _float8_cast(self, a, tl.float32, None), _float8_cast(self, b, tl.float32, None), *rest)
    return _dot(self, _rounding_cast(self, a, tl.float32), _rounding_cast(self, b, tl.float32), *rest)


def _mask_splat(self, type_, scalar):
    """The interpreter gives a comparison the type of its operands."""
    return _splat(self, type_, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)


def _float_exchange(self, operation, pointers, values, *rest):
    """The interpreter exchanges only integers."""
    if operation.name != "XCHG":
        return _atomic(self, operation, pointers, values, *rest)
    old = _atomic(self, operation, pointers, TensorHandle(values.data.view(np.int32), tl.int32), *rest)
    return TensorHandle(old.data.view(values.data.dtype), values.dtype)


def behave_as_a_gpu(monkeypatch):
    monkeypatch.setattr(InterpreterBuilder, "create_fma", _fused_multiply_add)
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", _rounding_cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", _float_dot)
    monkeypatch.setattr(InterpreterBuilder, "create_fp_to_fp", _float8_cast)
    monkeypatch.setattr(InterpreterBuilder, "create_splat", _mask_splat)
    monkeypatch.setattr(InterpreterBuilder, "create_atomic_rmw", _float_exchange)


def _launch_patching_once(self, *args, **kwargs):
    """The interpreter patches `triton.language` at each call of a device function, though it stays patched."""
    scopes = {}

    def patch_language(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = _patch_language(function)
        return scopes[function.__module__]

    with mock.patch.object(interpreter, "_patch_lang", patch_language):
        return _launch(self, *args, **kwargs)


def skip_needless_work(monkeypatch):
    """The interpreter looks for overflow in each integer operation, and drops the result unless `debug` is set."""
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))
    monkeypatch.setattr(GridExecutor, "__call__", _launch_patching_once)
