"""Row-wise FP8 training for unmodified PyTorch models, as a torch.compile backend."""

from fp8pass._version import __version__
from fp8pass.backend import Fp8Backend, fp8_backend
from fp8pass.compiling import compile_
from fp8pass.conversion import convert_linears_to_fp8, reset_compile_caches
from fp8pass.exported import rewrite
from fp8pass.recipes import E4M3, E5M2, Cast, Format, Matmul, Recipe
from fp8pass.report import Decision, Fp8Warning, Report

__all__ = [
    "E4M3",
    "E5M2",
    "Cast",
    "Decision",
    "Format",
    "Fp8Backend",
    "Fp8Warning",
    "Matmul",
    "Recipe",
    "Report",
    "__version__",
    "compile_",
    "convert_linears_to_fp8",
    "fp8_backend",
    "reset_compile_caches",
    "rewrite",
]
