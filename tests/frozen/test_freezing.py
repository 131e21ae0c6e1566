import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import fp8pass
from fp8pass import dequantize_, quantize_
from fp8pass.demo import llama
from fp8pass.frozen import freezing
from fp8pass.recipes import ALIASES, FROZEN
from tests.harness import Module, Net, assert_close, block_layers, error, fp8_warnings, results


def test_originals_are_freed_and_the_report_adds_up():
    model = Net(width=512).bfloat16()
    original = weakref.ref(model.blocks[0].a.weight)
    report = quantize_(model)
    gc.collect()
    assert original() is None
    assert (report.converted, list(report.skipped), report.total) == (block_layers(0, 1), ["head"], 5)
    assert report.bytes_after == sum(tensor.nbytes for tensor in model.state_dict().values())
    assert 0.5 < report.bytes_after / report.bytes_before < 0.51
    assert isinstance(model.blocks[0].a, nn.Linear) and "recipe=float8" in repr(model)


@pytest.mark.parametrize(
    ("name", "bits"), [("INT8_WO", 8.125), ("int4_wo", 5 + 16 / 64), ("int4", 4.5), ("int4_w4a4", 4.5 + 16 / 64)]
)
def test_bits_per_weight(name, bits):
    """The 64 rows share each column's factor."""
    assert quantize_(nn.Linear(256, 64, bias=False), name, filter="").bytes_after * 8 / (256 * 64) == bits


def test_every_alias_names_a_recipe():
    assert {fp8pass.get_recipe(alias.upper()).name for alias in ALIASES} == set(ALIASES.values())


def test_recipes_mix_by_layer_and_frozen_layers_stay_as_they_are():
    model = Net()
    quantize_(model, {r"\.a$": "int8", r"0\.b": "int4_wo"})
    report = quantize_(model, "float8", filter="")
    recipes = {decision.name: decision.recipe.name for decision in report.decisions}
    assert list(recipes.values()) == ["int8_w8a8_dq", "int4_w4a16_wo", "int8_w8a8_dq", "float8", "float8"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "flot8"}, "did you mean 'float8'"),
        ({"recipe": "rowwise"}, "for training with fp8_backend"),
        ({"recipe": {"a": "int8", "b": "mxfp4"}}, "'mxfp4' here"),
        ({"recipe": fp8pass.get_recipe("int4_wo", group_size=24)}, "power of two from 16"),
        ({"device": "cuda:99"}, "device='cuda:99' cannot be used"),
        ({"device": "meta"}, "device='meta' holds no weights"),
        ({"dtype": torch.int8}, "dtype=torch.int8"),
        ({"filter": "("}, "not a valid regular expression"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = Net()
    keys = list(model.state_dict())
    with pytest.raises(ValueError, match=message):
        quantize_(model, **options)
    assert list(model.state_dict()) == keys


def test_an_interrupted_conversion_leaves_a_working_model_and_can_be_repeated(monkeypatch):
    model, x, freeze, budget = Net(), torch.randn(4, 32), freezing.freeze, iter([True, True])
    want = model(x)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(freezing, "freeze", lambda *args: freeze(*args) if next(budget, False) else 1 / 0)
        quantize_(model)
    assert error(model(x), want) < 0.05
    assert quantize_(model).converted == block_layers(0, 1)


def test_a_pruned_layer_is_frozen_at_the_shape_of_its_weight():
    model, x = Net(), torch.randn(4, 32)
    model.head.weight, model.head.bias = nn.Parameter(model.head.weight[:5].detach()), None
    want = model(x)
    assert len(quantize_(model, filter="").converted) == 5 and 0.005 < error(model(x), want) < 0.1


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_layers_that_cannot_be_frozen_have_reasons():
    layers = {name: nn.Linear(32, 32) for name in ("tied", "twin", "normed")}
    model = Module(None, **layers, own=Doubling(32, 32), attention=nn.MultiheadAttention(32, 2))
    model.twin.weight = model.tied.weight
    nn.utils.parametrizations.weight_norm(model.normed)
    with fp8_warnings() as messages:
        skipped = quantize_(model, filter="").skipped
    causes = {"tied": "tied", "normed": "computed", "own": "forward of its own", "attention.out_proj": "directly"}
    assert all(cause in skipped[name] for name, cause in causes.items()) and len(skipped) == 6
    assert len(messages) == 1 and "no layer was frozen" in messages[0]


@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_model_casts_copies_pickles_and_loads_like_any_other(name):
    model, x = Net(), torch.randn(4, 32)
    plain = copy.deepcopy(model.state_dict())
    quantize_(model, name)
    want, stored = model(x), model.blocks[0].a.weight.clone()
    others = [Net(), Net(), Net().to("meta")]
    for other, state in zip(others, (model.state_dict(), plain, plain), strict=True):
        quantize_(other, name)
        other.load_state_dict(state, assign=other.head.weight.is_meta)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), *others):
        assert torch.equal(other(x), want)
    model.half()
    assert model.blocks[0].a.weight.dtype == torch.float16 and error(model(x.half()), want) < 0.03
    assert torch.equal(model.float().blocks[0].a.weight, stored)


