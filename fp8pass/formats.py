"""The parts of a recipe: a number format, how one operand is cast to it, and the two casts of a matmul."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import torch

_DTYPES = {(4, 3): torch.float8_e4m3fn, (5, 2): torch.float8_e5m2, (0, 7): torch.int8, (0, 3): torch.uint8}
PER_ROW, PER_COLUMN, PER_TENSOR = (1, None), (None, 1), (None, None)
BLOCK = 128  # the only block that FP8 tensor cores have a kernel for
ALIGNMENT = 16  # an FP8 matmul takes widths that are multiples of this

Kernel = Literal["fp8", "fp8_block", "int8"]
Levels = Literal["symmetric", "tight", "asymmetric", "zero_point", "nf4"]
Columns = Literal["plain", "balanced", "rotated", "reordered"]


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def require(owner: str, name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{owner}.{name} must be a {kind.__name__}, not {value!r}")


@dataclass(frozen=True)
class Format:
    """A signed format, by the widths of its other fields. With no exponent it is an integer."""

    exponent_bits: int
    mantissa_bits: int

    def __post_init__(self) -> None:
        bits = (self.exponent_bits, self.mantissa_bits)
        if not all(isinstance(count, int) for count in bits) or not (0 <= bits[0] <= 7 and 0 <= bits[1] <= 15):
            raise ValueError(f"unsupported format e{bits[0]}m{bits[1]}; use 0 to 7 exponent and 0 to 15 mantissa bits")
        if not any(bits):
            raise ValueError("unsupported format e0m0, which holds only zero; give it a bit of either kind")

    def __str__(self) -> str:
        return f"int{self.mantissa_bits + 1}" if self.is_integer else f"e{self.exponent_bits}m{self.mantissa_bits}"

    @property
    def is_integer(self) -> bool:
        return self.exponent_bits == 0

    @property
    def is_fp8(self) -> bool:
        return self.storable and not self.is_integer

    @property
    def storable(self) -> bool:
        """Whether tensors can be stored in this format. Any other can only be simulated."""
        return (self.exponent_bits, self.mantissa_bits) in _DTYPES

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that holds it. A uint8 holds two INT4 values, each plus 8, the even column in the low half."""
        return _DTYPES[self.exponent_bits, self.mantissa_bits]

    @property
    def bias(self) -> int:
        return 2 ** (self.exponent_bits - 1) - 1

    @property
    def largest(self) -> float:
        """The largest finite value. Only the two FP8 formats spend codes on NaN or inf."""
        if self.is_integer:
            return 2.0**self.mantissa_bits - 1
        if self.is_fp8:
            return torch.finfo(self.dtype).max
        return (2 - 2.0**-self.mantissa_bits) * 2.0 ** (self.bias + 1)


E4M3, E5M2, E2M1, E3M0 = Format(4, 3), Format(5, 2), Format(2, 1), Format(3, 0)
INT8, INT4 = Format(0, 7), Format(0, 3)


@dataclass(frozen=True)
class Cast:
    """One operand's format, and the block of values that share a scale (None spans the axis).

    A row is a token of an activation or gradient, and an output channel of a weight.

    Args:
        scaling: "dynamic" takes the scale from the values, "static" from calibration, and "unit" makes it 1.
        exact_scale: Map the largest magnitude onto the format's. Otherwise a float format's scale is a power of two.
        levels: For integers. "symmetric" puts the largest magnitude on the last level, and "tight" half a step past
            it. "asymmetric" spreads the levels from the block's least value to its greatest, with an offset.
            "zero_point" does so with an offset that is a whole number of steps, as other libraries' files have.
            "nf4" gives INT4's sixteen codes the uneven values of bitsandbytes' NormalFloat.
        flattened: Blocks are runs of the flattened tensor, as long as a row rounded up to a power of two from 64
            to 4096. For simulation only.
        columns: What is done to a frozen weight's columns before it is rounded, and undone on the layer's input.
            "balanced" divides each by a factor, which evens out their sizes. "rotated" then also mixes runs of them
            by a Hadamard matrix. "reordered" permutes them, as GPTQ's files may.
    """

    format: Format
    block: tuple[int | None, int | None] = PER_ROW
    scaling: Literal["dynamic", "static", "unit"] = "dynamic"
    exact_scale: bool = False
    levels: Levels = "symmetric"
    flattened: bool = False
    columns: Columns = "plain"

    def __post_init__(self) -> None:
        require("Cast", "format", self.format, Format)
        pair = isinstance(self.block, tuple) and len(self.block) == 2
        if not pair or not all(size is None or (isinstance(size, int) and size > 0) for size in self.block):
            raise ValueError(f"unsupported block {self.block!r}; give (rows, columns), each positive or None for all")
        if self.flattened and self.block != PER_ROW:
            raise ValueError(f"flattened=True chooses the blocks itself; leave block at {PER_ROW}, not {self.block}")
        if self.scaling not in ("dynamic", "static", "unit"):
            raise ValueError(f"unsupported scaling {self.scaling!r}; use 'dynamic', 'static' or 'unit'")
        if self.scaling != "dynamic" and (self.block != PER_TENSOR or not self.format.is_fp8):
            raise ValueError(f"scaling={self.scaling!r} is one FP8 scale; use E4M3 or E5M2 with block={PER_TENSOR}")
        if self.levels not in (get_args(Levels) if self.format.is_integer else ("symmetric",)):
            raise ValueError(
                f"unsupported levels {self.levels!r} for {self.format}; "
                "use 'symmetric', or for an integer format 'tight', 'asymmetric' or 'zero_point'"
            )
        if self.levels == "nf4" and self.format != INT4:
            raise ValueError(f"levels='nf4' has sixteen values, so its format must be INT4, not {self.format}")
        if self.columns not in get_args(Columns):
            raise ValueError(f"unsupported columns {self.columns!r}; use 'plain', 'balanced', 'rotated' or 'reordered'")

    @property
    def has_offset(self) -> bool:
        return self.levels in ("asymmetric", "zero_point")

    @property
    def blocks_in_words(self) -> str:
        return f"blocks of {self.block}" + f" with {self.columns} columns" * (self.columns != "plain")

    @property
    def per_row(self) -> bool:
        return self.block == PER_ROW

    @property
    def grouped(self) -> bool:
        """Whether the scale changes along a row."""
        return self.block[1] is not None

    @property
    def power_of_two(self) -> bool:
        return not (self.exact_scale or self.format.is_integer)

    @property
    def scale_dtype(self) -> torch.dtype:
        """The dtype of the scales and offsets.

        In fp32, those of groups of 32 would add half to an int4 weight. Other libraries' levels need it to be exact.
        """
        narrow = self.format.is_integer and None not in self.block and self.levels not in ("zero_point", "nf4")
        return torch.bfloat16 if narrow else torch.float32

    def transposed(self) -> Cast:
        return self if self.flattened else replace(self, block=self.block[::-1])

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Cast:
        return cls(**{**fields, "format": Format(**fields["format"]), "block": tuple(fields["block"])})


