"""Weight-only layers with enough tokens are expanded to FP8: our int4 and int8, and bitsandbytes' as they are."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import fp8pass
from fp8pass import backend as backend_module
from fp8pass._torch import inductor
from fp8pass.cuda_graphs import _has_host_effects
from fp8pass.formats import is_fp8
from fp8pass.layers.bitsandbytes import cast_biases_
from fp8pass.tracking.names import Names
from tests import zoo
from tests.compiling.padding.cases import padded, step
from tests.harness import Module, assert_close, assert_fp8, calls, compile_and_run, error, fp8_warnings, results
from tests.test_zoo import compare

BF16 = torch.bfloat16


def gated(base, device="cpu", width=64, bias=True):
    """A SwiGLU block in bf16 on `base`: a recipe of ours, or a format of bitsandbytes'."""
    shapes = {"gate": (width, 128), "up": (width, 128), "down": (128, width)}
    ours = base.endswith("_wo")
    if ours:
        layers = {name: nn.Linear(*shape, bias) for name, shape in shapes.items()}
    else:
        options = {"compute_dtype": BF16, "quant_type": base[:3], "compress_statistics": "nested" in base}
        linear = pytest.importorskip("bitsandbytes").nn.Linear4bit
        layers = {name: linear(*shape, bias, **options) for name, shape in shapes.items()}
        for layer in layers.values():
            layer.support_avx512bf16_for_cpu = False  # or it would repack its weight for that CPU
            if bias:
                layer.bias.data = layer.bias.data.to(BF16)
    model = Module(lambda m, x: m.down(F.silu(m.gate(x)) * m.up(x)), **layers).to(device)
    if ours:
        fp8pass.quantize_(model.to(BF16), base, filter="")
    return model


def tokens(count, device="cpu", width=64):
    return torch.randn(count, width, dtype=BF16, device=device)


@pytest.mark.parametrize("base", ["int4_wo", "int8_wo", "nf4", "fp4 nested"])
def test_both_passes_multiply_in_fp8_and_no_expanded_weight_is_saved(graphs, device, base):
    got, want, report = compile_and_run(gated(base, device), tokens(40, device), compile_options={"fullgraph": True})
    assert_fp8(got, want)
    assert sorted(report.converted) == ["down", "gate", "up"] and f"expanded from {base[:3]}" in str(report)
    assert (graphs.forward["fp8pass.expand"], graphs.backward["fp8pass.expand"]) == (2, 2)
    assert (graphs.forward["_scaled_mm"], graphs.backward["_scaled_mm"]) == (3, 2)
    assert not any("bitsandbytes" in op or op in ("mm", "fp8pass.widen") for op in graphs.forward + graphs.backward)
    saved = [node.meta["val"] for node in graphs.modules["backward"][0].graph.find_nodes(op="placeholder")]
    assert not any(is_fp8(value.dtype) for value in saved)


@pytest.mark.parametrize("adapted", [False, True])
def test_expanding_errs_no_more_than_converting_the_dequantized_weights(graphs, adapted):
    model, x = gated("int4_wo"), tokens(200)
    if adapted:
        config = peft.LoraConfig(target_modules=["gate", "down"], init_lora_weights=False)
        model = peft.inject_adapter_in_model(config, model)
    got, want, _ = compile_and_run(model, x)
    fp8pass.dequantize_(model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in want)
    torch.compiler.reset()
    converted, _, _ = compile_and_run(model, x)
    assert graphs.backward["fp8pass.expand"] == 2 and bool(graphs.backward["fp8pass.adapter_grads"]) == adapted
    assert all(
        error(got[name], want[name]) <= 1.15 * error(converted[name], want[name]) for name in want if "bias" not in name
    )


def test_few_tokens_and_disabled_keep_the_kernel_that_reads_the_stored_weight(graphs):
    model, backend = gated("int4_wo"), fp8pass.fp8_backend("")
    compiled, few, many = torch.compile(model, backend=backend, dynamic=False), tokens(128), tokens(129)
    with torch.no_grad():
        assert error(compiled(few), model(few)) < 0.01 and not graphs.forward["fp8pass.expand"]
        assert all(d.frozen and "only from 129 tokens" in d.reason for d in backend.report().decisions)
        with fp8pass.disabled():
            assert error(compiled(many), model(many)) < 0.01 and not graphs.forward["fp8pass.expand"]
        without_gradients = compiled(many)
    assert error(without_gradients, model(many)) > 0.02
    assert error(without_gradients, results(model, many, call=compiled)["output"]) < 0.005


@pytest.mark.parametrize(
    ("base", "width", "options", "reason"),
    [
        ("int4_wo", 72, {}, "multiple of 16"),
        ("int4_wo", 64, {"recipe": "tensorwise"}, "row-wise FP8 recipe"),
        ("int8_wo", 64, {"exclude": "gate"}, "excluded"),
        ("nf4", 96, {}, "bitsandbytes' groups of 64"),
    ],
)
def test_a_layer_that_is_not_expanded_has_a_reason(graphs, base, width, options, reason):
    got, want, report = compile_and_run(gated(base, width=width), tokens(40, width=width), **options)
    assert_close(got, want, 0.1)
    (decision,) = [decision for decision in report.decisions if decision.name == "gate"]
    assert reason in decision.reason and decision.frozen == base.endswith("_wo")


