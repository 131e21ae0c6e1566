"""Inductor learns of our ops on every route."""

import io

import pytest
import torch
from torch import nn
from torch._inductor import lowering
from torch._inductor.codegen.common import custom_backend_passes, init_backend_registration
from torch._inductor.custom_graph_pass import CustomGraphModulePass

import fp8pass
from fp8pass._torch import NEWEST_TESTED
from fp8pass.cli import main
from fp8pass.ops import library
from tests.frozen.test_plain_compile import mlp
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


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_torch_newer_than_the_tested_ones_gets_a_warning(monkeypatch, capsys, ahead):
    version = f"{NEWEST_TESTED[0]}.{NEWEST_TESTED[1] + ahead}.1+cu130"
    monkeypatch.setattr(torch, "__version__", version)
    with fp8_warnings() as messages:
        library._first_use_of_inductor.__wrapped__()
    assert len(messages) == ahead and all(version in message for message in messages)
    assert main(["doctor"]) == 0 and ("tested up to" in capsys.readouterr().out) == bool(ahead)


@torch.no_grad()
def test_frozen_layers_are_fused_beside_another_librarys_passes(fake_cuda, monkeypatch):
    class Theirs(CustomGraphModulePass):
        def __call__(self, gm):
            seen.append("device")

        def uuid(self):
            return "theirs"

    seen, fake_cuda.build = [], False
    init_backend_registration()
    monkeypatch.setitem(custom_backend_passes, "cuda", Theirs())
    model, x = mlp()
    options = {"post_grad_custom_post_pass": lambda graph: seen.append("custom")}
    torch.compile(model, backend=fake_cuda.inductor, fullgraph=True, options=options)(x)
    assert fake_cuda.launches("forward") == {"quantize_norm": 1, "quantize_pointwise": 1, "packed_matmul": 2}
    assert seen[:2] == ["custom", "device"]
