"""What `compile_(model)` compiles when it is given no option."""

import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8pass
from fp8pass.compiling import routes
from tests import zoo
from tests.harness import Block, Net, assert_close, block_layers, calls, count_ops, eager_fp8, op_name, results
from tests.tracking.test_names import BrokenBlock


def block_graphs(captured):
    return [gm for gm in captured if count_ops(gm)["fp8pass.linear"]]


def llama(**options):
    return zoo.llama(**{"num_hidden_layers": 3, "use_cache": True, **options})[0]


def step(model, length=9, **options):
    tokens = torch.randint(1, 128, (2, length))
    model(input_ids=tokens, labels=tokens, **options).loss.backward()


@pytest.mark.parametrize("adapters", [False, True])
def test_blocks_compile_once_and_the_head_shares_a_graph_with_its_loss(captured, adapters):
    model = llama()
    if adapters:
        model.enable_input_require_grads()
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    backend = fp8pass.compile_(model, exclude="lm_head", strict=True)
    step(model)
    with torch.compiler.set_stance("fail_on_recompile"):
        step(model)
    block, norm, tail = captured
    (attention,) = [node for node in calls(block) if op_name(node) == "scaled_dot_product_attention"]
    assert attention.kwargs["is_causal"] is True and attention.kwargs["attn_mask"] is None
    assert count_ops(norm)["rsqrt"] == 1 and (count_ops(tail)["linear"], count_ops(tail)["cross_entropy"]) == (1, 1)
    assert len(backend.report().converted) == 21


def test_padded_batches_of_any_length_take_two_graphs(captured):
    model = llama()
    fp8pass.compile_(model, strict=True)
    for length in (16, 9, 24, 13, 32):
        mask = torch.ones(2, length, dtype=torch.long)
        mask[0, -2:] = 0
        step(model, length, attention_mask=mask)
    assert len(block_graphs(captured)) <= 2


@pytest.mark.parametrize("before", [False, True])
def test_transformers_checkpointing_goes_inside_the_block(captured, before):
    model = llama()
    if before:
        model.gradient_checkpointing_enable()
    fp8pass.compile_(model, strict=True)
    if not before:
        model.gradient_checkpointing_enable()
    step(model)
    (block,) = block_graphs(captured)
    assert count_ops(block)["tag_activation_checkpoint"] == 1


class Checkpointing(Net):
    reentrant = False

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


@pytest.mark.parametrize("case", ["plain", "hooked", "reentrant", "broken"])
def test_a_checkpoint_in_the_models_own_loop_goes_inside_where_it_can(graphs, case):
    model, x, seen = Checkpointing(3, BrokenBlock if case == "broken" else Block), torch.randn(20, 32) / 4, []
    model.reentrant = case == "reentrant"
    exact = results(eager_fp8(model, block_layers(0, 1, 2)), x)
    if case == "hooked":
        model.blocks[1].register_forward_pre_hook(lambda module, args: seen.append(module))
        model.blocks[1].register_forward_hook(lambda module, args, output: seen.append(module))
    backend = fp8pass.compile_(model, "blocks", strict=True)
    assert_close(results(model, x), exact, 2e-3)
    assert backend.report().converted == block_layers(0, 1, 2)
    assert graphs.before["tag_activation_checkpoint"] == (case in ("plain", "hooked"))
    assert seen == [model.blocks[1]] * 2 * (case == "hooked")  # the backward does not run the block again


def bart():
    sizes = {"d_model": 32, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "encoder_layers": 2, "decoder_layers": 4}
    return hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=128, **sizes))


