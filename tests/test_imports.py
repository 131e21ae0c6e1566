"""The import order, where private torch APIs live, and what importing does."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fp8pass

PACKAGE = Path(fp8pass.__file__).parent
FILES = {str(path.relative_to(PACKAGE)): path for path in sorted(PACKAGE.rglob("*.py"))}
ORDER = """
_version _torch formats recipes report progress embedding cuda_graphs kernels ops layers cost passes tracking
generation backend conversion compiling exported ptq frozen huggingface merging distributed checkpoint diagnosis
__init__ demo cli __main__
"""


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_layer_imports_only_those_before_it():
    rank = {name: index for index, name in enumerate(ORDER.split())}
    for name, path in FILES.items():
        for module in imported(path):
            top, layer, *_ = [*module.split("."), "__init__"]
            assert top not in ("tests", "bench"), name
            if top == "fp8pass":
                assert rank.get(layer, rank["__init__"]) <= rank[name.split("/")[0].removesuffix(".py")], (name, module)


def test_private_torch_apis_stay_in_one_package():
    private = re.compile(r"\b(torch|aten)(\.\w+)*\._[a-zA-Z]")
    users = {
        name
        for name, path in FILES.items()
        if any(
            private.search(text)
            for text in [
                *imported(path),
                *(ast.unparse(n) for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Attribute)),
            ]
        )
    }
    assert users and all(name.startswith("_torch/") for name in users), users


SCRIPT = """
import os, sys, torch
if sys.argv[1] == "without triton":
    sys.modules["triton"] = None
from torch._inductor import config
from torch._dynamo import config as dynamo_config
def state():
    settings = config.get_config_copy(), dynamo_config.get_config_copy()
    return settings, dict(os.environ), torch.get_float32_matmul_precision()
before = state()
import fp8pass
fp8pass.fp8_backend()
assert state() == before and not torch.cuda.is_initialized()
layer, x = torch.nn.Linear(32, 32), torch.randn(4, 32)
assert not torch.equal(layer(x), fp8pass.convert_linears_to_fp8(layer)(x))
"""


@pytest.mark.parametrize("case", ["as installed", "without triton"])
def test_importing_changes_no_setting_and_needs_no_gpu(case):
    done = subprocess.run([sys.executable, "-c", SCRIPT, case], cwd=PACKAGE.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
