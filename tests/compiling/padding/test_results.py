"""Skipping padding changes no loss, gradient or real output."""

import copy

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import fp8pass
from tests import zoo
from tests.compiling.padding.cases import (
    LENGTHS,
    MODELS,
    SIZES,
    adapted,
    checkpointed,
    padded,
    padding_notes,
    step,
    unconverted,
)
from tests.harness import assert_close, calls, count_ops, error, op_name

pytestmark = pytest.mark.filterwarnings("ignore:.*selects no layer")


@pytest.mark.parametrize("name", MODELS)
def test_padding_on_either_side_is_skipped_in_one_graph_and_changes_nothing(captured, name):
    model = MODELS[name]()
    plain, backend = unconverted(model)
    batches = [padded(), padded((7, 40, 12, 3), "left"), padded((33, 31))]
    for batch in batches:
        assert_close(step(model, batch), step(plain, batch), 1e-4)
    assert padding_notes(backend) == []
    # Under left padding, the last padded position of a row predicts the first label.
    kept, total = 46 + 62 + 3 + 64, sum(batch["labels"].numel() for batch in batches)
    assert backend.report().padding_skipped == pytest.approx(1 - kept / total)
    ops = count_ops(*captured)
    assert ops["fp8pass.range_attention"] == 1 and not ops["scaled_dot_product_attention"]
    assert len(captured) <= 4


@pytest.mark.parametrize("base", ["trained", "frozen"])
def test_fp8_matmuls_see_only_the_kept_tokens(graphs, device, base):
    model = checkpointed().to(device, torch.bfloat16 if device == "cuda" else torch.float32)
    if base == "frozen":
        fp8pass.quantize_(model, "float8", progress=False)
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    whole, batch = copy.deepcopy(model), padded((150, 9, 60), device=device)
    backend = fp8pass.compile_(whole, "layers", when="always", regional=False, skip_padding=False)
    want = step(whole, batch)
    assert not graphs.forward["fp8pass.range_forward"] and not backend.report().padding_skipped
    backend = fp8pass.compile_(model, "layers", when="always", strict=True)
    got = step(model, batch)
    assert error(got["loss"], want["loss"]) < 0.01 and backend.report().padding_skipped == pytest.approx(1 - 219 / 450)
    assert_close(got, want, 0.3 if device == "cuda" else 0.1)  # a last bit flips FP8's roundings
    (block,) = [gm for gm in graphs.modules["forward"] if count_ops(gm)["fp8pass.range_forward"]]
    matmuls = [node for node in calls(block) if op_name(node) in ("_scaled_mm", "fp8pass.adapted_matmul")]
    rows = {int(node.args[0].meta["val"].shape[0].node.hint) for node in matmuls}
    assert len(matmuls) >= 4 and rows == {256 if device == "cuda" else 224}
    (attention,) = [node for node in calls(block) if op_name(node) == "fp8pass.range_forward"]
    assert attention.args[1].meta["val"].shape[1] == 2  # the keys are not repeated for each query head


def test_without_labels_only_the_mask_is_replaced_unless_skipping_is_asked_for(captured):
    model, batch = MODELS["Llama"]().eval(), padded(side="left")
    del batch["labels"]
    real = batch["attention_mask"].bool()
    with torch.no_grad():
        plain, backend = unconverted(model)
        assert error(model(**batch).logits, plain(**batch).logits) < 1e-5 and not backend.report().padding_skipped
        assert not count_ops(*captured)["scaled_dot_product_attention"]
        _, backend = unconverted(model, skip_padding=True)
        got = model(**batch).logits
        assert error(got[real], plain(**batch).logits[real]) < 1e-5 and got.isfinite().all()
    assert backend.report().padding_skipped == pytest.approx(1 - 46 / 69) and "padding" in repr(backend.report())
    assert fp8pass.Report.from_json(backend.report().to_json()).padding_skipped == backend.report().padding_skipped


@pytest.mark.parametrize("case", ["skip_padding=False", "labels on the padding"])
def test_every_position_is_computed_when_it_is_wanted(captured, case):
    model, batch = MODELS["Llama"](), padded()
    plain, backend = unconverted(model, skip_padding=False if case == "skip_padding=False" else None)
    if case == "labels on the padding":
        batch["labels"] = batch["input_ids"]
    assert_close(step(model, batch), step(plain, batch), 1e-4)
    assert error(model(**batch).logits, plain(**batch).logits) < 1e-5 and not backend.report().padding_skipped


