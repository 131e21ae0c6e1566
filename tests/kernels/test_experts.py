"""The kernels of a whole expert layer, each against its reference."""

import itertools
import math

import pytest
import torch

from fp8pass.kernels.experts import matmul, routing, rows, transposes, wgrad
from fp8pass.kernels.experts.gates import GEGLU, Gate
from tests.kernels.cases import BF16, E4M3, assert_same_bits
from tests.sanitizer import assert_no_bad_access

CLAMPED = Gate(1.702, 0.0, 1.5, 1.0, 1.0)
TOKENS, CHOSEN, EXPERTS = 70, 2, 3


def on(device, function, *arguments, **options):
    found = function(*(a.to(device) if torch.is_tensor(a) else a for a in arguments), **options)
    return found.cpu() if torch.is_tensor(found) else [tensor.cpu() for tensor in found]


def plan_of(height, tokens=TOKENS):
    """The second expert is empty, the first has most pairs, and some pairs have no expert."""
    choices = torch.tensor([0] * 17 + [2, 2, EXPERTS])[torch.randint(20, (tokens * CHOSEN,))]
    return routing.RowLayout(*routing.route_reference(choices, EXPERTS, height))


def assert_near(got, want, budget):
    assert want.float().norm() > 0 and (got.float() - want.float()).norm() <= budget * want.float().norm()


@pytest.fixture
def hopper(kernel_device):
    if kernel_device == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the experts' matmuls need compute capability 9")
    return kernel_device


