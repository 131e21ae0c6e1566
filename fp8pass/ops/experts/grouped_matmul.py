"""The primitives of a mixture of experts as torch ops: a scaled grouped matmul, and the kernels that prepare for it."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from fp8pass._torch.tensors import scaled_grouped_mm
from fp8pass.kernels import expert_wgrad
from fp8pass.ops.library import LIBRARY, define

MOST_EXPERTS = 1023  # torch's kernel sets each group up in one thread of a block


def _empty(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, offsets: Tensor, fast: bool) -> Tensor:
    shape = (a.shape[0], b.shape[1]) if b.dim() == 3 else (offsets.shape[0], a.shape[0], b.shape[0])
    return a.new_empty(shape, dtype=torch.bfloat16)


def grouped_matmul_reference(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, offsets: Tensor, fast: bool
) -> Tensor:
    result = _empty(a, b, a_scale, b_scale, offsets, fast).zero_()
    with torch.autocast(a.device.type, enabled=False):
        for expert, (start, end) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
            if b.dim() == 3:
                result[start:end] = a[start:end].float() @ b[expert].float().t() * a_scale[start:end] * b_scale[expert]
            else:
                product = a[:, start:end].float() @ b[:, start:end].float().t()
                result[expert] = product * a_scale[expert, :, None] * b_scale[expert]
    return result


def grouped_matmul(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, offsets: Tensor, fast: bool) -> Tensor:
    """`a @ b.T` for each expert, in bf16, from e4m3 operands whose last axis is contiguous.

    If b is (experts, n, k), `offsets` split the rows of a, which has a column of scales; rows past the last offset
    get arbitrary values. If b is (n, k) they split k, in multiples of 16. Other scales have a row for each expert.
    """
    if a.shape[0] == 0:
        return _empty(a, b, a_scale, b_scale, offsets, fast)
    b_scale = b_scale.contiguous() if b.dim() == 3 else b_scale.contiguous().view(-1)
    return scaled_grouped_mm(a, b.mT, a_scale.contiguous().view(-1), b_scale, offsets.contiguous(), fast)


# torch has no CPU kernel for it. As an op of our own it gives the later passes the same graph on both devices.
LIBRARY.define(
    "grouped_matmul(Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, Tensor offsets, bool fast) -> Tensor",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
LIBRARY.impl("grouped_matmul", grouped_matmul_reference, "CPU")
LIBRARY.impl("grouped_matmul", grouped_matmul, "CUDA")
torch.library.register_fake("fp8pass::grouped_matmul", _empty, lib=LIBRARY)
GROUPED_MATMUL = torch.ops.fp8pass.grouped_matmul.default


def _fake_plan(g_scale: Tensor, x_scale: Tensor, offsets: Tensor, g_width: int, x_width: int) -> list[Tensor]:
    specs = expert_wgrad.plan_specs(g_scale.shape[0], int(offsets.shape[0]), g_width, x_width)
    return [g_scale.new_empty(shape, dtype=dtype) for shape, dtype in specs]


PLAN_GROUPS = define(
    "plan_groups(Tensor g_scale, Tensor x_scale, Tensor offsets, int g_width, int x_width) -> Tensor[]",
    expert_wgrad.plan_groups_reference,
    expert_wgrad.plan_groups,
    _fake_plan,
    torch.Tag.needs_contiguous_strides,
)
TRANSPOSE_GROUPS = define(
    "transpose_groups(Tensor x, Tensor factor, Tensor spans) -> Tensor",
    expert_wgrad.transpose_groups_reference,
    expert_wgrad.transpose_groups,
    lambda x, factor, spans: x.new_empty(
        (x.shape[1], spans.shape[0] * expert_wgrad.TOKEN_BLOCK), dtype=torch.float8_e4m3fn
    ),
    torch.Tag.needs_contiguous_strides,
)