def test_a_state_dict_of_another_format_is_refused():
    model, other = Net(), Net()
    quantize_(model, "float8_wo")
    quantize_(other, fp8pass.get_recipe("float8_wo", weight_format=fp8pass.E5M2))
    with pytest.raises(RuntimeError, match=r"FrozenTensor of e5m2 .* but the layer holds a FrozenTensor of e4m3"):
        model.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match=r"quantized already; read its file with fp8pass\.load_"):
        model.load_state_dict({"blocks.0.a.weight": torch.zeros(64, 32).to(torch.float8_e4m3fn)}, strict=False)


def test_dequantize_gives_back_plain_layers():
    model, x = Net(), torch.randn(4, 32)
    keys, attributes = list(model.state_dict()), set(vars(model.blocks[0].a))
    model.blocks[0].b.weight.requires_grad_(False)
    quantize_(model, "int4_wo")
    want = model(x)
    assert dequantize_(model) is model and list(model.state_dict()) == keys
    assert type(model.blocks[0].a) is nn.Linear and set(vars(model.blocks[0].a)) == attributes
    assert [layer.weight.requires_grad for layer in model.blocks[0].children()] == [True, False]
    assert error(model(x), want) < 1e-5


def test_a_frozen_weight_reads_like_a_tensor():
    model = Net()
    quantize_(model)
    weight, values = model.blocks[0].a.weight, dequantize_(copy.deepcopy(model)).blocks[0].a.weight
    reads = [weight.detach().numpy(), weight.tolist(), copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))]
    assert all(torch.equal(torch.as_tensor(read), values) for read in reads) and weight.T[3, 5] == values[5, 3]


def test_an_encoder_calls_its_frozen_layers_in_eval_mode_too(graphs):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    assert len(quantize_(model).converted) == 4
    want, padded = model(x), model(x, src_key_padding_mask=padding)
    with torch.no_grad():  # which is when torch.nn would take its fast path
        assert error(model(x), want) < 1e-3 and error(model(x, src_key_padding_mask=padding), padded) < 1e-3
        assert error(torch.compile(model, backend=fp8pass.fp8_backend(exclude=""))(x), want) < 1e-3
    assert graphs.forward["fp8pass.packed_matmul"] == 4
    assert not dequantize_(pickle.loads(pickle.dumps(model))).layers[0]._forward_pre_hooks


WRITES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "data +=": lambda layer: layer.weight.data.add_(1),
    "data =": lambda layer: setattr(layer.weight, "data", torch.zeros(64, 32)),
    "item": lambda layer: layer.weight.__setitem__(0, 1),
    "view": lambda layer: layer.weight.t()[:3].zero_(),
    "parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.zeros(64, 32))),
}


@pytest.mark.parametrize("kind", WRITES)
def test_writing_to_a_frozen_weight_raises(kind):
    model = Net()
    quantize_(model)
    with pytest.raises(RuntimeError, match="dequantize_"):
        WRITES[kind](model.blocks[0].a)


@pytest.mark.parametrize(
    ("stored", "recipe"),
    [(torch.float8_e4m3fn, "float8_cast"), (torch.float8_e5m2, "float8_cast"), (torch.float8_e4m3fn, "float8")],
)
def test_a_model_stored_as_plain_fp8_keeps_its_bytes_and_gets_its_norms_back(stored, recipe):
    model = Module(lambda m, x: m.net(m.norm(x)), norm=nn.LayerNorm(32), net=Net()).to(stored)
    reference, x = copy.deepcopy(model).bfloat16(), torch.randn(9, 32).bfloat16()
    quantize_(model, recipe)
    assert {p.dtype for p in model.parameters() if p.is_floating_point()} == {torch.bfloat16}
    assert torch.equal(model.net.blocks[0].a.weight, reference.net.blocks[0].a.weight)
    assert 0.005 < error(model(x), reference(x)) < 0.05


def test_a_wrong_input_is_named():
    model = Net()
    quantize_(model, "int4_wo")
    with pytest.raises(RuntimeError, match=r"takes 32 floating-point features on cpu, but got .*\(2, 48\)"):
        model(torch.randn(2, 48))


def test_autocast():
    model, x = Net(), torch.randn(9, 32)
    quantize_(model)
    with torch.autocast("cpu", torch.bfloat16):
        y = model.blocks[0].a(x)
    assert y.dtype == torch.bfloat16 and error(y, model.blocks[0].a(x)) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [False, True])