def qlora(base, folder, device="cpu", prepared=False, dropout=0.0):
    sizes = {**zoo.DECODER, "hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.04}
    model = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**sizes)).to(BF16)
    if base == "nf4":
        pytest.importorskip("bitsandbytes")
        model.save_pretrained(folder)
        options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": BF16}
        config = hf.BitsAndBytesConfig(load_in_4bit=True, **options)
        model = hf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map=device)
    else:
        fp8pass.quantize_(model.to(device), base)
    if prepared:
        model = peft.prepare_model_for_kbit_training(model, gradient_checkpointing_kwargs={"use_reentrant": False})
    else:
        model.gradient_checkpointing_enable()
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    config.lora_dropout = dropout
    return peft.get_peft_model(model, config).train()


@pytest.mark.parametrize(("base", "prepared"), [("int4_wo", False), ("nf4", False), ("nf4", True)])
def test_a_qlora_block_is_one_replayable_graph_without_padding(graphs, monkeypatch, tmp_path, device, base, prepared):
    model, batch, seen = qlora(base, tmp_path, device, prepared), padded(device=device), []
    compile_graph = inductor.compile_graph
    monkeypatch.setattr(inductor, "compile_graph", lambda gm, *args: seen.append(gm) or compile_graph(gm, *args))
    with torch.autocast(device, BF16), fp8_warnings() as warnings:
        want, kinds = step(model, batch), [type(module) for module in model.modules()]
        backend = fp8pass.compile_(model, when="always")
        got = step(model, batch)
    # One adapter's gradient of rank 4 can all but cancel, so the error is taken over all of them, as in the zoo.
    compare(*({"output": found.pop("logits"), **found} for found in (got, want)))
    report = backend.report()
    assert not warnings and report.padding_skipped > 0 and kinds == [type(module) for module in model.modules()]
    assert sum("expanded" in decision.shape for decision in report.decisions) == 7 * model.config.num_hidden_layers
    (block,) = [gm for gm in seen if any("adapted_linear" in str(node.target) for node in calls(gm))]
    assert sum("adapted_linear" in str(node.target) for node in calls(block)) == 4
    assert not any(map(_has_host_effects, calls(block))) and (device == "cpu" or backend_module.is_replayable(block))
    # The backward repeats three of the forward's four expansions, as nothing there needs the last result.
    assert (graphs.forward["fp8pass.expand"], graphs.backward["fp8pass.expand"]) == (4, 3 + 4)


@pytest.mark.parametrize("base", ["int4_wo", "nf4"])
@pytest.mark.parametrize("count", [8, 4096])
def test_explain_decides_as_the_backend_does(base, count):
    model, full_size = gated(base, width=1024), tokens(count, width=1024)
    options = {"filter": "", "gpu": "H100", "when": "always" if count > 8 else "faster", "progress": False}
    report = fp8pass.explain(model, tokens(8, width=1024), full_size=full_size, **options)
    assert sorted(decision.name for decision in report.decisions) == ["down", "gate", "up"]
    assert all(("expanded" in decision.shape) == (count > 8) for decision in report.decisions)


def test_adapters_with_dropout_compile_in_a_checkpoint_with_dynamic_sizes(graphs, tmp_path):
    model = qlora("nf4", tmp_path, prepared=True, dropout=0.05)
    fp8pass.compile_(model, when="always")
    with torch.autocast("cpu", BF16):
        assert all(value.isfinite().all() for value in step(model, padded()).values())
    assert graphs.forward["fp8pass.expand"] == graphs.backward["fp8pass.adapter_grads"] == 4


def test_biases_that_peft_widened_break_no_graph_once_they_are_cast(graphs):
    model, x = gated("nf4"), tokens(40)
    for layer in model.children():
        layer.bias.data = layer.bias.data.float()
    cast_biases_(model)
    torch.compile(model, backend=fp8pass.fp8_backend("", when="always"), fullgraph=True)(x)
    assert graphs.forward["fp8pass.expand"] == 2


def test_layers_of_several_shapes_may_share_one_frame(graphs):
    """After a graph break, Dynamo compiles `Linear4bit.forward` by itself and makes the weight's sizes dynamic."""
    model, x, backend = gated("nf4 nested"), tokens(40), fp8pass.fp8_backend("", when="always")
    want = results(model, x)
    for layer in model.children():
        layer.compile(backend=backend)
    assert_fp8(results(model, x), want)
    assert sorted(backend.report().converted) == ["down", "gate", "up"]


def test_the_quantization_state_is_read_in_place():
    model = gated("nf4 nested")
    weight, state = model.up.weight, model.up.weight.quant_state
    tensors = (weight, state.absmax, state.offset, state.state2.absmax, state.state2.code)
    assert {tensor.untyped_storage().data_ptr() for tensor in tensors} <= Names(model).state_addresses()


@pytest.mark.parametrize("base", ["int4_wo", "nf4 nested"])
def test_each_group_is_expanded_by_one_launch_from_the_wrapper(fake_cuda, base):
    got, want, _ = compile_and_run(gated(base, bias=False), tokens(256))
    assert_fp8(got, want)
    for stage in ("forward", "backward"):
        launches = fake_cuda.launches(stage)
        assert (launches["expand"], launches["expand_batch"]) == (1, 1) and not fake_cuda.python_calls(stage)
    forward = fake_cuda.launches("forward")
    assert (forward["row_scales_batch"], forward["quantize_pointwise"], forward["quantize_plain"]) == (1, 1, 1)
