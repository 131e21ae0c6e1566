"""Inputs and comparisons that the kernel tests share."""

import torch
from hypothesis import strategies as st

from fp8pass import formats
from fp8pass.frozen.weights import freeze
from fp8pass.kernels.codegen.program import Output, Program, Step
from fp8pass.kernels.matmul import packed
from fp8pass.recipes import Recipe

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
F32, BF16 = torch.float32, torch.bfloat16
LAYOUTS = {
    "contiguous": lambda x: x,
    "columns of a wider matrix": lambda x: torch.cat([x[:, :3], x, x], 1)[:, min(3, x.shape[1]) :][:, : x.shape[1]],
    "transposed": lambda x: x.t().contiguous().t(),
    "one row repeated": lambda x: x[:1].expand_as(x),
    "one value repeated": lambda x: x[:1, :1].expand_as(x),
}


@st.composite
def matrices(draw, widths=(1, 7, 16, 100, 768, 2049)):
    """A function of the device that makes a matrix of any shape, layout, dtype and magnitude."""
    rows, width = draw(st.sampled_from([1, 2, 15, 16, 33, 130])), draw(st.sampled_from(widths))
    dtype = draw(st.sampled_from([BF16, torch.float16, F32]))
    exponent = draw(st.integers(-20, 10) if dtype == torch.float16 else st.integers(-130, 120))
    layout, seed = LAYOUTS[draw(st.sampled_from(sorted(LAYOUTS)))], draw(st.integers(0, 99))
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, width, generator=generator) * 2.0 ** (
        exponent + torch.randint(-4, 3, (rows, 1), generator=generator)
    )
    return lambda device: layout(x.to(device, dtype))


def assert_same_bits(got, want):
    """NaN's sign and payload aside."""
    for a, b in zip(got, want, strict=True):
        assert (a.dtype, a.shape, a.is_contiguous()) == (b.dtype, b.shape, True)
        nan = b.float().isnan()
        assert torch.equal(a.float().isnan(), nan)
        integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[a.dtype.itemsize]
        assert torch.equal(a.view(integers)[~nan], b.view(integers)[~nan])


def gated(width):
    """dg, du = backward of silu(g) * u side by side, and the product cast with a row factor."""
    steps = [Step("input", (), width, BF16)] * 3 + [Step("input", (), 1, F32)]
    steps += [
        Step("sigmoid", (1,), width, F32),
        Step("mul", (1, 4), width, BF16),
        Step("mul", (0, 2), width, BF16),
        Step("mul", (6, 4), width, BF16),
        Step("mul", (0, 5), width, BF16),
        Step("mul", (5, 2), width, BF16),
        Step("mul", (9, 3), width, F32),
    ]
    return Program(tuple(steps), (Output("quantize", (7, 8), E4M3), Output("store", (10,), E4M3))), [
        (width, BF16)
    ] * 3 + [(1, F32)]


def modulated_norm(width):
    """A residual add, an RMS norm with a weight, and a per-sample shift; it stores the sum and adds up columns."""
    steps = (
        Step("input", (), width, BF16),
        Step("input", (), width, BF16),
        Step("tile", (), width, BF16),
        Step("repeat", (), width, BF16),
        Step("add", (0, 1), width, BF16),
        Step("square", (4,), width, F32),
        Step("sum", (5,), 1, F32),
        Step("constant", (), 1, F32, width),
        Step("div", (6, 7), 1, F32),
        Step("rsqrt", (8,), 1, F32),
        Step("mul", (4, 9), width, F32),
        Step("mul", (10, 2), width, F32),
        Step("add", (11, 3), width, BF16),
    )
    outputs = (
        Output("quantize", (12,), E4M3),
        Output("store", (4,), BF16),
        Output("store", (9,), F32),
        Output("column_sum", (10,), F32),
    )
    return Program(steps, outputs), [(width, BF16)] * 4


def inputs_for(case, device, samples=3, length=7):
    program, specs = case
    leading = {"input": (samples, length), "tile": (), "repeat": (samples, 1)}
    return [
        torch.randn(*leading[load], width, device=device).to(dtype)
        for load, (width, dtype) in zip(program.loads(), specs, strict=True)
    ]


WEIGHT_CASTS = {
    "e4m3 rows": formats.Cast(formats.E4M3),
    "e5m2 tensor": formats.Cast(formats.E5M2, (None, None)),
    "e4m3 squares": formats.Cast(formats.E4M3, (128, 128)),
    "int8 rows": formats.Cast(formats.INT8),
    "int8 groups": formats.Cast(formats.INT8, (1, 512)),
    "int4 groups": formats.Cast(formats.INT4, (1, 32), levels="asymmetric"),
    "int4 rows": formats.Cast(formats.INT4, levels="asymmetric"),
}


def stored_weight(cast, outputs, width, device):
    matrix = torch.randn(outputs, width) * torch.rand(outputs, 1) * torch.linspace(0.1, 2, width)
    tensors = freeze(matrix, Recipe(formats.Matmul(None, cast))).to(device).tensors
    data = tensors["data"].view(torch.uint8) if cast.format.is_fp8 else tensors["data"]
    block = [size or 0 for size in cast.block]
    return packed.PackedWeight(data, tensors["scale"], tensors.get("offset"), str(cast.format), block)


def int8_input(rows, width, device):
    return torch.randint(-127, 128, (rows, width), dtype=torch.int8, device=device), torch.rand(rows, 1, device=device)


def outliers_of(rows, width, count, device):
    columns = torch.cat([torch.randperm(width)[:count], torch.full((width - count,), width)]).int()
    return [t.to(device) for t in ((torch.randn(rows, width) * 50).half(), columns, torch.tensor([count]).int())]
