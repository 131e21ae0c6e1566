"""Inductor learns of our ops on every route, and its caches learn of our version."""

import io

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import lowering
from torch._inductor.codegen.common import custom_backend_passes

import fp8pass
from fp8pass._torch import NEWEST_TESTED, inductor
from fp8pass.cli import main
from fp8pass.ops import library
from tests.harness import fp8_warnings


def test_a_saved_rewritten_program_launches_our_kernels(fake_cuda, monkeypatch):
    layer, x = nn.Sequential(nn.Linear(64, 64)).bfloat16(), torch.randn(48, 64, dtype=torch.bfloat16)
    rewritten, file = fp8pass.rewrite(torch.export.export(layer, (x,)).module(), "", when="always"), io.BytesIO()
    torch.export.save(torch.export.export(rewritten, (x,)), file)
    for op in library._LAUNCHERS:  # as in a process that has only imported fp8pass
        lowering.lowerings.pop(op, None)
    monkeypatch.setattr(library, "_UNREGISTERED", list(library._LAUNCHERS))
    with torch.no_grad():
        torch.compile(torch.export.load(file).module(), backend=fake_cuda.inductor)(x)
    assert fake_cuda.launches("forward") and not fake_cuda.python_calls("forward")


def test_an_op_that_is_defined_late_is_not_left_out():
    library.register_with_inductor()
    op = library.define("test_late(Tensor x) -> Tensor", torch.clone, torch.clone, torch.empty_like)
    torch.compile(op, backend="eager")(torch.ones(2))
    assert op in lowering.lowerings


def test_code_cached_by_another_version_is_not_served(monkeypatch, tmp_path):
    library.register_with_inductor()
    assert custom_backend_passes["fp8pass"].uuid() == library.source_hash()
    monkeypatch.setitem(custom_backend_passes, "fp8pass", None)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def hits(version):
        inductor.add_to_cache_keys(version)
        torch.compiler.reset()
        counters.clear()
        torch.compile(lambda x: x @ x)(torch.ones(8, 8))
        return counters["inductor"]["fxgraph_cache_hit"], counters["aot_autograd"]["autograd_cache_hit"]

    assert [hits("old"), hits("old"), hits("new")] == [(0, 0), (1, 1), (0, 0)]


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_torch_newer_than_the_tested_ones_gets_a_warning(monkeypatch, capsys, ahead):
    version = f"{NEWEST_TESTED[0]}.{NEWEST_TESTED[1] + ahead}.1+cu130"
    monkeypatch.setattr(torch, "__version__", version)
    with fp8_warnings() as messages:
        library._first_use_of_inductor.__wrapped__()
    assert len(messages) == ahead and all(version in message for message in messages)
    assert main(["doctor"]) == 0 and ("tested up to" in capsys.readouterr().out) == bool(ahead)