@dataclass(frozen=True)
class Matmul:
    """The casts of a matmul's operands. With no `lhs`, only the weight is quantized.

    Args:
        fast_accumulation: FP8 tensor cores may keep their short accumulator.
        outlier_threshold: Input columns that hold a magnitude of at least this are multiplied unquantized.
        fixed_outliers: Calibration chooses those columns once.
        simulated: Round both operands to their formats, and multiply them in the model's precision.
    """

    lhs: Cast | None
    rhs: Cast
    fast_accumulation: bool = False
    outlier_threshold: float | None = None
    fixed_outliers: bool = False
    simulated: bool = False

    def __post_init__(self) -> None:
        if self.lhs is not None:
            require("Matmul", "lhs", self.lhs, Cast)
        require("Matmul", "rhs", self.rhs, Cast)
        for cast in self.casts:
            if not self.simulated and (cast.flattened or not cast.format.storable):
                what = "flattened blocks" if cast.flattened else cast.format
                raise ValueError(f"no kernel takes {what}; pass simulated=True, or use E4M3, E5M2, INT8 or INT4")
        if self.lhs is not None and (self.lhs.columns != "plain" or self.lhs.levels == "nf4"):
            raise ValueError("columns= and levels='nf4' are for the weight; set them in Matmul.rhs, not in Matmul.lhs")
        if self.rhs.scaling == "static":
            raise ValueError("Matmul.rhs cannot have scaling='static', which is for inputs; use 'dynamic'")
        threshold = self.outlier_threshold
        if threshold is not None or self.fixed_outliers:
            if not isinstance(threshold, int | float) or not threshold > 0:
                raise ValueError(f"outlier_threshold must be a positive number, not {threshold!r}; 6.0 is usual")
            if self.kernel != "int8" or self.rhs.format != INT8:
                raise ValueError("outlier_threshold needs INT8 on both sides, per row or tensor; see 'llm_int8'")

    @property
    def casts(self) -> list[Cast]:
        return [cast for cast in (self.lhs, self.rhs) if cast is not None]

    @property
    def calibrated(self) -> bool:
        return self.fixed_outliers or (self.lhs is not None and self.lhs.scaling == "static")

    @property
    def kernel(self) -> Kernel | None:
        """The kind of kernel that multiplies the operands undequantized, if the matmul sums along the rows of both."""
        lhs, rhs = self.lhs, self.rhs
        if lhs is None or self.simulated or lhs.has_offset or rhs.has_offset or rhs.levels == "nf4":
            return None
        coarse = {lhs.block, rhs.block} <= {PER_ROW, PER_TENSOR}
        if lhs.format.is_integer and rhs.format.is_integer:
            return "int8" if coarse else None
        if not (lhs.format.is_fp8 and rhs.format.is_fp8):
            return None
        if coarse:
            return (
                "fp8" if rhs.format == E4M3 or (lhs.format == E4M3 and lhs.block == rhs.block == PER_TENSOR) else None
            )
        blocks = lhs.block == (1, BLOCK) and rhs.block in ((1, BLOCK), (BLOCK, BLOCK))
        return "fp8_block" if blocks and lhs.format == rhs.format == E4M3 else None

    def transposed(self, lhs: bool) -> Matmul:
        """The same casts for a transposed rhs, and perhaps lhs."""
        first = self.lhs.transposed() if lhs and self.lhs else self.lhs
        return replace(self, lhs=first, rhs=self.rhs.transposed())

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Matmul:
        return cls(**{**fields, **{side: fields[side] and Cast.from_dict(fields[side]) for side in ("lhs", "rhs")}})
