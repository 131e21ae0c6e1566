"""What fp8pass changes in torch is what docs/process.md lists."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fp8pass
from fp8pass._torch import torch_release

PACKAGE = Path(fp8pass.__file__).parent


def is_ours(value):
    value = value.fget if type(value) is property else value
    if type(value) is type(is_ours):
        return value.__code__.co_filename.startswith(str(PACKAGE))
    return str(type(value).__module__).startswith("fp8pass")


def replaced_attributes():
    """Every attribute of a module or class of torch, Triton or transformers that is now code of ours."""
    for path, module in list(sys.modules.items()):
        if path.partition(".")[0] in ("torch", "triton", "transformers") and module is not None:
            classes = [value for value in vars(module).values() if issubclass(type(value), type)]
            for owner in (module, *classes):
                prefix = path.rpartition(".")[2] if owner is module else owner.__name__
                yield from (f"{prefix}.{name}" for name, value in list(vars(owner).items()) if is_ours(value))


def settings():
    from torch._inductor.codegen.common import custom_backend_passes

    found = {f"pass for {device}": repr(run) for device, run in custom_backend_passes.items() if run}
    for config in (torch._dynamo.config, torch._inductor.config, torch._functorch.config, torch.compiler.config):
        found |= {name: repr(getattr(config, name)) for name in config._config if not name.startswith("_")}
    return found


def cache_hits(function):
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    with torch.no_grad():
        torch.compile(function)(torch.ones(16, 16))
    return [counters["inductor"]["fxgraph_cache_hit"], counters["aot_autograd"]["autograd_cache_hit"]]


def story():
    def model():
        return nn.Sequential(nn.Linear(16, 16, bias=False))

    def compile_and_train():
        fp8pass.compile_(compiled := model(), filter="", when="always")
        compiled(torch.ones(16, 16)).sum().backward()

    steps = {
        "compile_": compile_and_train,
        "quantize_": lambda: fp8pass.quantize_(model(), "float8", filter=""),
        "disabled": fp8pass.disabled,
        "convert": lambda: fp8pass.convert_linears_to_fp8(model(), filter=""),
    }
    found = {"cold": cache_hits(lambda x: x @ x), "import": sorted(replaced_attributes())}
    for name, step in steps.items():
        before, patched = settings(), set(replaced_attributes())
        step()
        changed = {key for key, value in settings().items() if before.get(key) != value}
        found[name] = sorted(changed | set(replaced_attributes()) - patched)
        if name == "disabled":
            found["warm"] = cache_hits(lambda x: x @ x)
    print(json.dumps(found))


@pytest.fixture(scope="module")
def effects(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_COMPILE_CACHE_KEY_TAG", str(tmp_path_factory.mktemp("tag").stat().st_mtime_ns))
        command = [sys.executable, "-c", "from tests.test_process import story; story()"]
        done = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.skipif(torch_release() not in ((2, 11), (2, 16)), reason="the list is known for the tested releases")
def test_each_step_changes_what_the_manual_lists_and_nothing_else(effects):
    launchers = ["CachingAutotuner._build_fast_launcher", "triton_kernel_wrap.identify_accessed_tensors"]
    if torch_release() == (2, 11):
        launchers = ["AsyncCompile.wait", "StaticallyLaunchedTritonKernel.extract_type", "SubprocPool.submit"]
        launchers += ["triton_kernel_wrap.identify_mutated_tensors"]
    want = {
        "import": [],
        "compile_": sorted(["FxGraphHashDetails.__init__", *launchers]),
        "quantize_": ["compile_fx.post_grad_passes", "nontraceable_tensor_subclasses"],
        "disabled": ["BackwardCFunction.__init__", "_CheckpointFrame.recompute_fn"],
        "convert": ["bundle_triton_into_fx_graph_cache", "triton.multi_kernel"],
    }
    assert {step: effects[step] for step in want} == want
    page = (PACKAGE.parent / "docs/process.md").read_text()
    assert all(f"`{name.removeprefix('triton_kernel_wrap.')}`" in page for names in want.values() for name in names)


def test_another_models_cached_code_is_still_served(effects):
    assert (effects["cold"], effects["warm"]) == ([0, 0], [1, 1])


def test_code_cached_by_another_version_is_not_served(monkeypatch, tmp_path):
    from torch._inductor.codecache import FxGraphHashDetails

    from fp8pass._torch import patches
    from fp8pass.ops import library
    from fp8pass.ops.quantize import QUANTIZE_ROWS

    library.register_with_inductor()
    graph = torch.fx.Graph()
    graph.output(graph.call_function(QUANTIZE_ROWS, ([graph.placeholder("x")], torch.float8_e4m3fn)))
    gm = torch.fx.GraphModule({}, graph)
    assert FxGraphHashDetails(gm, [], {}, []).fp8pass_source == library.source_hash()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    unpatched = FxGraphHashDetails.__init__.__wrapped__

    def hits(version):
        monkeypatch.setattr(FxGraphHashDetails, "__init__", patches._key_on_our_source(unpatched, version))
        return cache_hits(lambda x: torch.ops.fp8pass.quantize_rows([x], torch.float8_e4m3fn))

    assert [hits("old"), hits("old"), hits("new")] == [[0, 0], [1, 1], [0, 0]]
