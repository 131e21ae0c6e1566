"""Options, training loops, shapes and compile caches."""

import copy
import functools
import json
import math
import shutil
import subprocess
import sys
import uuid
from importlib import metadata
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fp8pass
from fp8pass import fp8_backend
from fp8pass.demo import llama
from tests.harness import Block, Module, Net, assert_close, assert_fp8, block_layers, compile_and_run, error, results

ALL = block_layers(0, 1)


def always(filter="blocks", **options):
    return fp8_backend(filter, when="always", **options)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"recipe": "rowise"}, ValueError, "unknown recipe 'rowise'; did you mean 'rowwise'"),
        ({"recipe": {"attn": "tensorwize"}}, ValueError, "did you mean 'tensorwise'"),
        ({"recipe": 8}, TypeError, "recipe must be a name"),
        ({"filter": "*.attn"}, ValueError, r"filter '\*.attn' is not a valid regular expression"),
        ({"exclude": ["ok", "("]}, ValueError, r"exclude '\(' is not a valid"),
        ({"filter": 3}, TypeError, "filter must be a regex"),
        ({"filter": nn.Linear(2, 2)}, TypeError, "pass a model as model="),
        ({"when": "never"}, ValueError, "when='never' is not an option; choose 'faster' or 'always'"),
        ({"activations": "int8"}, ValueError, "activations='int8'"),
        ({"activations": "fp8", "fuse": False}, ValueError, "leave fuse=True"),
        ({"model": "gpt2"}, TypeError, "model must be an nn.Module"),
        ({"plan": "plan.json"}, ValueError, "cannot read 'plan.json' as a report"),
    ],
)
def test_a_bad_option_raises_at_once(options, kind, message):
    with pytest.raises(kind, match=message):
        fp8_backend(**options)


