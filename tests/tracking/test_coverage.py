"""No silent miss."""

import inspect
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fp8pass
from fp8pass._torch import dynamo
from fp8pass.layers.structure import Structure
from fp8pass.tracking import names
from tests.harness import Block, Module, Net, block_layers, fp8_warnings


def run_twice(call, x=None):
    """The warnings that the first two forwards give; a third must add none."""
    x = torch.randn(4, 32, requires_grad=True) if x is None else x
    with fp8_warnings() as messages:
        call(x)
        call(x)
        first = list(messages)
        call(x)
    assert messages == first
    return first


class EagerBlock(Block):
    forward = torch.compiler.disable(Block.forward)


def test_layers_in_an_eager_frame_are_named_once_as_the_second_forward_begins(graphs):
    model, backend = Net(), fp8pass.fp8_backend("blocks")
    model.blocks[1] = EagerBlock()
    (message,) = run_twice(torch.compile(model, backend=backend))
    assert "blocks.1.a, blocks.1.b" in message and "TORCH_LOGS=graph_breaks" in message
    assert backend.report().converted == block_layers(0)
    assert "never reached the backend" in backend.report().skipped["blocks.1.a"]


@pytest.mark.parametrize("regional", [False, True])
def test_the_warning_does_not_wait_for_the_first_forwards_frames_to_die(graphs, regional):
    """The traceback of a graph break keeps the stack in this way, until the next full collection."""
    model, backend, kept = Net(), fp8pass.fp8_backend("blocks"), []

    class Keeping(Block):
        @torch.compiler.disable
        def forward(self, x):
            kept.append(inspect.currentframe())
            return super().forward(x)

    model.blocks[1] = Keeping()
    (model.blocks[0] if regional else model).compile(backend=backend)
    (message,) = run_twice(model)
    assert "(blocks.1.a, blocks.1.b)" in message and backend.report().converted == block_layers(0)
    assert not backend.coverage.watches  # so later calls look at no stack


def test_naming_layers_keeps_no_tensor_of_the_training_loop_alive(graphs):
    class Loop:
        def run(self, model, keeps_locals):
            batch = torch.randn(4, 32)
            kept, reference = locals() if keeps_locals else {}, weakref.ref(batch)
            model(batch.clone())
            del batch
            return reference() is None, "batch" in kept

    for keeps_locals in (False, True):
        model, backend = Net(), fp8pass.fp8_backend("blocks")
        for block in model.blocks:
            block.compile(backend=backend)
        assert Loop().run(model, keeps_locals) == (not keeps_locals, keeps_locals)


def test_a_block_has_one_guard_of_ours_however_many_linears(graphs, monkeypatch):
    sources, install = [], dynamo.install_guard
    monkeypatch.setattr(dynamo, "install_guard", lambda *args: sources.append(args[0].name) or install(*args))
    model, backend = Net(3), fp8pass.fp8_backend("blocks")
    for block in model.blocks:
        block.compile(backend=backend)
    model(torch.randn(4, 32, requires_grad=True))
    assert [name for name in sources if name.startswith("L")] == ["L['self']"]
    assert backend.report().converted == block_layers(0, 1, 2)


def test_the_model_is_surveyed_as_often_at_any_depth(graphs, monkeypatch):
    def surveys(depth):
        made = []
        torch.compiler.reset()
        monkeypatch.setattr(names, "Structure", lambda root: made.append(root) or Structure(root))
        model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)) for _ in range(depth)))
        torch.compile(model, backend=fp8pass.fp8_backend("nothing", model=model))(torch.randn(4, 32))
        return len(made)

    with fp8_warnings():
        assert surveys(2) == surveys(8) == 1


def test_another_thread_does_not_end_the_first_forward(graphs):
    def forward(m, x):
        x = m.first(x)
        with ThreadPoolExecutor(1) as pool:
            x = pool.submit(m.first, x).result()
        return m.last(x)

    model, backend = Module(forward, first=Block(), last=Block()), fp8pass.fp8_backend("")
    for block in model.children():
        block.compile(backend=backend)
    assert not run_twice(model)
    assert backend.report().converted == ["first.a", "first.b", "last.a", "last.b"]


def test_a_compiled_function_is_audited_too(graphs):
    model = Net()
    model.blocks[1] = EagerBlock()

    def step(x):
        return model.blocks[1](model.blocks[0](x))

    (message,) = run_twice(torch.compile(step, backend=fp8pass.fp8_backend("blocks")))
    assert "blocks.1.a" in message


def test_a_layer_outside_the_compiled_blocks_is_named(graphs):
    model, backend = Net(), fp8pass.fp8_backend("")
    for block in model.blocks:
        block.compile(backend=backend)
    (message,) = run_twice(model)
    assert "(head)" in message and "outside the compiled code" in message


def test_a_layer_that_the_forward_never_calls_is_listed_without_a_warning(graphs):
    model, backend = Net(), fp8pass.fp8_backend("")
    model.spare = nn.Linear(32, 32)
    assert not run_twice(torch.compile(model, backend=backend))
    assert backend.report().skipped == {"spare": "not called in the forward passes so far"}


def test_a_weight_that_goes_into_another_op_is_named(graphs):
    model = Module(lambda m, x: m.a(m.b.weight @ x.t() @ x), a=nn.Linear(32, 32), b=nn.Linear(32, 32))
    (message,) = run_twice(torch.compile(model, backend=fp8pass.fp8_backend("")))
    assert "(b)" in message and "does not rewrite" in message


def test_blocks_past_the_recompile_limit_are_named_with_the_cause(graphs):
    model = Net(3)
    backend = fp8pass.fp8_backend(
        "blocks", recipe={r"\.0\.": "rowwise", r"\.1\.": "tensorwise", "": "rowwise_fp8_wgrad"}
    )
    for block in model.blocks:
        block.compile(backend=backend)
    with torch._dynamo.config.patch(recompile_limit=2):
        (message,) = run_twice(model)
    assert "blocks.2.a" in message and "recompile_limit" in message
    assert (
        backend.report().converted == block_layers(0, 1) and "recompile limit" in backend.report().skipped["blocks.2.b"]
    )


def test_using_up_the_recompile_limit_on_shapes_warns_before_fp8_is_lost(graphs):
    backend = fp8pass.fp8_backend("blocks")
    compiled = torch.compile(Net(1), backend=backend, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2), fp8_warnings() as messages:
        compiled(torch.randn(2, 32))
        assert not messages
        for tokens in (3, 4, 5):
            compiled(torch.randn(tokens, 32))
    assert len(messages) == 1 and "recompile limit" in messages[0] and "recompile limit" in str(backend.report())


@pytest.mark.parametrize("regional", [False, True])
def test_a_filter_that_matches_nothing_warns_and_shows_real_names(graphs, regional):
    model, backend = Net(), fp8pass.fp8_backend("layers")
    for part in model.blocks if regional else [model]:
        part.compile(backend=backend)
    (message,) = run_twice(model)
    assert "filter='layers' selects no layer" in message and "'blocks.0.a'" in message


def test_the_cpu_gets_one_notice(graphs):
    compiled = torch.compile(Net(), backend=fp8pass.fp8_backend("blocks"), dynamic=False)
    with pytest.warns(fp8pass.Fp8Warning, match="no speed-up") as caught:
        compiled(torch.randn(2, 32)), compiled(torch.randn(3, 32))
    assert len([warning for warning in caught if warning.category is fp8pass.Fp8Warning]) == 1


def test_a_backend_that_was_never_called_says_so():
    assert "No linear layer has run" in str(fp8pass.fp8_backend().report())
