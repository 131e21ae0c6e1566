"""LoRA adapters, fused with a frozen or a converted base."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8pass
from tests.harness import Module, assert_close, assert_fp8, error, results

peft = pytest.importorskip("peft")
MATMUL, PROJECT, GRADS = "fp8pass.adapted_matmul", "fp8pass.project", "fp8pass.adapter_grads"
PACK = "fp8pass.pack_adapters"


class Gated(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(32, 48), nn.Linear(32, 48, bias=False), nn.Linear(48, 32)
        self.checkpointed = checkpointed

    def body(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=False) if self.checkpointed else self.body(x)


def adapted(device, recipe="float8", checkpointed=False, dtype=torch.float32, **options):
    """Return a model with adapters as strong as its base, and a copy whose base is plain."""
    config = {"r": 4, "lora_alpha": 6, "target_modules": ["gate", "up", "down"], "init_lora_weights": False, **options}
    model = peft.get_peft_model(Gated(checkpointed).to(device, dtype), peft.LoraConfig(**config))
    if recipe:
        fp8pass.quantize_(model, recipe, progress=False)
    return model, fp8pass.dequantize_(copy.deepcopy(model))


def compiled(model, **options):
    return torch.compile(model, backend=fp8pass.fp8_backend("", when="always"), **options)


def tokens(device, count=70, dtype=torch.float32):
    return torch.randn(2, count, 32, device=device, dtype=dtype)


@pytest.mark.parametrize("checkpointed", [False, True], ids=["plain", "checkpointed"])
@pytest.mark.parametrize("recipe", ["float8", None], ids=["frozen", "converted"])
def test_adapters_ride_in_the_fp8_matmuls(graphs, device, recipe, checkpointed):
    (model, plain), x = adapted(device, recipe, checkpointed), tokens(device)
    assert_fp8(results(model, x, call=compiled(model)), results(plain, x))
    forward, backward = graphs.forward, graphs.backward
    assert (forward[MATMUL], forward[PROJECT], forward[PACK]) == (2, 2, 2) and forward["fp8pass.batch"]
    assert (backward[MATMUL], backward[GRADS]) == (2 + checkpointed, 2)  # `down` is not recomputed
    assert backward[PROJECT] == 2  # nor are the thin products
    assert not any(ops[name] for ops in (forward, backward) for name in ("mm", "addmm", "_scaled_mm", "fp8pass.widen"))
    if checkpointed:  # one kernel gives the gradients of gate and up, and the input of `down` again
        assert graphs.kernels("backward")["pointwise: quantize store store store"] == 1
    saved = graphs.modules["forward"][0].graph.output_node().all_input_nodes
    copies = [node for node in saved if node.meta["val"].dtype.itemsize == 1 and node.op != "placeholder"]
    assert all(node.target == torch.ops.aten.view.dtype for node in copies), "a copy of a weight is kept"


@pytest.mark.parametrize(
    ("recipe", "options", "matmuls"),
    [
        ("float8_tensorwise", {"r": 128, "use_rslora": True}, 2),
        ("float8", {"target_modules": ["up"]}, 1),
        ("float8", {"rank_pattern": {"up": 24}}, 3),
        ("float8_blockwise", {}, 0),
        ("int8", {}, 0),
        ("float8_weight_only", {}, 0),
        ("int4_wo", {}, 2),
    ],
)
def test_other_adapters_and_bases(graphs, device, recipe, options, matmuls):
    (model, plain), x = adapted(device, recipe, **options), tokens(device)
    got, want = results(model, x, call=compiled(model)), results(plain, x)
    assert_close(got, want, 1e-3 if recipe == "float8_weight_only" else 0.1)
    assert graphs.forward[MATMUL] == matmuls and graphs.backward[GRADS] > 0
    assert bool(graphs.backward["fp8pass.widen"]) == (recipe == "float8_weight_only")


@pytest.mark.parametrize("autocast", [False, True], ids=["fp32 adapters", "autocast"])
def test_adapters_keep_their_precision(graphs, device, autocast):
    """The gradients of a lone adapter do not depend on its base, so FP8 must not show in them."""
    layer = Module(lambda m, x: m.up(x), up=nn.Linear(32, 48)).to(device, torch.bfloat16)
    model = peft.get_peft_model(layer, peft.LoraConfig(target_modules=["up"], init_lora_weights=False))
    x = tokens(device, dtype=torch.bfloat16)
    run = torch.autocast(device, torch.bfloat16, enabled=autocast)
    want, got = (results(model, x, call=run(call)) for call in (model, compiled(model)))
    assert_fp8(got, want)
    assert graphs.forward[MATMUL] == 1
    assert all(error(got[name], want[name]) < (8e-3 if autocast else 1e-5) for name in want if "lora" in name)


def test_each_adapter_has_its_own_dropout(graphs, device):
    (model, plain), x = adapted(device, lora_dropout=0.5), tokens(device)
    found = []
    for module, call in ((model, compiled(model, options={"fallback_random": True})), (plain, plain)):
        torch.manual_seed(3)
        found.append(results(module, x, call=call))
    assert_fp8(*found)
    assert graphs.forward[MATMUL] == 2
    assert error(found[0]["output"], plain.eval()(x)) > 0.3


def test_switched_scaled_and_disabled_adapters_take_effect(graphs, device):
    (model, plain), x = adapted(device), tokens(device)
    run, outputs = compiled(model), []

    def check():
        with torch.no_grad():
            outputs.append(plain(x))
            assert error(run(x), outputs[-1]) < 0.1

    check()
    for each in (model, plain):
        torch.manual_seed(5)
        each.add_adapter("other", peft.LoraConfig(target_modules=["gate", "up", "down"], init_lora_weights=False))
        each.set_adapter("other")
    check()
    for scale in (2.0, 3.0):  # the second time, Dynamo makes the scale an input
        for layer in (*model.modules(), *plain.modules()):
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.set_scale("other", scale)
        check()
    assert graphs.forward[MATMUL] == 2 * graphs.count
    with model.disable_adapter(), plain.disable_adapter():
        check()
    assert all(error(a, b) > 0.2 for a, b in zip(outputs, outputs[1:], strict=False))  # noqa: RUF007


def test_dynamic_token_counts_share_a_graph(graphs, device):
    model, plain = adapted(device, checkpointed=True)
    run = compiled(model)
    for count in (150, 77, 301):
        x = tokens(device, count)
        call = lambda x: (torch._dynamo.maybe_mark_dynamic(x, 1), run(x))[1]  # noqa: E731
        assert_fp8(results(model, x, call=call), results(plain, x))
    assert graphs.count == 1 and graphs.forward[MATMUL] == 2


@pytest.mark.parametrize("case", ["dora", "bias", "two"])
def test_what_does_not_match_still_runs(graphs, case):
    options = {"dora": {"use_dora": True}, "bias": {"lora_bias": True}, "two": {}}[case]
    model, _ = adapted("cpu", None, target_modules=["gate"], **options)
    if case == "two":
        model.add_adapter("other", peft.LoraConfig(target_modules=["gate"], init_lora_weights=False))
        model.base_model.set_adapter(["default", "other"])
    x = tokens("cpu")
    assert_fp8(results(model, x, call=compiled(model)), results(model, x))
    assert graphs.forward[MATMUL] == (case == "two") and graphs.forward["mm"] > 0


def by_hand(function):
    layers = {"base": nn.Linear(32, 32).requires_grad_(False)}
    return Module(function, **layers, lora_A=nn.Linear(32, 8, bias=False), lora_B=nn.Linear(8, 32, bias=False))


def as_diffusers(m, x):
    up = m.lora_B(m.lora_A(x.to(m.lora_A.weight.dtype)))
    up *= 1.5
    return m.base(x) + 2 * up.to(x.dtype)


def overwriting(m, x):
    x = x * 1
    result = m.base(x)
    return result + m.lora_B(m.lora_A(x.mul_(3)))


def rereading(m, x):
    result = m.base(x)
    return (result + m.lora_B(m.lora_A(x))) * result


def overwriting_before_the_base(m, x):
    with torch.no_grad():
        h = x * 2
        update = m.lora_B(m.lora_A(h))
        h.relu_()
        result = m.base(h) + 4 * update
    return result + x


def overwriting_the_adapters_copy(m, x):
    copy = x.to(torch.float32, copy=True)
    copy.mul_(-3)
    return m.base(x) + m.lora_B(m.lora_A(copy))


def adapter_without_gradients(m, x):
    with torch.no_grad():
        update = m.lora_B(m.lora_A(x))
    return m.base(x) + update


def adapter_under_autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        update = m.lora_B(m.lora_A(x))
    return m.base(x) + update.float()


APART = [overwriting, rereading, overwriting_before_the_base, overwriting_the_adapters_copy]
APART += [adapter_without_gradients, adapter_under_autocast]


@pytest.mark.parametrize(("function", "fused"), [(as_diffusers, 1), *((function, 0) for function in APART)])
def test_adapters_written_by_hand(graphs, function, fused):
    model, x = by_hand(function), tokens("cpu")
    assert_close(results(model, x, call=compiled(model)), results(model, x), 0.1)
    assert (graphs.forward[MATMUL], graphs.forward["_scaled_mm"]) == (fused, 1 - fused)


@pytest.mark.parametrize("checkpointed", [False, True], ids=["plain", "checkpointed"])
def test_a_base_weight_that_changes_unseen_takes_effect(graphs, checkpointed):
    (model, _), x = adapted("cpu", None, checkpointed), tokens("cpu")
    run = compiled(model)
    before = results(model, x, call=run)
    model.up.base_layer.weight.data.mul_(-4)
    after = results(model, x, call=run)
    assert_fp8(after, results(model, x))
    assert error(before["input 0"], after["input 0"]) > 0.5 and graphs.count == 1
