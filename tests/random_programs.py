"""Random programs around linear layers, and the check that compiling one changes its results only by FP8's rounding."""

import contextlib
import copy
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import fx, nn
from torch._inductor import compile_fx

import fp8pass
from fp8pass.passes.editing import copy_graph
from fp8pass.passes.joint.saved_activations import separate_quantizes
from tests.fake_cuda import _Interpreter
from tests.harness import count_ops

WIDTH = 16
# {a} and {b} are earlier values and {v} is the new one; {l} is a layer. Every value has WIDTH columns.
LINEARS = [
    "{v} = {l}({a})",
    "{v} = m.p({a}) * m.q({a})",
    "{v} = {l}({a}.tanh())",
    "{v} = {l}(torch.tanh({a} - m.mean))",
    "{v} = {l}(F.silu({a}) * {b})",
    "{v} = {a} + {l}(F.layer_norm({a}, (WIDTH,), m.gain, m.mean))",
    "{v} = {a} * 2; {v} += {l}({v})",
    "{v} = {l}({a}); {v} *= 2",
    "{v} = m.base({a}) + m.lora_B(m.lora_A({a})) * 0.5",
    "{v} = {l}({a}).reshape(-1, WIDTH); {v} = {a} * F.cross_entropy({v}, m.labels.expand(len({v}))) / 3",
    "with torch.autocast(m.device, torch.bfloat16, cache_enabled=False): {v} = {l}({a})",
]
INDEXING = [
    "{v} = {a}[:, 0]",
    "{v} = {a}[-1]",
    "{v} = {a}[1:]",
    "{v} = {a}[..., ::2, :]",
    "{v} = {a}[None]",
    "{v} = {a}[m.index]",
    "{v} = {a}.flip(-1)",
    "{v} = {a}.transpose(0, -2)",
    "{v} = {a}.reshape(-1, WIDTH)",
    "{v} = {a}.unbind(-2)[0]",
]
REDUCTIONS = [
    "{v} = {a}.mean(-2)",
    "{v} = {a}.sum(0) / 2",
    "{v} = {a}.mean(0, keepdim=True)",
    "{v} = {a} - {b}.mean(-1, keepdim=True)",
    "{v} = {a} * {b}.square().mean(-1).add(1).rsqrt()[..., None]",
    "{v} = {a} + {b}.double().reshape(-1, WIDTH).sum(0).to({a}.dtype) / 4",
    "{v} = F.rms_norm({a}, (WIDTH,), m.gain, 0.1)",
    "{v} = F.layer_norm({a}, {a}.shape[-2:], eps=0.1)",
    "{v} = {a}.softmax(-1) * 4",
]
STACKING = [
    "{v} = torch.stack([{a}, {b}])",
    "{v} = torch.stack([{a}, {b}.sin()], -1).mean(-1)",
    "{v} = torch.cat([{a}, {b}], -2)",
    "{v} = torch.cat([{a}[..., :4].tanh(), {b}[..., 4:]], -1)",
]
BROADCASTS = [
    "{v} = {a} + {b}",
    "{v} = torch.sub({a}, {b}.sigmoid(), alpha=2)",
    "{v} = {a} * {b}[..., :1].cos()",
    "{v} = {a}[:, None] * {b}.sigmoid()",
    "{v} = {a}.expand(2, *{a}.shape)",
    "{v} = {a} * m.mean + m.gain",
    "{v} = {a} * m.step",
    "{v} = {a} + m.table[: {a}.shape[-2]]",
    "{v} = torch.where(m.mean > 0, {a}, {b})",
    "{v} = F.gelu({a})",
]
WRITES = [
    "{a} += {b}",
    "{a}.mul_(-0.7)",
    "{a}.data.mul_(-0.7)",
    "{a}[..., :8] = 0.5",
    "{a}[0] = {b}[-1]",
    "torch._foreach_add_([{a}], 1.0)",
    "with torch.no_grad(): m.mean.lerp_({a}.reshape(-1, WIDTH)[0].to(m.mean.dtype), 0.8)",
    "with torch.no_grad(): m.table[:2].copy_({a}.reshape(-1, WIDTH)[:2])",
    "torch._foreach_mul_([m.mean, m.table], -1.5)",
    "torch.neg(m.mean, out=m.mean)",
    "m.step += 1",
    "m.gain.data.neg_()",
]
# {w} is a write to a weight or a bias.
WEIGHT_WRITES = ["{w}", "{v} = m.p({a}); {w}; {v} = {v} + {l}({a})"]
WEIGHT_SPELLINGS = [
    "{l}.weight.data.mul_(-1.5)",
    "{l}.weight.data.clamp_(-0.05, 0.05)",
    "{l}.weight.detach()[:8].zero_()",
    "{l}.weight.data[:, 4:] = 0.1",
    "{l}.bias.data.add_(1)",
    "m.lora_A.weight.data.neg_()",
    "m.base.weight.mul_(-1.5)",
    "torch._foreach_neg_([m.p.weight.data, m.q.weight.data])",
]
KINDS = [LINEARS, LINEARS, WRITES, WRITES, INDEXING, REDUCTIONS, STACKING, BROADCASTS]
OPTIONS = [
    *[{}] * 6,
    {"activations": "fp8"},
    {"fuse": False},
    *({"recipe": name} for name in ("rowwise", "tensorwise", "int8_training", "blockwise")),
]