def test_an_old_torch_raises_at_once(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    with pytest.raises(RuntimeError, match=r"needs torch 2.11 or newer, and found 2.9.1"):
        fp8_backend()


def test_the_backend_changes_no_module_and_no_global_setting(graphs):
    def describe(model):
        return [(name, type(m), dict(m._parameters), set(vars(m))) for name, m in model.named_modules()]

    model, plain = Net(), Net()
    before, settings = describe(model), config.get_config_copy()
    compiled = torch.compile(model, backend=always(), mode="max-autotune-no-cudagraphs", options=None)
    results(model, torch.randn(4, 32), call=compiled)
    assert [entry[:3] for entry in describe(model)] == [entry[:3] for entry in before]
    assert not any("fp8" in key for entry in describe(model) for key in entry[3])
    assert config.get_config_copy() == settings
    assert graphs.settings[0]["triton.multi_kernel"] == 1 and graphs.settings[0]["max_autotune"]
    plain.load_state_dict(model.state_dict(), strict=True)
    model.load_state_dict(plain.state_dict(), strict=True)


def test_the_users_options_win_and_their_passes_still_run(graphs):
    seen = []
    options = {"triton.multi_kernel": 0, "post_grad_custom_post_pass": seen.append}
    compile_and_run(Net(), torch.randn(4, 32), compile_options={"options": options, "fullgraph": True})
    assert len(seen) == 2 and graphs.settings[0]["triton.multi_kernel"] == 0 and graphs.forward["fp8pass.fused_rows"]
    compile_and_run(Net(), torch.randn(4, 32), multi_kernel=False)
    assert "triton.multi_kernel" not in graphs.settings[1]


@pytest.mark.skipif(not metadata.entry_points(name="fp8pass"), reason="fp8pass is not installed")
def test_the_backend_is_registered_by_name(graphs):
    torch.compile(Net(), backend="fp8pass")(torch.randn(4, 32))
    assert fp8pass.backend.default_backend.report().converted == ALL and graphs.forward["_scaled_mm"] == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_generated_code_trains_in_every_dtype_at_odd_widths(graphs, device, dtype):
    graphs.generate_code = dtype == torch.bfloat16
    layers = {"a": nn.Linear(656, 6560), "b": nn.Linear(6560, 50, bias=False), "w": nn.Parameter(torch.randn(50, 24))}
    model = Module(lambda m, x: m.b(m.a(x[:, 64:720]).tanh()) @ m.w, **layers).to(device, dtype)
    got, want, report = compile_and_run(model, torch.randn(33, 800, device=device, dtype=dtype))
    assert report.converted == ["a", "b", "w"] and graphs.backward["_scaled_mm"] == 6
    assert_fp8(got, want)


@pytest.mark.parametrize("inside", [False, True])
def test_autocast_gives_bf16_outputs_and_fp32_gradients(graphs, device, inside):
    def forward(m, x):
        with torch.autocast(device, torch.bfloat16):
            return m.b(m.a(m.norm(x)))

    def outside(call):
        return call if inside else torch.autocast(device, torch.bfloat16)(call)

    function = forward if inside else lambda m, x: m.b(m.a(m.norm(x)))
    model = Module(function, norm=nn.LayerNorm(32), a=nn.Linear(32, 64), b=nn.Linear(64, 32)).to(device)
    x, backend = torch.randn(20, 32, device=device), always("")
    got = results(model, x, call=outside(torch.compile(model, backend=backend)))
    assert (got["output"].dtype, got["a.weight"].dtype) == (torch.bfloat16, torch.float32)
    assert backend.report().converted == ["a", "b"]
    assert_fp8(got, results(model, x, call=outside(model)))


@pytest.mark.parametrize("recipe", ["rowwise_fp8_wgrad", "tensorwise"])
def test_an_inf_gradient_reaches_the_loss_scaler(graphs, device, recipe):
    model, x = Net().to(device), torch.randn(20, 32, device=device)
    model.head.requires_grad_(False)  # only FP8 layers can tell the scaler
    weights = [layer.weight for block in model.blocks for layer in (block.a, block.b)]
    compiled, optimizer = torch.compile(model, backend=always(recipe=recipe)), torch.optim.SGD(weights, 0.1)
    scaler, stepped = torch.amp.GradScaler(device, init_scale=2.0**34, backoff_factor=2.0**-24), []
    for _ in range(2):
        before = weights[0].clone()
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = compiled(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        stepped.append(not torch.equal(before, weights[0]))
    assert stepped == [False, True] and scaler.get_scale() == 2**10 and graphs.backward["_scaled_mm"] == 7


def train(model, call, batches, accumulate=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for parameter in model.parameters():  # CUDA graphs reuse their outputs' memory, so gradients need their own
        parameter.grad = torch.zeros_like(parameter)
    start, memory = [parameter.detach().clone() for parameter in model.parameters()], []
    for index, batch in enumerate(batches, 1):
        torch.compiler.cudagraph_mark_step_begin()
        call(batch).square().mean().backward()
        if index % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            memory.append(torch.cuda.memory_reserved() if batch.is_cuda else 0)
    return torch.cat([(now - then).flatten() for now, then in zip(model.parameters(), start, strict=True)]), memory


MODES = [pytest.param(mode, marks=pytest.mark.gpu) for mode in ("reduce-overhead", "max-autotune")]


@pytest.mark.parametrize("mode", [None, *MODES])
def test_accumulated_micro_batches_give_the_eager_updates(mode, request):
    device = "cuda" if mode else "cpu"
    if mode is None:
        request.getfixturevalue("graphs")
    model, batches = Net(1, width=128).to(device), torch.randn(12, 50, 128, device=device)
    eager, backend = fp8pass.convert_linears_to_fp8(copy.deepcopy(model), filter="", multi_kernel=False), always("")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    got, memory = train(model, torch.compile(model, backend=backend, mode=mode), batches, accumulate=4)
    assert error(got, train(eager, eager, batches, accumulate=4)[0]) < 0.01
    assert len(backend.report().converted) == 3 and memory[1] == memory[2]
    if mode:
        assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
        assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


def test_training_and_evaluation_take_turns(graphs, device):
    model, x = Net().to(device), torch.randn(20, 32, device=device)
    compiled = torch.compile(model, backend=always())
    for context in (torch.no_grad, torch.inference_mode, torch.no_grad):
        trained = results(model.train(), x, call=compiled)
        with context():
            assert error(compiled.eval()(x), trained["output"]) < 2e-3
    assert_fp8(trained, results(model, x))
    assert graphs.forward["_scaled_mm"] == 4 * graphs.count and graphs.count <= 3


def save_matmuls(context, op, *args, **kwargs):
    saves = op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
    return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "full": {"use_reentrant": False},
    "reentrant": {"use_reentrant": True},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(create_selective_checkpoint_contexts, save_matmuls),
    },
    "selective by list": {
        "use_reentrant": False,
        "context_fn": functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]),
    },
}
SHAPE = llama.Shape(64, 192, heads=4, kv_heads=2, layers=2, batch=4, sequence=32)