@pytest.mark.parametrize(
    ("count", "experts", "height", "span"),
    [(1, 1, 16, (0, 1)), (8, 128, 16, (0, 128)), (70, 32, 128, (-1, 34)), (40, 200, 16, (7, 8))],
    ids=["one pair", "one token", "missing experts", "one expert takes all"],
)
def test_plans_match_the_reference(kernel_device, monkeypatch, count, experts, height, span):
    if kernel_device == "cuda":
        count *= 3000 if count > 8 else 1
    else:  # the interpreter sorts slowly
        for name, value in {"_STEP": 32, "_SHORT_STEP": 16, "_MOST_PROGRAMS": 2}.items():
            monkeypatch.setattr(routing, name, value)
    choices = torch.randint(*span, (count,))
    want = routing.route_reference(choices, experts, height)
    assert_same_bits(on(kernel_device, routing.route, choices, experts, height), want)
    kept = choices < experts
    assert torch.equal(want[2][want[0][kept] // height].long(), choices[kept].clamp(min=0))


@pytest.mark.parametrize("weighted", [False, True])
def test_combining_skips_pairs_that_have_no_row(kernel_device, weighted):
    plan = plan_of(16, 20)
    y = torch.randn(plan.pairs.numel(), 48).bfloat16().masked_fill(plan.pairs.view(-1, 1) < 0, math.nan)
    arguments = (y, plan.rows, torch.rand(20, CHOSEN) if weighted else None, CHOSEN, torch.float32)
    assert_near(on(kernel_device, routing.combine, *arguments), routing.combine_reference(*arguments), 1e-6)


MATMULS = [
    (128, CHOSEN, (), "channel", 272, 144),
    (128, 0, (), "expert", 48, 256),
    (128, CHOSEN, Gate(), "channel", 288, 128),
    (128, CHOSEN, CLAMPED, "channel", 96, 48),
    (128, CHOSEN, CLAMPED, "channel", 352, 176),
    (64, CHOSEN, CLAMPED, "channel", 160, 48),
    (64, 0, (), None, 144, 48),
    (16, CHOSEN, GEGLU, "channel", 96, 144),
    (64, CHOSEN, Gate(), "block", 256, 256),
    (128, 0, (), "block", 256, 128),
    (16, CHOSEN, CLAMPED, "block", 256, 256),
    (128, CHOSEN, Gate(), "block", 768, 384),
    (128, CHOSEN, CLAMPED, "block", 768, 256),
    (64, CHOSEN, CLAMPED, "block", 256, 256),
    (128, 0, (), "block", 384, 384),
]


@pytest.mark.parametrize(("height", "chosen", "gate", "scales", "n", "k"), MATMULS)
def test_matmuls_match_the_reference(hopper, height, chosen, gate, scales, n, k):
    plan, blocked = plan_of(height), scales == "block"
    a = torch.randn(TOKENS if chosen else plan.pairs.numel(), k).to(E4M3)
    a_scale = torch.rand((k // 128, len(a)) if blocked else (len(a), 1)) + 0.5
    w = torch.randn(EXPERTS, n, k).to(E4M3).unflatten(1, (2 if gate and not gate.interleaved else 1, -1))
    shape = {"channel": (n,), "expert": (1,), "block": (n // 128, k // 128)}.get(scales)
    w_scale = shape and (torch.rand(EXPERTS, *shape) + 0.2) / 8
    bias = torch.randn(EXPERTS, n).bfloat16() if gate == CLAMPED or n == 272 else None
    arguments = (a, a_scale, w, w_scale, bias, *plan[1:], chosen, gate, blocked, 2)
    live = plan.pairs.flatten() >= 0
    got = on(hopper, matmul.expert_matmul, *arguments)
    assert_near(got[live], matmul.expert_matmul_reference(*arguments)[live], 3e-3)


@pytest.mark.parametrize("height", [16, 128])
def test_block_scales_of_very_different_sizes_neither_overflow_nor_vanish(hopper, height):
    """Each token has one sequence of scales. A strip of zeros has the smallest one."""
    least, nan = 2.0**-126, math.nan
    sequences = [(1e20, 1e-20, 1e-30, 1), (1e-30, 1e-20, 1, 1e20), (1, least, least, 1), (1e-25,) * 4, (1, -1, 1, 1)]
    a_scale = torch.tensor([*sequences, (least,) * 4, (1, nan, 1, 1)]).t().contiguous()
    a = torch.randn(7, 512).masked_fill(a_scale.t().repeat_interleave(128, 1) == least, 0).to(E4M3)
    w, w_scale = torch.randn(1, 1, 256, 512).to(E4M3), torch.tensor([[[1e-4, 1, 1e-2, 1e-3], [1, 0, 1e-4, 1e-2]]])
    _, *plan = routing.route_reference(torch.zeros(7), 1, height)
    arguments = (a, a_scale, w, w_scale, None, *plan, 1, (), True, 2)
    got, want = on(hopper, matmul.expert_matmul, *arguments), matmul.expert_matmul_reference(*arguments)
    for row, half in itertools.product(range(len(sequences)), (slice(128), slice(128, 256))):
        largest = want[row, half].abs().max()
        assert_near(got[row, half] / largest, want[row, half] / largest, 8e-3)
    assert not got[5].any() and got[6].isnan().all()


def assert_same_rows(got, want, live):
    torch.testing.assert_close(got[1][live], want[1][live], rtol=1e-5, atol=0)
    assert_near(got[0].float()[live], want[0].float()[live], 4e-3)


@pytest.mark.parametrize(
    ("gate", "scaling", "extras"),
    [(Gate(), rows.POWER_OF_TWO, True), (CLAMPED, rows.EXACT, True), (GEGLU, rows.UNQUANTIZED, False)],
)
def test_activations_and_their_gradients_match_the_reference(kernel_device, gate, scaling, extras):
    plan = plan_of(16, 10)
    live, count = plan.pairs.flatten() >= 0, plan.pairs.numel()
    h, grad = torch.randn(count, 96).bfloat16() * 2, torch.randn(count, 48).bfloat16()
    weights, folded = (torch.rand(10, CHOSEN), torch.rand(EXPERTS, 96)) if extras else (None, None)
    arguments = (h, weights, plan.pairs, gate, scaling)
    assert_same_rows(on(kernel_device, rows.activate, *arguments), rows.activate_reference(*arguments), live)
    arguments = (h, grad, weights, folded, plan.pairs, plan.owners, gate, scaling)
    got, want = on(kernel_device, rows.activate_backward, *arguments), rows.activate_backward_reference(*arguments)
    assert_same_rows(got, want, live)
    assert_near(got[2][live], want[2][live], 1e-5)


@pytest.mark.parametrize("gate", [Gate(), CLAMPED, GEGLU])
def test_the_reference_gradient_is_autograds(gate):
    h, grad = torch.randn(9, 32, dtype=torch.float64).mul(2).requires_grad_(), torch.randn(9, 16, dtype=torch.float64)
    torch.testing.assert_close(gate.backward(h, grad), torch.autograd.grad(gate(h), h, grad)[0])


def test_a_clamp_does_not_hide_a_nan(kernel_device):
    plan, h = routing.RowLayout(*routing.route_reference(torch.zeros(3), 1, 16)), torch.ones(16, 32, dtype=BF16)
    h[0, 0] = h[1, 1] = math.nan
    _, scale = on(kernel_device, rows.activate, h, None, plan.pairs, CLAMPED, rows.POWER_OF_TWO)
    assert scale[:3, 0].isnan().tolist() == [True, True, False]


def test_spreading_matches_the_reference(kernel_device):
    plan = plan_of(16, 10)
    arguments = (torch.randn(10, 48).bfloat16(), torch.rand(EXPERTS, 48), plan.pairs, plan.owners, CHOSEN)
    live = plan.pairs.flatten() >= 0
    assert_same_rows(on(kernel_device, rows.spread, *arguments), rows.spread_reference(*arguments), live)


@pytest.mark.parametrize(("dtype", "factors"), [(BF16, 1), (torch.float32, 144), (E4M3, 0)])
def test_transposed_stacks_match_the_reference(kernel_device, dtype, factors):
    stack, factor = torch.randn(2, 80, 144).to(dtype), 2.0 ** torch.randint(7, (2, factors)) if factors else None
    got = on(kernel_device, transposes.transpose_stack, stack, factor)
    assert_same_bits([got], [transposes.transpose_stack_reference(stack, factor)])


@pytest.mark.parametrize(("tokens", "longest", "dtype"), [(100, 48, BF16), (350, 2, torch.float32)])
def test_weight_gradients_match_the_reference_and_the_plain_sum(hopper, monkeypatch, tokens, longest, dtype):
    monkeypatch.setattr(wgrad, "LONGEST_SUM", longest)
    plan, (m, n) = plan_of(wgrad.HEIGHT, tokens), (144, 48)
    used, padding = int(plan.ends[-1]), plan.pairs.view(-1, 1) < 0
    x, x_scale = (torch.randn(tokens, m) * 64).to(E4M3), 2.0 ** torch.randint(-40, -36, (tokens, 1))
    y = (torch.randn(len(padding), n) * 64).masked_fill(padding, math.nan).to(E4M3)
    y_scale = (2.0 ** torch.randint(-9, -5, padding.shape)).masked_fill(padding, math.nan)
    arguments = (x_scale, y_scale, plan.pairs, plan.ends, CHOSEN)
    got, want = on(hopper, wgrad.balance_experts, *arguments), wgrad.balance_experts_reference(*arguments)
    assert_same_bits([got[0][:used], got[1][:used], got[2]], [want[0][:used], want[1][:used], want[2]])
    operands = []
    for arguments in ((x, want[0], plan.pairs, CHOSEN), (y, want[1], plan.pairs, 0)):
        operands.append(on(hopper, transposes.transpose_tiles, *arguments))
        end = used * arguments[0].shape[1]
        assert_same_bits([operands[-1][:end]], [transposes.transpose_tiles_reference(*arguments)[:end]])
    arguments = (*operands, want[2], plan.ends, m, n, dtype, 2)
    got = on(hopper, wgrad.expert_wgrad, *arguments)
    assert_near(got, wgrad.expert_wgrad_reference(*arguments), 3e-3)
    own = (plan.pairs[: plan.ends[0]].flatten() >= 0).nonzero()[:, 0]
    plain = (x.float() * x_scale)[plan.pairs.flatten()[own] // CHOSEN].t() @ (y.float() * y_scale)[own]
    assert_near(got[0], plain, 4e-3)
    assert not got[1].any()


def check_the_rows_kernels():
    with pytest.MonkeyPatch.context() as patch:
        test_plans_match_the_reference("cuda", patch, 8, 128, 16, (0, 128))
    choices = torch.randint(-1, 7, (1500,))
    assert_same_bits(on("cuda", routing.route, choices, 5, 128), routing.route_reference(choices, 5, 128))
    test_combining_skips_pairs_that_have_no_row("cuda", True)
    test_activations_and_their_gradients_match_the_reference("cuda", CLAMPED, rows.EXACT, True)
    test_activations_and_their_gradients_match_the_reference("cuda", Gate(), rows.POWER_OF_TWO, True)
    test_spreading_matches_the_reference("cuda")
    test_transposed_stacks_match_the_reference("cuda", torch.float32, 144)


def check_the_matmuls():
    for case in MATMULS:
        test_matmuls_match_the_reference("cuda", *case)


def check_the_weight_gradients():
    with pytest.MonkeyPatch.context() as patch:
        test_weight_gradients_match_the_reference_and_the_plain_sum("cuda", patch, 350, 2, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("check", [check_the_rows_kernels, check_the_matmuls, check_the_weight_gradients])
def test_compute_sanitizer_finds_nothing_on_ragged_shapes(hopper, check):
    assert_no_bad_access(check)
