"""A layer has one name in every compile style, and gets its own verdict even when blocks share code."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import fp8pass
from tests.harness import Block, Module, Net, assert_close, assert_fp8, block_layers, eager_fp8, fp8_warnings, results

DEPTH = 12


class BrokenBlock(Block):
    def forward(self, x):
        h = F.relu(self.a(x)) ** 2
        torch._dynamo.graph_break()
        return x + self.b(h)


class NestedBlock(Block):
    @torch.compiler.nested_compile_region
    def forward(self, x):
        return super().forward(x)


class CheckpointedBlock(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class BrokenLoop(Net):
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
            torch._dynamo.graph_break()
        return self.head(x)


def whole(model, backend):
    return torch.compile(model, backend=backend)


def in_place(model, backend):
    model.compile(backend=backend)


def block_by_block(model, backend):
    for block in model.blocks:
        block.compile(backend=backend)


def wrapped_blocks(model, backend):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(checkpoint_wrapper(block), backend=backend)


def closure(model, backend):
    return torch.compile(lambda x: model(x) * 1, backend=backend)


def method(model, backend):
    model.forward = torch.compile(model.forward, backend=backend)


# The model, how it is compiled, and the graphs that this takes with two verdicts and with one.
STYLES = {
    "whole": (lambda: Net(DEPTH), whole, 1, 1),
    "model.compile()": (lambda: Net(DEPTH), in_place, 1, 1),
    "closure": (lambda: Net(DEPTH), closure, 1, 1),
    "forward method": (lambda: Net(DEPTH), method, 1, 1),
    "block by block": (lambda: Net(DEPTH), block_by_block, 2, 1),
    "wrapped blocks": (lambda: Net(DEPTH), wrapped_blocks, 2, 1),
    "break in the block": (lambda: Net(DEPTH, BrokenBlock), whole, 4, 2),
    "break in the loop": (lambda: BrokenLoop(DEPTH), whole, 2, 1),
    "nested region": (lambda: Net(DEPTH, NestedBlock), whole, 1, 1),
    "checkpoints": (lambda: Net(DEPTH, CheckpointedBlock), whole, 1, 1),
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("chosen", [(0, 5), tuple(range(DEPTH))], ids=["two blocks", "all blocks"])
def test_exactly_the_named_layers_are_converted(graphs, style, chosen):
    build, apply, mixed_graphs, uniform_graphs = STYLES[style]
    model, x = build(), torch.randn(20, 32) / 4
    exact = results(eager_fp8(model, block_layers(*chosen)), x)
    backend = fp8pass.fp8_backend(rf"^blocks\.({'|'.join(map(str, chosen))})\.")
    with fp8_warnings() as messages:
        got = results(model, x, call=apply(model, backend))
    assert_close(dict(zip(exact, got.values(), strict=True)), exact, 2e-3)
    report = backend.report()
    assert report.converted == block_layers(*chosen) and not messages
    assert set(report.skipped) == {"head", *block_layers(*set(range(DEPTH)) - set(chosen))}
    own_graphs = graphs.count - (
        graphs.before["linear"] % 2 if "break" in style else 0
    )  # newer torch compiles the head
    assert own_graphs == (uniform_graphs if len(chosen) == DEPTH else mixed_graphs)


def test_nested_regions_with_equal_verdicts_share_a_body(graphs, device):
    graphs.generate_code = True
    model, x = Net(6, NestedBlock).to(device), torch.randn(20, 32, device=device) / 4
    want = results(model, x)
    backend = fp8pass.fp8_backend(r"blocks\.[1-4]", when="always")
    assert_fp8(results(model, x, call=torch.compile(model, backend=backend)), want)
    assert backend.report().converted == block_layers(1, 2, 3, 4)
    assert (graphs.after["fp8pass.linear"], graphs.after["linear"]) == (2, 3)
    if torch.__version__ < "2.12":  # where a region's multi-kernels would take the names of the outer graph's
        assert "triton.multi_kernel" not in graphs.settings[0]


def test_blocks_called_from_a_function_need_model(graphs):
    def run(model, backend):
        block_by_block(model, backend)
        x = torch.randn(4, 32, requires_grad=True)
        for block in model.blocks:
            x = block(x)
        return backend.report().converted

    with fp8_warnings() as messages:
        assert run(Net(), fp8pass.fp8_backend("blocks")) == []
    assert len(messages) == 1 and "model=" in messages[0]
    model = Net()
    with fp8_warnings() as messages:
        assert run(model, fp8pass.fp8_backend("blocks", model=model)) == block_layers(0, 1)
    assert not messages


@pytest.mark.parametrize("guards_skipped", [False, True])
def test_a_block_that_first_ran_alone_is_renamed_by_its_model_or_reported(graphs, guards_skipped):
    """torch 2.11 by default skips the guards of a module that has passed them before."""
    model, x, backend = Net(), torch.randn(4, 32, requires_grad=True), fp8pass.fp8_backend(r"blocks\.1")
    exact = results(eager_fp8(model, block_layers(1)), x)
    block_by_block(model, backend)
    with torch._dynamo.config.patch(use_recursive_dict_tags_for_guards=guards_skipped), fp8_warnings() as messages:
        model.blocks[1](x)
        messages.clear()
        got = results(model, x)
        model(x)
    if guards_skipped and messages:
        assert "blocks.1.a" in messages[0] and "under another name; pass model=" in messages[0]
    else:
        assert_close(got, exact, 2e-3)
        assert backend.report().converted == block_layers(1)


def test_a_second_model_shares_the_code_and_neither_is_kept_alive(graphs):
    backend, x = fp8pass.fp8_backend("blocks"), torch.randn(4, 32, requires_grad=True)
    models = [Net(), Net(3)]
    for model in models:
        block_by_block(model, backend)
        model(x)
    assert graphs.count == 1 and backend.report().converted == block_layers(0, 1, 2)
    second = weakref.ref(model)
    del models, model
    gc.collect()
    assert second() is None and backend.report().converted == block_layers(0, 1, 2)


def test_a_parameter_passed_to_a_compiled_function_is_named_by_its_module(graphs):
    backend = fp8pass.fp8_backend("second")
    apply = torch.compile(lambda x, weight: F.linear(x, weight), backend=backend)
    model = Module(
        lambda m, x: apply(apply(x, m.first.weight), m.second.weight), first=nn.Linear(32, 32), second=nn.Linear(32, 32)
    )
    model(torch.randn(4, 32, requires_grad=True))
    assert backend.report().converted == ["second"] and graphs.count == 2 and graphs.forward["_scaled_mm"] == 1


def test_a_function_without_modules_names_layers_by_their_variables(graphs):
    backend = fp8pass.fp8_backend("up")
    function = torch.compile(lambda x, up, down: F.linear(F.linear(x, up), down), backend=backend)
    function(torch.randn(4, 32), torch.randn(64, 32), torch.randn(32, 64))
    assert (backend.report().converted, list(backend.report().skipped)) == (["up"], ["down"])
