"""The head's kernels compile without a GPU, and stay clear of a fault in ptxas."""

import re

import pytest
import torch

from fp8pass.kernels.cross_entropy import GRADIENT_DTYPE, STATISTICS, Loss, cast_softmax, softmax_statistics
from tests.kernels.test_builds import AheadOfTime


@pytest.mark.parametrize(("capability", "loss"), [(90, Loss(304)), (89, Loss(301, 0, 0.1, 2.0, 3.0))])
def test_each_fp8_conversion_has_one_reader(capability, loss):
    """ptxas gives a second reader an undefined register."""
    logits, target, runtime = torch.zeros(1, 304).bfloat16(), torch.zeros(1, dtype=torch.long), AheadOfTime(capability)
    statistics, data = torch.zeros(1, STATISTICS), torch.zeros(304, 304).to(GRADIENT_DTYPE)
    for metrics in (False, True):
        softmax_statistics(logits, target, statistics, loss, runtime, metrics=metrics)
    cast_softmax(logits, target, statistics, data, data, loss, runtime)
    ptx = runtime.compiled.asm["ptx"]
    converted = re.findall(r"e5m2x2\.f\w+\s+(%rs\d+)", ptx)
    assert converted and all(len(re.findall(rf"{register}\b", ptx)) == 2 for register in converted)
    assert "st.global.v4.b32" in ptx and "st.global.b8" not in ptx
