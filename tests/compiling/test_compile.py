import copy

import peft
import pytest
import torch
from torch import nn

import fp8pass
from tests import zoo
from tests.harness import QUANTIZED, Net, assert_close, block_layers, eager_fp8, error, fp8_warnings, results
from tests.test_zoo import compare, linears
from tests.tracking.test_coverage import EagerBlock
from tests.tracking.test_names import BrokenLoop


@pytest.mark.parametrize(("regional", "count"), [(False, 1), (True, 3)])
def test_compiling_in_place_converts_the_named_layers_and_changes_no_key(graphs, regional, count):
    model, x, names = Net(6), torch.randn(20, 32), [*block_layers(1, 4), "head"]
    keys, exact = list(model.state_dict()), results(eager_fp8(model, names), x)
    backend = fp8pass.compile_(model, r"\.[14]\.|head", regional=regional, strict=True)
    assert_close(results(model, x), exact, 2e-3)
    assert backend.report().converted == names and graphs.count == count
    assert list(model.state_dict()) == keys and type(model) is Net
    assert error(copy.deepcopy(model)(x), exact["output"]) > QUANTIZED  # a copy is the plain model


@pytest.mark.parametrize("regional", [False, True])
def test_a_bare_sequential_is_compiled(graphs, regional):
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))
    backend = fp8pass.compile_(model, regional=regional)
    model(torch.randn(4, 32))
    assert backend.report().converted == ["0", "2"] and graphs.forward["_scaled_mm"] == 2


def test_regional_reaches_the_head_after_a_break_in_the_loop(graphs):
    model = BrokenLoop()
    backend = fp8pass.compile_(model, "", regional=True, strict=True)
    model(torch.randn(4, 32))
    assert backend.report().converted == [*block_layers(0, 1), "head"]


def test_a_model_that_never_reaches_the_backend_warns_or_raises(graphs):
    model = EagerBlock()
    fp8pass.compile_(model, "")
    with fp8_warnings() as messages:
        model(torch.randn(4, 32)), model(torch.randn(4, 32))
    assert len(messages) == 1 and "(a, b)" in messages[0]
    fp8pass.compile_(model, "", strict=True)
    with pytest.raises(RuntimeError, match=r"never reached the backend.*\(a, b\).*strict=False"):
        model(torch.randn(4, 32))


def test_bad_arguments_raise_before_the_model_changes():
    model = Net()
    for options in ({"mode": "fastest"}, {"recipe": "rowise"}, {"recipie": "rowwise"}):
        with pytest.raises((RuntimeError, ValueError, TypeError), match=r"fastest|rowise|recipie"):
            fp8pass.compile_(model, **options)
    assert model._compiled_call_impl is None
    with pytest.raises(TypeError, match="for a function, use fp8_backend"):
        fp8pass.compile_(lambda x: x)


@pytest.mark.parametrize("regional", [False, True])
def test_transformers_gradient_checkpointing_works(graphs, device, regional):
    model, call = zoo.llama()
    model.to(device).gradient_checkpointing_enable()
    want = results(model, call=lambda: call(model, device))
    backend = fp8pass.compile_(model, "layers", regional=regional, strict=True, when="always")
    compare(results(model, call=lambda: call(model, device)), want)
    assert set(backend.report().converted) == linears(model)
    assert not getattr(torch._dynamo.config, fp8pass._torch.dynamo.CHECKPOINT_FLAG)


@pytest.mark.parametrize("regional", [False, True])
def test_the_bare_backend_converts_checkpointed_transformers_or_names_the_remedy(graphs, regional):
    """Which of the two depends on the versions of transformers and torch."""
    (model, call), backend = zoo.llama(), fp8pass.fp8_backend("layers")
    model.gradient_checkpointing_enable()
    for part in model.model.layers if regional else [model]:
        part.compile(backend=backend)
    with fp8_warnings() as messages:
        call(model, "cpu"), call(model, "cpu")
    converted = set(backend.report().converted) == linears(model)
    assert converted or "fp8pass.compile_(model" in str(backend.report())
    if graphs.count:  # a backend that Dynamo never calls has no moment at which to warn
        assert len(messages) == (not converted) and all("fp8pass.compile_(model" in message for message in messages)
    assert graphs.count or regional


def test_a_side_effect_in_a_checkpoint_is_what_the_remedy_cures(graphs):
    class Recording(Net):
        gradient_checkpointing = True

        def forward(self, x):
            seen = []
            for block in self.blocks:
                x = torch.utils.checkpoint.checkpoint(
                    lambda x, block=block: seen.append(1) or block(x), x, use_reentrant=False
                )
            return x

    model, x = Recording(), torch.randn(4, 32, requires_grad=True)
    with fp8_warnings() as messages:
        compiled = torch.compile(lambda x: model(model.head.weight.sum() * x), backend=fp8pass.fp8_backend("blocks"))
        compiled(x), compiled(x)
    assert len(messages) == 1 and "use fp8pass.compile_(model" in messages[0]
    backend = fp8pass.compile_(model, "blocks", strict=True)
    model(x).sum().backward()
    assert backend.report().converted == block_layers(0, 1)


@pytest.mark.parametrize("name", ["Llama", "T5"])
def test_generate_runs_every_matched_layer_in_fp8(graphs, name):
    model = zoo.ZOO[name][0]()[0].eval()
    options = {
        "max_new_tokens": 3,
        "min_new_tokens": 3,
        "use_cache": True,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    want = model.generate(zoo.tokens(), **options)
    backend = fp8pass.compile_(model, strict=True)
    got = model.generate(zoo.tokens(), **options)
    assert set(backend.report().converted) == linears(model)
    assert QUANTIZED < error(got.logits[0], want.logits[0]) < 0.15 and got.sequences.shape == want.sequences.shape


def test_lora_keeps_adapters_precise_and_every_change_shows(graphs):
    def config(rank):
        return peft.LoraConfig(r=rank, target_modules=["a", "b"], init_lora_weights=False)

    model, x = peft.get_peft_model(Net(), config(4)), torch.randn(20, 32)
    backend = fp8pass.compile_(model, "blocks", strict=True)

    def check():
        reference = fp8pass.convert_linears_to_fp8(copy.deepcopy(model), filter="blocks", multi_kernel=False)
        got = results(model, x)
        assert_close(got, results(reference, x), 0.01)
        return got["output"]

    outputs = [check()]
    model.add_adapter("second", config(16))
    model.set_adapter("second")
    outputs.append(check())
    model.base_model.model.blocks[0].a.set_scale("second", 3.0)
    outputs.append(check())
    with model.disable_adapter():
        outputs.append(check())
    assert all(error(a, b) > 0.05 for index, a in enumerate(outputs) for b in outputs[:index])
    report = backend.report()
    assert report.converted == [f"base_model.model.{name}" for name in block_layers(0, 1)]
    assert "LoRA adapter" in report.skipped["base_model.model.blocks.0.a.lora_A.second"]
    matmuls = graphs.backward["_scaled_mm"] + graphs.backward["fp8pass.adapted_matmul"]
    assert matmuls == 2 * len(graphs.modules["backward"])  # each graph is a block, whose base has no weight gradient
