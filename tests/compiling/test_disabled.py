import contextlib
import copy
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fp8pass
from tests.harness import QUANTIZED, Net, assert_close, block_layers, error, fp8_warnings, results


def convert(model):
    return fp8pass.convert_linears_to_fp8(model, multi_kernel=False)


def in_place(model):
    fp8pass.compile_(model, strict=True)
    return model


ROUTES = {
    "compile_": in_place,
    "backend": lambda model: torch.compile(model, backend=fp8pass.fp8_backend()),
    "converted": convert,
    "converted and compiled": lambda model: torch.compile(convert(model), backend="eager", fullgraph=True),
    "converted and compile_": lambda model: in_place(convert(model)),
}


@pytest.mark.parametrize("disabled_first", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_layers_keep_their_precision_and_switching_compiles_nothing(captured, route, disabled_first):
    model, x = Net(), torch.randn(20, 32)
    want, call = results(model, x), ROUTES[route](model)

    def check(disabled):
        if disabled:
            with fp8pass.disabled():
                assert_close(results(model, x, call=call), want, 1e-6)
        else:
            assert error(results(model, x, call=call)["output"], want["output"]) > QUANTIZED

    with fp8_warnings() as messages:
        check(disabled_first), check(not disabled_first)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(True), check(False), check(True)
    assert not messages


def test_the_report_does_not_count_disabled_calls(captured):
    model, x = Net(), torch.randn(20, 32)
    backend = fp8pass.compile_(model, strict=True)
    fp8pass.disabled()(model)(x)
    assert backend.report().converted == []
    model(x)
    assert backend.report().converted == block_layers(0, 1)


def test_frozen_layers_stay_frozen(graphs):
    model, x = Net(), torch.randn(20, 32)
    plain = copy.deepcopy(model)
    fp8pass.quantize_(model, "float8")
    want = model(x)
    with fp8pass.disabled():
        assert torch.equal(model(x), want) and error(in_place(model)(x), want) < 1e-3
    assert error(want, plain(x)) > QUANTIZED


def test_it_nests_ends_at_an_error_and_leaves_other_threads_alone():
    model, x = convert(Net()), torch.randn(20, 32)
    fp8 = model(x)
    with pytest.raises(KeyError), fp8pass.disabled(), ThreadPoolExecutor(1) as pool:
        with fp8pass.disabled():
            exact = model(x)
        assert torch.equal(model(x), exact) and torch.equal(pool.submit(model, x).result(), fp8)
        raise KeyError
    assert torch.equal(model(x), fp8) and not torch.equal(fp8, exact)


class OtherLibrarysCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(gradient)
        return None, x.grad


reentrant, plain = (functools.partial(checkpoint, use_reentrant=value) for value in (True, False))
CHECKPOINTS = [
    reentrant,
    plain,
    OtherLibrarysCheckpoint.apply,
    lambda function, x: reentrant(functools.partial(plain, function), x),
    lambda function, x: plain(functools.partial(reentrant, function), x),
]


def gradients(model, call, x, forward_disabled, backward_disabled):
    model.zero_grad()
    x = x.detach().requires_grad_()
    with fp8pass.disabled() if forward_disabled else contextlib.nullcontext():
        loss = call(x).square().sum()
    with fp8pass.disabled() if backward_disabled else contextlib.nullcontext():
        loss.backward()
    return {"x": x.grad} | {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("route", ["compile_", "backend", "converted"])
def test_a_recomputation_has_the_precision_of_its_forward(captured, route, device):
    """On a GPU the backward runs on a thread of autograd's own."""
    model, x = Net().to(device), torch.randn(32, 32, device=device)
    exact = gradients(model, model, x, False, False)
    call = ROUTES[route](model) if device == "cpu" else convert(model)
    fp8 = gradients(model, call, x, False, False)
    assert error(fp8["x"], exact["x"]) > QUANTIZED
    for run, forward, backward in itertools.product(CHECKPOINTS, (False, True), (False, True)):
        got = gradients(model, functools.partial(run, call), x, forward, backward)
        assert_close(got, exact if forward else fp8, 1e-5)


@pytest.mark.parametrize("run", CHECKPOINTS)
def test_it_may_cover_only_the_end_of_a_checkpoint(run):
    model, x = convert(Net()), torch.randn(20, 32)

    def mixed(x):
        x = x * model(x).mean()
        with fp8pass.disabled():
            return OtherLibrarysCheckpoint.apply(model, x)

    want = gradients(model, mixed, x, False, False)
    assert_close(gradients(model, functools.partial(run, mixed), x, False, True), want, 1e-5)


def test_it_can_be_entered_in_compiled_code(captured):
    model, x = Net(), torch.randn(20, 32)
    want = model(x)

    def both(x):
        with fp8pass.disabled():
            exact = model(x)
        return exact, model(x)

    compiled = torch.compile(both, backend=fp8pass.fp8_backend(model=model))
    for _ in range(2):
        exact, fp8 = compiled(x)
        assert error(exact, want) < 1e-6 and error(fp8, want) > QUANTIZED
