"""The head's route in transformers' models, under data parallelism, in generated CUDA code and in the cost model."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, distribute_tensor

import fp8pass
from fp8pass.cost import cards
from fp8pass.cost.head import HeadWork, break_even, speedup
from tests.distributed.case import whole
from tests.harness import error
from tests.passes.test_head import CLASSES, OP, batch, compare, language_model, plain, returning, step

H100 = cards.rates_of(cards.named_gpu("H100"))
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
FAMILIES = {
    "llama": {**SIZES, "tie_word_embeddings": True},
    "gemma2": {**SIZES, "final_logit_softcapping": 0.3},
    "phi": SIZES,  # its head has a bias
}


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_models(graphs, family):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, vocab_size=CLASSES, num_hidden_layers=0, **FAMILIES[family])
    model, (ids, labels) = transformers.AutoModelForCausalLM.from_config(config), batch()
    extra = {"num_items_in_batch": torch.tensor(50)} if family == "llama" else {}
    backend = fp8pass.fp8_backend(return_logits=family != "phi")
    compiled = torch.compile(model, backend=backend)
    (exact, _, want), (output, _, got) = (
        step(model, lambda call=call: call(ids, labels=labels, use_cache=False, **extra), (), lambda found: found.loss)
        for call in (model, compiled)
    )
    assert backend.report().converted == ["lm_head"] and not graphs.backward["mm"]
    assert error(output.loss, exact.loss) < 1e-5 and 5e-4 < max(error(got[name], want[name]) for name in want) < 0.03
    assert output.logits is None if family == "phi" else error(output.logits, exact.logits) < 1e-5


@pytest.fixture
def mesh(device, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(device, (1,))
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*computed twice")
@pytest.mark.parametrize("kind", ["ddp", "ddp finding unused parameters", "fsdp"])
def test_data_parallelism_sees_the_gradients_of_the_loss_and_of_the_logits(graphs, device, mesh, kind):
    model, inputs = language_model(lambda m, h, y: returning(m, h + m.large(y.abs()), y)), batch(device=device)
    model.large = nn.Embedding(10_000, 32)  # fills a bucket, so that DDP splits the graph
    twin = copy.deepcopy(model.to(device))
    if kind == "fsdp":
        wrapped = fully_shard(model, mesh=mesh, reshard_after_forward=True)
    else:
        wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1, find_unused_parameters=kind != "ddp")
    compiled = torch.compile(wrapped, backend=fp8pass.fp8_backend(when="always"))
    for total in (lambda output: output[0], lambda output: output[0] + output[1].square().mean()):
        want, got = step(twin, twin, inputs, total)[2], step(model, compiled, inputs, total)[2]
        assert all(1e-4 < error(whole(got[name]), want[name]) < 0.03 for name in want)
    assert (graphs.after[OP], graphs.count) == (1, 1 if kind == "fsdp" else 2)


@pytest.mark.parametrize("device", ["cpu"])
def test_a_dtensor_is_declined(graphs, mesh):
    model = language_model(plain)
    for module in (model.embed, model.head):
        module.weight = nn.Parameter(distribute_tensor(module.weight, mesh, [Replicate()]))
    inputs, backend = [distribute_tensor(tensor, mesh, [Replicate()]) for tensor in batch()], fp8pass.fp8_backend("")
    torch.compile(model, backend=backend)(*inputs)
    assert "DTensor" in backend.report().skipped["head"] and graphs.after == graphs.before
    with pytest.raises(TypeError, match="weight is a DTensor"):
        fp8pass.linear_cross_entropy(torch.ones(2, 32), model.head.weight, torch.arange(2))


@pytest.mark.slow
def test_cuda_code_has_no_plain_gradient_matmul(fake_cuda):
    _, worst, decision = compare(language_model(returning).bfloat16(), total=lambda output: output[0])
    assert decision.converted and worst < 0.03
    assert fake_cuda.matmuls("backward") == {"_scaled_mm": 1} and fake_cuda.launches("backward")


@pytest.mark.slow
def test_cuda_code_that_skips_ignored_tokens_builds_for_any_token_count(fake_cuda):
    model, inputs = language_model(plain).bfloat16(), batch(19)
    call = torch.compile(model, backend=fp8pass.fp8_backend(when="always"), dynamic=True)
    want, got = (step(model, run, inputs, lambda output: output)[2] for run in (model, call))
    assert all(error(got[name], want[name]) < 0.03 for name in want) and fake_cuda.launches("forward")


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("return_logits", [True, False])
def test_on_the_gpu_with_several_chunks(mode, return_logits, monkeypatch):
    monkeypatch.setattr(fp8pass.ops.head.softmax_gradient, "chunk_tokens", lambda classes: 256)
    model = language_model(returning).cuda().bfloat16()
    call = torch.compile(model, backend=fp8pass.fp8_backend(when="always", return_logits=return_logits), mode=mode)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        inputs = batch(300, "cuda")
        want, got = (step(model, run, inputs, lambda output: output[0])[2] for run in (model, call))
        assert all(error(got[name], want[name]) < 0.03 for name in want)


@pytest.mark.gpu
def test_skipping_ignored_tokens_changes_no_gradient_in_a_long_batch():
    """Inductor splits a long cumsum over programs."""
    model, inputs, found = language_model(returning).cuda().bfloat16(), batch(4000, "cuda"), []
    for return_logits in (True, False):
        call = torch.compile(model, backend=fp8pass.fp8_backend(when="always", return_logits=return_logits))
        found.append(step(model, call, inputs, lambda output: output[0])[2])
    assert all(error(found[1][name], want) < 0.01 for name, want in found[0].items())


def test_large_heads_gain_from_a_few_thousand_tokens_and_small_ones_never():
    trained, frozen = HeadWork(2048, 128256, True, True), HeadWork(4096, 128256, True, False)
    assert 500 < break_even(H100, trained) < 3000 and 500 < break_even(H100, frozen) < 4096
    assert 1.2 < speedup(H100, trained, 8192) < 1.5
    assert break_even(H100, HeadWork(768, 10, True, True)) is None


def test_a_head_too_small_to_hide_its_host_time_waits_for_more_tokens():
    small = HeadWork(768, 50257, True, True)
    assert speedup(H100, small, 8192) > 1.1 and 8192 < break_even(H100, small) < 32768


@pytest.mark.slow
def test_the_cost_model_declines_few_tokens_unless_logits_are_dropped(graphs, monkeypatch):
    monkeypatch.setattr(cards, "rates_of", lambda device: H100)
    monkeypatch.setattr(fp8pass.cost.head, "break_even", lambda card, work: 60)
    model, backend = language_model(plain), fp8pass.fp8_backend()
    compiled = torch.compile(model, backend=backend, dynamic=True)
    for tokens in (12, 19, 20, 33):
        compiled(*batch(tokens))
    few, many = backend.report().decisions
    assert "only from 60 tokens" in few.reason and many.converted and len(graphs.modules["forward"]) == 2
    assert compare(model, when="faster", return_logits=False)[2].converted