class Program(NamedTuple):
    lines: tuple[str, ...]
    precision: str = "fp32"  # or "bf16" or "autocast"
    mode: str = "train"  # or "no_grad", "frozen" or "frozen, no_grad"
    shape: tuple[int, ...] = (3, 4)
    dynamic: bool = False
    options: dict = {}  # noqa: RUF012


class Model(nn.Module):
    def __init__(self, program, device):
        super().__init__()
        torch.manual_seed(0)
        self.p, self.q, self.r, self.base, self.last = (nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.lora_A, self.lora_B = nn.Linear(WIDTH, 8, bias=False), nn.Linear(8, WIDTH, bias=False)
        self.base.requires_grad_(False)
        for layer in self.children():
            nn.init.normal_(layer.weight, std=WIDTH**-0.5)
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)
        buffers = {"mean": torch.randn(WIDTH), "table": torch.randn(8, WIDTH), "step": torch.tensor(0.5)}
        for name, value in {**buffers, "index": torch.tensor([1, 0, 1]), "labels": torch.tensor(3)}.items():
            self.register_buffer(name, value)
        self.device, self.dtype = device, torch.bfloat16 if program.precision == "bf16" else torch.float32
        self.to(device, self.dtype)
        scope = {"__name__": __name__, "torch": torch, "F": F, "WIDTH": WIDTH}
        exec("\n    ".join(["def run(m, v0):", *program.lines]), scope)
        self.run = scope["run"]

    def forward(self, x):
        return self.run(self, x)


def observe(program, model, call=None):
    """Run one step, and return its outputs, its gradients, and the input and the state as it leaves them."""
    generator = torch.Generator().manual_seed(1)
    leaf = torch.randn(*program.shape, WIDTH, generator=generator).to(model.device, model.dtype).requires_grad_()
    trains = "no_grad" not in program.mode
    # With its cache, eager autocast would itself miss a write to a weight.
    autocast = torch.autocast(model.device, torch.bfloat16, program.precision == "autocast", cache_enabled=False)
    with torch.set_grad_enabled(trains), autocast:
        x = leaf.clone()
        outputs = (model if call is None else call)(x)
    if trains:
        sum((y * torch.randn(y.shape, generator=generator).to(y)).sum() for y in outputs).backward()
    found = {f"output {index}": y for index, y in enumerate(outputs)} | {"input": x, "input.grad": leaf.grad}
    state = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    for name, tensor in state.items():
        if "frozen" not in program.mode or "." not in name:
            found |= {name: tensor, f"{name}.grad": tensor.grad}
    return {name: value.detach() for name, value in found.items() if value is not None}


def runs_eagerly(program):
    try:
        found = observe(program, Model(program, "cpu"))
    except (RuntimeError, IndexError):
        return False
    return all(value.isfinite().all() and 0 < value.numel() <= 4096 for value in found.values())