def test_rows_that_trl_has_packed_do_not_see_each_other_and_take_no_dense_mask(captured):
    model, tokens = MODELS["Llama"](), padded((40,))["input_ids"]
    plain, _ = unconverted(model)
    batch = {
        "input_ids": tokens,
        "labels": tokens,
        "position_ids": torch.cat([torch.arange(n) for n in (17, 23)])[None],
    }
    for each in (model, plain):
        each(**batch).loss.backward()
    assert_close(*({name: p.grad for name, p in each.named_parameters()} for each in (model, plain)), 1e-4)
    assert count_ops(*captured)["fp8pass.range_attention"] == 1


def reentrant():
    model = MODELS["Llama"]()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return model


def test_a_reentrant_checkpoint_recomputes_what_its_forward_computed(captured):
    model = reentrant()
    plain, _ = unconverted(model)
    assert_close(step(model, padded()), step(plain, padded()), 1e-4)


def test_a_mask_with_holes_takes_the_plain_path(captured):
    model, batch = MODELS["Llama"](), padded()
    batch["attention_mask"][0, 4] = 0
    batch["labels"][0, 4:6] = -100
    plain, backend = unconverted(model)
    assert_close(step(model, batch), step(plain, batch), 1e-4)
    assert any("not next to each other" in note for note in padding_notes(backend))


def mixture(balanced):
    config = hf.MixtralConfig(
        **SIZES | {"num_hidden_layers": 4}, num_local_experts=4, output_router_logits=balanced, router_aux_loss_coef=1.0
    )
    return hf.AutoModelForCausalLM.from_config(config, experts_implementation="grouped_mm")


@pytest.mark.parametrize("balanced", [False, True])
def test_experts_skip_padding_and_a_routers_balancing_loss_stays_the_same(captured, balanced):
    whole, batch = mixture(balanced).bfloat16(), padded()
    model = copy.deepcopy(whole)
    fp8pass.compile_(whole, "experts", when="always", skip_padding=False)
    backend = fp8pass.compile_(model, "experts", when="always")
    for _ in range(2):
        assert_close(step(model, batch), step(whole, batch), 0.05)
    # transformers collects the routers' logits in a context variable, at which torch 2.11 breaks the graph.
    assert backend.report().padding_skipped > 0.1 or (balanced and "one graph" in padding_notes(backend)[0])
    assert count_ops(*captured)["fp8pass.experts"] == 2  # one graph for each of the models
    assert not balanced or error(model(**batch).aux_loss, whole(**batch).aux_loss) < 1e-3


def test_images_go_through_their_tower_and_the_text_is_still_skipped(captured):
    vision = hf.CLIPVisionConfig(**zoo.TEXT, image_size=8, patch_size=4)
    config = hf.LlavaConfig(vision_config=vision, text_config=hf.LlamaConfig(**SIZES), image_token_id=1)
    model, batch = hf.LlavaForConditionalGeneration(config), padded() | {"pixel_values": torch.randn(3, 3, 8, 8)}
    batch["input_ids"][:, :4] = 1
    plain, backend = unconverted(model)
    assert_close(step(model, batch), step(plain, batch), 1e-4)
    assert backend.report().padding_skipped > 0.3


def test_labels_are_seen_through_adapters_that_were_added_later(captured):
    model = MODELS["Llama"]()
    backend = fp8pass.compile_(model, "layers", when="always")
    step(peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM")), padded())
    assert backend.report().padding_skipped > 0.3


def test_a_backbone_that_runs_twice_keeps_the_real_positions_of_both_batches(captured):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = MODELS["Llama"]().model

        def forward(self, input_ids, attention_mask):
            self.backbone(input_ids, attention_mask)
            return self.backbone(input_ids, attention_mask.flip(0)).last_hidden_state[attention_mask.flip(0).bool()]

    plain, _ = unconverted(model := Pair(), skip_padding=True)
    inputs = padded()["input_ids"], padded()["attention_mask"]
    assert error(model(*inputs), plain(*inputs)) < 1e-5


def test_a_padded_batchs_graph_can_be_retained(graphs):
    fp8pass.compile_(model := MODELS["Llama"](), when="always")
    loss, weight = model(**padded()).loss, model.model.layers[0].mlp.up_proj.weight
    assert torch.equal(*(torch.autograd.grad(loss, weight, retain_graph=True)[0] for _ in range(2)))


def test_a_packed_block_is_lowered_for_cuda_once_for_all_token_counts(fake_cuda):
    fake_cuda.build = False
    model = adapted().bfloat16()
    backend = fp8pass.compile_(model, "layers", when="always")
    for lengths in (LENGTHS, (50, 3), (70, 71, 20, 5)):
        step(model, padded(lengths))
    assert (fake_cuda.launches("forward")["range_forward"], fake_cuda.launches("backward")["range_queries"]) == (1, 1)
    assert not any(graph.mutated_input_idxs for graph in fake_cuda.compiled)  # which would rule out a replay
    assert not fake_cuda.python_calls("backward") and backend.report().padding_skipped > 0.3