def test_converting_on_the_gpu_holds_no_more_than_a_block_beside_the_result(offload):
    model = Net(depth=4, width=4096).bfloat16()
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    report = quantize_(model, device="cuda", offload=offload)
    assert {p.device.type for p in model.parameters()} == {"cpu" if offload else "cuda"}
    assert torch.cuda.max_memory_allocated() - start < report.bytes_before / 4 + (0 if offload else report.bytes_after)


def stack(device):
    model = llama.Stack(llama.Shape(128, 256, heads=4, kv_heads=2, layers=1, batch=1, sequence=160))
    return model.to(device, torch.bfloat16), torch.randn(1, 160, 128, device=device).bfloat16()


@pytest.mark.parametrize("name", ["float8", "int8"])
def test_the_backend_shares_and_fuses_for_frozen_layers(graphs, device, name):
    model, x = stack(device)
    quantize_(model, name)
    backend = fp8pass.fp8_backend()
    with torch.no_grad(), fp8_warnings() as messages:
        assert error(torch.compile(model, backend=backend, fullgraph=True)(x), model(x)) < 0.02
    assert graphs.forward["fp8pass.quantize_rows_exact"] + graphs.forward["fp8pass.fused_rows"] == 4  # not 7
    assert sorted(kernel.split(":")[0] for kernel in graphs.kernels("forward").elements())[:3] == [
        "norm",
        "norm",
        "pointwise",
    ]
    assert len(backend.report().converted) == 7 and not messages


@pytest.mark.parametrize("name", ["float8", "float8_wo", "int4_wo", "int8"])
@pytest.mark.parametrize(("tokens", "width"), [(1, 128), (5, 4096)], ids=["whole sums", "partial sums"])
def test_layers_on_one_input_share_a_launch_for_few_tokens(graphs, device, name, tokens, width):
    """Five layers take two launches. A ragged one, one with no bias and one on another input stay alone."""
    layers = nn.ModuleList(nn.Linear(width, outputs) for outputs in (128, 64, 192, 64, 64, 48))
    layers.append(nn.Linear(width, 64, bias=False))
    model = Module(lambda m, x: [*(f(x) for f in m.layers), m.other(-x)], layers=layers, other=nn.Linear(width, 64))
    quantize_(model.to(device, torch.bfloat16), name, filter="")
    x = torch.randn(1, tokens, width, device=device).bfloat16()
    with torch.no_grad():
        got, want = torch.compile(model, backend=fp8pass.fp8_backend(exclude=""), fullgraph=True)(x), model(x)
        assert graphs.forward["fp8pass.packed_matmul"] == 5
        if "int4" in name and tokens == 1:  # compiled, one token has a kernel that does not round the weights to bf16
            want = torch.compile(model, backend=fp8pass.fp8_backend(exclude="", share=False), fullgraph=True)(x)
    for a, b in zip(got, want, strict=True):
        assert (a.dtype, a.shape, a.is_contiguous()) == (b.dtype, b.shape, True) and error(a, b) < 2e-3


def test_a_layer_whose_bias_needs_its_sibling_is_launched_after_it(graphs):
    def forward(m, x):
        return torch.func.functional_call(m.b, {"bias": m.a(x)[0]}, x)

    model, x = Module(forward, a=nn.Linear(64, 64), b=nn.Linear(64, 64)), torch.randn(3, 64)
    quantize_(model, "int8_wo", filter="")
    with torch.no_grad():
        assert error(torch.compile(model, backend=fp8pass.fp8_backend(exclude=""))(x), model(x)) < 1e-5
    assert graphs.forward["fp8pass.packed_matmul"] == 2


@pytest.mark.parametrize("name", ["float8", "int4_wo"])
def test_the_backward_keeps_no_wide_copy_of_a_weight(graphs, device, name):
    model, x = Net(width=256).to(device), torch.randn(130, 256, device=device)
    quantize_(model, name, filter="")
    saved, want = [], results(model, x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        got = results(model, x, call=torch.compile(model, backend=fp8pass.fp8_backend(exclude="")))  # not expanded
    assert_close(got, want, 0.02)
    assert saved and not [t for t in saved if t.dtype.itemsize > 1 and t.numel() == 2 * 256 * 256]


def test_plain_torch_compile_with_every_recipe(device):
    layers = nn.ModuleDict({name: nn.Linear(128, 128) for name in FROZEN})
    model = Module(lambda m, x: torch.stack([layer(x) for layer in m.layers.values()]), layers=layers)
    quantize_(model.to(device, torch.bfloat16), {f"{name}$": name for name in FROZEN}, filter="")
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead" if device == "cuda" else None, dynamic=False)
    for tokens in (3, 150) if device == "cuda" else (3,):
        x = torch.randn(tokens, 128, device=device).bfloat16()
        with fp8pass.calibrate(model):
            model(x)
        with torch.no_grad():
            for _ in range(3):  # warm up, record, replay
                got = compiled(x).clone()
            assert {
                name: e for name, *pair in zip(FROZEN, got, model(x), strict=True) if (e := error(*pair)) > 0.01
            } == {}