def checkpointed(block_class, kind):
    class Checkpointed(block_class):
        def forward(self, x, **extra):
            return checkpoint(functools.partial(super().forward, **extra), x, **CHECKPOINTS[kind])

    return Checkpointed


@pytest.mark.parametrize(
    ("kind", "recomputed"), [("full", 6), ("reentrant", 6), ("selective", 0), ("selective by list", 0)]
)
def test_a_checkpoint_recomputes_the_forwards_very_bits(graphs, device, kind, recomputed):
    """Were one FP8 rounding to differ, the gradients would differ by about 1e-3."""
    plain = llama.Stack(SHAPE).to(device, torch.bfloat16)
    model = llama.Stack(SHAPE, checkpointed(llama.Block, kind)).to(device, torch.bfloat16)
    model.load_state_dict(plain.state_dict())
    x = torch.randn(4, 32, 64, device=device, dtype=torch.bfloat16)
    got, want, report = compile_and_run(model, x)
    assert len(report.converted) == 14 and graphs.backward["_scaled_mm"] == 16 + 2 * recomputed
    assert_fp8(got, want)
    options = {"options": {"emulate_precision_casts": True}}
    assert_close(got, compile_and_run(plain, x, compile_options=options)[0], 1e-4)


@pytest.mark.slow
def test_the_loss_follows_bf16_over_100_checkpointed_steps(graphs, device):
    model = llama.Llama(SHAPE)
    model.blocks = nn.ModuleList(checkpointed(llama.Block, "selective")(SHAPE) for _ in range(2))
    llama.initialise_(model, seed=0)
    text = torch.tensor(list(Path(json.__file__).read_bytes()[: 100 * 132]), device=device).view(100, 4, 33)
    losses = []
    for backend in (None, always()):
        twin = copy.deepcopy(model).to(device)
        call, optimizer = (
            twin if backend is None else torch.compile(twin, backend=backend),
            torch.optim.AdamW(twin.parameters(), 1e-3),
        )
        total = 0
        for step, batch in enumerate(text):
            with torch.autocast(device, torch.bfloat16):
                loss = call(batch[:, :-1], batch[:, 1:])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total += loss.item() * (step >= 70) / 30
        losses.append(total)
    assert len(backend.report().converted) == 14
    assert losses[1] < 0.6 * math.log(256) and abs(losses[1] / losses[0] - 1) < 0.01


@pytest.mark.parametrize("dynamic", [None, True])
def test_token_counts_take_no_more_graphs_than_plain_compile(graphs, device, dynamic):
    graphs.generate_code = dynamic is True
    model, plain_graphs = Net().to(device), []
    plain = torch.compile(model, backend=lambda gm, inputs: plain_graphs.append(gm) or gm, dynamic=dynamic)
    batches = [torch.randn(2, tokens, 32, device=device) for tokens in (16, 17, 8, 33, 3, 4, 5, 64, 100, 128, 255, 7)]
    wanted = [results(model, x, call=plain) for x in batches]
    torch.compiler.reset()
    compiled = torch.compile(model, backend=always(), dynamic=dynamic)
    for x, want in zip(batches, wanted, strict=True):
        assert_fp8(results(model, x, call=compiled), want, 0.2)
    assert graphs.count == len(plain_graphs) and graphs.forward["_scaled_mm"] == 4 * graphs.count


def test_empty_batches_then_a_full_one(graphs, device):
    model = Net().to(device)
    compiled = torch.compile(model, backend=always())
    for lead in ((0,), (2, 0)):
        got = results(model, torch.randn(*lead, 32, device=device), call=compiled)
        assert got["output"].shape == (*lead, 16) and not any(value.any() for value in got.values())
    x = torch.randn(2, 9, 32, device=device)
    assert_fp8(results(model, x, call=compiled), results(model, x))


def test_the_gradient_of_a_sum_has_stride_zero(graphs, device):
    model = Module(lambda m, x: m.a(x.t()).sum(), a=nn.Linear(32, 48)).to(device)
    got, want, _ = compile_and_run(model, torch.randn(32, 20, device=device) + 1)
    assert_fp8(got, want)


