"""An FP8 matmul that adds to its output. It is the cuBLASLt call behind `_scaled_mm`, which always passes beta = 0."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

ADDRESS_ALIGNMENT = 256  # bytes; cuBLASLt's heuristics assume it
_WORKSPACE_BYTES = 32 << 20
# From library_types.h, cublas_api.h and cublasLt.h.
_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14, torch.float8_e4m3fn: 28, torch.float8_e5m2: 29}
_COMPUTE_32F, _TRANSPOSE_A, _A_SCALE, _B_SCALE = 68, 3, 17, 18


def add_matmul_reference_(out: Tensor, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> None:
    with torch.autocast(out.device.type, enabled=False):
        out.copy_(a.float() @ b.float().t() * a_scale * b_scale + out)


@functools.cache
def _library() -> Any:
    """torch has loaded it already, so its name finds that very copy."""
    return ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise RuntimeError(f"cublasLt{name} returned the status {status}")


def add_matmul_(out: Tensor, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> None:
    """Add `a @ b.T * a_scale * b_scale` to `out`, summing in fp32.

    The matrices are contiguous, of (M, N), (M, K) and (N, K), and each scale is one fp32 value. cuBLASLt is
    column-major, so it gets the transposed problem.
    """
    with contextlib.ExitStack() as stack, torch.cuda.device(out.device):

        def create(kind: str, *arguments: Any) -> c_void_p:
            _call(f"{kind}Create", byref(handle := c_void_p()), *arguments)
            stack.callback(_call, f"{kind}Destroy", handle)
            return handle

        def matrix(x: Tensor) -> tuple[c_void_p, c_void_p]:
            height, width = map(c_int64, x.shape)
            return c_void_p(x.data_ptr()), create("MatrixLayout", _TYPES[x.dtype], width, height, width)

        matmul = create("MatmulDesc", _COMPUTE_32F, _TYPES[torch.float32])
        scales = {_A_SCALE: c_void_p(b_scale.data_ptr()), _B_SCALE: c_void_p(a_scale.data_ptr())}
        for key, value in {_TRANSPOSE_A: c_int32(1), **scales}.items():
            _call("MatmulDescSetAttribute", matmul, key, byref(value), c_size_t(ctypes.sizeof(value)))
        one, result, workspace = byref(c_float(1)), matrix(out), out.new_empty(_WORKSPACE_BYTES, dtype=torch.uint8)
        _call(
            "Matmul",
            c_void_p(torch.cuda.current_blas_handle()),
            matmul,
            *(one, *matrix(b), *matrix(a), one, *result, *result),
            None,  # the library chooses the kernel
            c_void_p(workspace.data_ptr()),
            c_size_t(_WORKSPACE_BYTES),
            c_void_p(torch.cuda.current_stream().cuda_stream),
        )