@pytest.mark.parametrize(
    ("build", "cache", "most"),
    [(lambda: llama(num_hidden_layers=4), None, 3), (lambda: llama(num_hidden_layers=4), "static", 2), (bart, None, 4)],
    ids=["dynamic cache", "static cache", "encoder-decoder"],
)
def test_generate_shares_code_between_layers(captured, build, cache, most):
    model = build().eval()
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    reference = fp8pass.convert_linears_to_fp8(copy.deepcopy(model), filter="layers", multi_kernel=False)
    want = reference.generate(zoo.tokens(), cache_implementation=cache, **options)
    fp8pass.compile_(model, "layers", strict=True)
    got = model.generate(zoo.tokens(), cache_implementation=cache, **options)
    assert_close(dict(enumerate(got.logits)), dict(enumerate(want.logits)), 1e-5)
    assert 2 <= len(block_graphs(captured)) <= most


def test_a_block_that_computes_with_its_index_gets_its_own_value(graphs):
    class Indexed(Block):
        def forward(self, x):
            return super().forward(x) / (self.layer_idx + 1) + (0.5, 0.0, -1.0)[self.layer_idx]

    model, x = Net(3, Indexed), torch.randn(20, 32) / 4
    for index, block in enumerate(model.blocks):
        block.layer_idx = index
    exact = results(eager_fp8(model, block_layers(0, 1, 2)), x)
    fp8pass.compile_(model, "blocks")
    assert_close(results(model, x), exact, 2e-3)


def names(model, modules):
    return [name for name, module in model.named_modules() if module in modules]


@pytest.mark.parametrize(
    ("name", "outer", "eager"),
    [
        ("Llama", [""], ["model"]),
        ("BERT", [""], ["bert", "bert.encoder"]),
        ("Flux", [], [""]),
    ],
)
def test_only_a_module_that_computes_a_loss_is_compiled_around_the_blocks(name, outer, eager):
    model = zoo.ZOO[name][0]()[0]
    route = routes.fastest(model, set())
    assert (names(model, route.around_blocks), names(model, route.eager)) == (outer, eager)


def test_blocks_are_found_in_lists_of_lists_and_below_unique_stages():
    pairs = nn.ModuleList(nn.ModuleList([Block(), Block()]) for _ in range(2))
    assert len(routes.repeated_blocks(pairs)) == 4
    stages = nn.Sequential(Net(3), nn.Linear(16, 16))
    assert routes.repeated_blocks(stages) == list(stages[0].blocks)
    assert routes.repeated_blocks(Net(1)) == []


def test_another_compile_around_the_model_leaves_the_blocks_in_fp8(graphs):
    model, x = Net(3), torch.randn(20, 32) / 4
    exact = results(eager_fp8(model, block_layers(0, 1, 2)), x)
    fp8pass.compile_(model, "blocks", strict=True)
    assert_close(results(model, x, call=torch.compile(lambda x: model(x) * 1, backend="eager")), exact, 2e-3)


def test_a_pickle_is_the_plain_model_and_a_second_call_replaces_the_first(graphs):
    model, x = Net(), torch.randn(20, 32)
    want = model(x)
    fp8pass.compile_(model, "blocks")
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), want)
    backend = fp8pass.compile_(model, r"blocks\.1", regional=False)
    model(x)
    assert backend.report().converted == block_layers(1) and graphs.count == 1


def test_a_bare_backend_on_the_whole_model_says_what_it_misses(captured):
    model, backend = llama(use_cache=False), fp8pass.fp8_backend()
    torch.compile(model, backend=backend)(zoo.tokens(), attention_mask=torch.ones(2, 9, dtype=torch.long))
    notes = " ".join(backend.report().notes)
    assert "3 blocks of class LlamaDecoderLayer" in notes and "dense mask" in notes and "lm_head was not" in notes
    backend = fp8pass.compile_(model)
    step(model)
    assert [note for note in backend.report().notes if "emulated" not in note] == []


def test_a_compiled_model_is_not_kept_alive(captured):
    model = llama()
    backend, reference = fp8pass.compile_(model), weakref.ref(model.model.layers[0])
    step(model)
    del model
    captured.clear()
    gc.collect()
    assert reference() is None and len(backend.report().converted) == 22