class Mixture(nn.Module):
    def __init__(self, experts=8):
        super().__init__()
        self.gate = nn.Linear(32, experts, bias=False)
        self.experts = nn.ModuleList(Block() for _ in range(experts))

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(chosen == index)
            out = out.index_add(0, token, expert(x[token]) * weights[token, slot, None])
        return out


def test_experts_take_any_token_count_that_routing_gives_them(graphs, device):
    model, backend = Mixture(3 if device == "cuda" else 8).to(device), always("")
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for x in (torch.randn(37, 32), torch.randn(37, 32), torch.randn(1, 32).repeat(37, 1)):  # the last starves some
            assert_fp8(results(model, x.to(device), call=compiled), results(model, x.to(device)), 0.25)
    assert graphs.count == 1 and graphs.backward["_scaled_mm"] == 4 * len(model.experts)
    assert backend.report().skipped == {"gate": "an MoE router; pass protect=False to convert it"}


@pytest.mark.gpu
def test_the_compiled_step_launches_kernels_without_python_dispatch(graphs):
    model, x = llama.Stack(SHAPE).cuda().bfloat16(), torch.randn(4, 32, 64, device="cuda", dtype=torch.bfloat16)
    _, sources = run_and_get_code(results, model, x, call=torch.compile(model, backend=always()))
    code = [line for source in sources for line in source.splitlines() if not line.lstrip().startswith("#")]
    assert sum(line.lstrip().startswith("fp8pass_") and ".run(" in line for line in code) > 40  # batched, 41
    assert not any("torch.ops.fp8pass" in line and "assert" not in line for line in code)


@pytest.mark.gpu
def test_compiled_kernels_reach_past_two_to_the_31_elements():
    model = Module(lambda m, x: m.a(F.silu(x)), a=nn.Linear(4096, 16, bias=False)).cuda().bfloat16()
    x = torch.randn(524304, 4096, device="cuda", dtype=torch.bfloat16)
    y = torch.compile(model, backend=always(""))(x)
    grad = torch.zeros_like(y)
    grad[-64:].normal_()
    y.backward(grad)
    assert 0.01 < error(y[-64:], model(x[-64:])) < 0.05
    assert 0.01 < error(model.a.weight.grad, grad[-64:].t() @ F.silu(x[-64:])) < 0.05


CACHE_SCRIPT = """
import json, sys, torch, fp8pass
from torch._dynamo.utils import counters
found = []
for recipe in sys.argv[2:]:
    torch.compiler.reset(); counters.clear(); torch.manual_seed(0)
    layer, x = torch.nn.Linear(32, 32, bias=False).to(sys.argv[1]), torch.randn(20, 32).to(sys.argv[1])
    backend = fp8pass.fp8_backend("", recipe=recipe, when="always")
    torch.compile(lambda x: layer(x).softmax(-1), backend=backend)(x).backward(x)  # a reduction, for multi_kernel
    hits = [counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]]
    found.append([*hits, backend.report().converted, layer.weight.grad.norm().item()])
print(json.dumps(found))
"""


@pytest.mark.slow
def test_a_second_process_hits_the_caches_unless_the_recipe_or_the_source_changed(tmp_path, device):
    shutil.copytree(Path(fp8pass.__file__).parent, tmp_path / "fp8pass")

    (tmp_path / "fp8pass/_version.py").write_text(f"__version__ = {uuid.uuid4().hex!r}")  # new to every cache

    def run(*recipes):
        command = [sys.executable, "-c", CACHE_SCRIPT, device, *recipes]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1])

    (cold,) = run("rowwise_fp8_wgrad")
    warm, other = run("rowwise_fp8_wgrad", "rowwise")
    assert cold[:3] == [0, 0, [""]] and warm == [1, 2, [""], cold[3]]
    assert other[0] == 0 and other[3] != cold[3]
    source = tmp_path / "fp8pass/ops/linear/trained.py"
    source.write_text(source.read_text().replace("merged[start:end]", "(2 * merged[start:end])"))
    (edited,) = run("rowwise_fp8_wgrad")
    assert edited[:2] == [0, 0] and edited[3] == pytest.approx(2 * cold[3])
