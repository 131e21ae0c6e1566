"""Row-wise FP8 training for unmodified PyTorch models, as a torch.compile backend, and frozen weights for inference."""

from fp8pass._version import __version__
from fp8pass.backend import Fp8Backend, fp8_backend
from fp8pass.checkpoint import load_, save
from fp8pass.compiling import compile_
from fp8pass.conversion import convert_linears_to_fp8, reset_compile_caches
from fp8pass.diagnosis import explain
from fp8pass.distributed import enable_fp8_all_gather_
from fp8pass.embedding import StableEmbedding, use_32bit_optimizer_state
from fp8pass.exported import rewrite
from fp8pass.formats import E2M1, E3M0, E4M3, E5M2, INT4, INT8, Cast, Format, Matmul
from fp8pass.frozen.calibration import calibrate
from fp8pass.frozen.freezing import dequantize_, quantize_
from fp8pass.merging import merge_
from fp8pass.ops.disabling import disabled
from fp8pass.ops.head.cross_entropy import linear_cross_entropy
from fp8pass.recipes import AttentionRecipe, Recipe, get_recipe
from fp8pass.report import Decision, Finding, Fp8Warning, Report, Totals

__all__ = [
    "E2M1",
    "E3M0",
    "E4M3",
    "E5M2",
    "INT4",
    "INT8",
    "AttentionRecipe",
    "Cast",
    "Decision",
    "Finding",
    "Format",
    "Fp8Backend",
    "Fp8Warning",
    "Matmul",
    "Recipe",
    "Report",
    "StableEmbedding",
    "Totals",
    "__version__",
    "calibrate",
    "compile_",
    "convert_linears_to_fp8",
    "dequantize_",
    "disabled",
    "enable_fp8_all_gather_",
    "explain",
    "fp8_backend",
    "get_recipe",
    "linear_cross_entropy",
    "load_",
    "merge_",
    "quantize_",
    "reset_compile_caches",
    "rewrite",
    "save",
    "use_32bit_optimizer_state",
]