@st.composite
def programs(draw):
    """Programs that eager PyTorch accepts. A line that it would reject is drawn again."""
    choose = draw(st.randoms(use_true_random=True)).choice
    program = Program(
        lines=(),
        precision=choose(["fp32", "bf16", "autocast", "autocast"]),
        mode=choose([*["train"] * 7, "no_grad", "frozen", "frozen, no_grad"]),
        shape=choose([(3, 4), (4, 4), (2, 2, 3), (1, 5), (6,)]),
        dynamic=choose([*[False] * 15, True]),
        options=choose(OPTIONS),
    )
    kinds, values, length = KINDS + [WEIGHT_WRITES] * ("frozen" not in program.mode), ["v0"], choose(range(3, 8))

    def finished(lines, names):
        ending = f"return m.last({names[-1]}.to(m.dtype)), {names[len(names) // 2]} + {names[-1]}.mean()"
        return program._replace(lines=(*lines, ending))

    lines = []
    while len(lines) < length:
        template, layer, new = choose(choose(kinds)), choose(["m.p", "m.q", "m.r"]), f"v{len(values)}"
        write = choose(WEIGHT_SPELLINGS).format(l=layer)
        line = template.format(a=choose([*values[-2:], values[-1]]), b=choose(values), v=new, l=layer, w=write)
        names = [*values, new] if "{v}" in template else values
        if runs_eagerly(finished([*lines, line], names)):
            lines, values = [*lines, line], names
    return finished(lines, values)


def _blurred(tensor):
    return tensor + 0.04 * torch.randn_like(tensor) * tensor.detach().square().mean(-1, keepdim=True).sqrt()


def _blur(layer, inputs, output):
    output = _blurred(output)
    if output.requires_grad:
        output.register_hook(_blurred)
    return output.clone()


def _distance(a, b):
    return float((a.double() - b.double()).norm())


def sensitivity(program, model, want):
    """Return how far each result moves, eagerly, if every layer's output and gradient err as much as FP8's do.

    A relative budget would not do, since the terms of a result may cancel while their errors add up.
    """
    squares = dict.fromkeys(want, 0.0)
    for _ in range(8):
        twin = copy.deepcopy(model)
        for layer in twin.children():
            layer.register_forward_hook(_blur)
        for name, value in observe(program, twin).items():
            squares[name] += _distance(value, want[name]) ** 2 / 8
    return {name: square**0.5 for name, square in squares.items()}


def _compiled(program, model, graphs, **options):
    """Return the compiled program's results, and those of its graphs as they were before the fuser, from one trace."""
    finish, found, ops = graphs._finish, [], Counter()

    def finish_both_ways(gm, inputs, **settings):
        unfused = fx.GraphModule(gm, copy_graph(gm.graph))
        compile_fx.view_to_reshape(unfused)
        separate_quantizes(unfused.graph)
        ops.update(count_ops(unfused))
        fused = finish(gm, inputs, **settings)

        def run(arguments):
            return _Interpreter(unfused).run(*arguments) if found else fused(arguments)

        run._boxed_call = True
        return run

    torch.compiler.reset()
    backend = fp8pass.fp8_backend(when="always", **options)
    with mock.patch.object(graphs, "_finish", finish_both_ways):
        for twin in (copy.deepcopy(model), copy.deepcopy(model)):
            found.append(observe(program, twin, torch.compile(twin, backend=backend, dynamic=program.dynamic)))
    return *found, ops


def _assert_near(got, want, moved, times, share, against):
    for name in got.keys() | want.keys():  # a compiled graph may give zeros where eager gives no gradient
        mine, theirs = (found.get(name, 0 * (got | want)[name]) for found in (got, want))
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype), name
        budget = times * moved.get(name, 0) + share * float(theirs.double().norm()) + 1e-4
        excess = _distance(mine, theirs) / budget
        assert excess <= 1, f"{name} is {excess:.2f} budgets from {against}"


def check(program, graphs, device="cpu"):
    """Compare the compiled program with eager, and fused with unfused.

    Return False, having checked nothing, if torch.compile gets the program wrong with no layer selected as well.
    """
    model = plain = Model(program, device)
    want = observe(program, copy.deepcopy(plain))
    moved, options = sensitivity(program, plain, want), {"filter": "", **program.options}
    if "frozen" in program.mode:
        model = copy.deepcopy(plain)
        fp8pass.quantize_(model, "float8", filter="")
    try:
        fused, unfused, ops = _compiled(program, model, graphs, **options)
        _assert_near(fused, want, moved, 3, 0.03, "eager")
        assert any("_scaled_mm" in op or "matmul" in op for op in ops), "no layer was quantized"
    except Exception:
        agrees = False
        with contextlib.suppress(Exception):
            _assert_near(_compiled(program, plain, graphs, exclude="")[0], want, moved, 3, 0.03, "eager")
            agrees = True
        if agrees:
            raise
        return False
    # Interpreted graphs round each step alike. Inductor's own kernels do not, and a last bit can flip an FP8 rounding.
    _assert_near(fused, unfused, moved, *((0.5, 0.005) if device == "cpu" else (2, 0.02)), "unfused")
    return True
