"""Skipping padding changes no loss, gradient or real output, and where it could, the report says why it is off."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import fp8pass
from tests import zoo
from tests.harness import assert_close, calls, count_ops, error, fp8_warnings, op_name

pytestmark = pytest.mark.filterwarnings("ignore:.*selects no layer")
LENGTHS = (23, 9, 14)
SIZES = {**zoo.DECODER, "initializer_range": 0.2}  # large enough for a leak between rows to show


def padded(lengths=LENGTHS, side="right", device="cpu"):
    tokens = torch.randint(3, 128, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(sum(lengths)))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask if side == "right" else mask.flip(1)
    batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
    return {name: value.to(device) for name, value in batch.items()}


def step(model, batch, **options):
    model.zero_grad()
    output = model(**batch, **options)
    output.loss.backward()
    assert output.logits.isfinite().all()
    logits = output.logits[batch["attention_mask"].bool()] if output.logits.dim() == 3 else output.logits
    found = {"loss": output.loss.detach(), "logits": logits.detach()}
    return found | {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def unconverted(model, **options):
    """With no layer in FP8, the results must be the plain model's to fp32's rounding."""
    return copy.deepcopy(model), fp8pass.compile_(model, lambda name, module: False, **options)


def padding_notes(backend):
    return [note for note in backend.report().notes if "adding" in note]


def causal(config):
    return hf.AutoModelForCausalLM.from_config(config)


def checkpointed():
    model = causal(hf.LlamaConfig(**SIZES))
    model.gradient_checkpointing_enable()
    return model


def adapted():
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(checkpointed(), config)


WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "Llama": lambda: causal(hf.LlamaConfig(**SIZES)),
    "with a cache": lambda: causal(hf.LlamaConfig(**SIZES | {"use_cache": True})),
    "checkpointed LoRA": adapted,
    "windows": lambda: causal(hf.Gemma3TextConfig(**SIZES, **WINDOWS)),
    "GPT-2": lambda: causal(hf.GPT2Config(vocab_size=128, n_embd=64, n_layer=2, n_head=4, use_cache=False)).eval(),
    "encoder": lambda: hf.BertForMaskedLM(hf.BertConfig(**zoo.TEXT, initializer_range=0.2)).eval(),
}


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


def lfm2(*layer_types):
    sizes = {key: value for key, value in SIZES.items() if key != "head_dim"}
    return causal(hf.Lfm2Config(**sizes, layer_types=list(layer_types), block_auto_adjust_ff_dim=False))


class Centred(nn.Module):
    """It leaks the padding into the real positions."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x - x.mean(1, keepdim=True))


def with_mixing_block():
    model = checkpointed()
    model.model.layers[1].mlp = Centred(model.model.layers[1].mlp)
    return model


def reentrant():
    model = MODELS["Llama"]()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return model


NOT_SKIPPED = {
    "convolution first": (lambda: lfm2("conv", "full_attention"), "no boolean attention mask"),
    "convolution last": (lambda: lfm2("full_attention", "conv"), "no boolean attention mask"),
    "recurrent": (lambda: causal(hf.MambaConfig(**zoo.TEXT, state_size=4, use_cache=False)), "no boolean attention"),
    "mean over the row": (with_mixing_block, "calls mean"),
    "eager attention": (lambda: causal(hf.LlamaConfig(**SIZES, attn_implementation="eager")), "sdpa"),
}


@pytest.mark.parametrize("name", NOT_SKIPPED)
def test_a_block_that_may_read_padding_gets_it_and_the_report_says_why(captured, name):
    build, reason = NOT_SKIPPED[name]
    model = build()
    plain, backend = unconverted(model)
    for batch in (padded((6, 2), "left"), padded((6, 3))):
        assert_close(step(model, batch), step(plain, batch), 1e-4)
    assert not backend.report().padding_skipped and reason in " ".join(padding_notes(backend))


def test_a_reentrant_checkpoint_recomputes_what_its_forward_computed(captured):
    model = reentrant()
    plain, _ = unconverted(model)
    assert_close(step(model, padded()), step(plain, padded()), 1e-4)


def test_a_hook_inside_a_block_runs_once_for_a_call_and_costs_one_whole_batch(captured):
    model, batch, seen = causal(hf.LlamaConfig(**SIZES)), padded(), []
    model.model.layers[0].mlp.register_forward_hook(lambda *_: seen.append(1))
    backend, skipped = fp8pass.compile_(model), []
    for _ in range(2):
        step(model, batch)
        skipped.append(backend.report().padding_skipped)
    assert len(seen) == 2 and skipped[0] == 0 < skipped[1]


def test_a_mask_with_holes_takes_the_plain_path(captured):
    model, batch = MODELS["Llama"](), padded()
    batch["attention_mask"][0, 4] = 0
    batch["labels"][0, 4:6] = -100
    plain, backend = unconverted(model)
    assert_close(step(model, batch), step(plain, batch), 1e-4)
    assert any("not next to each other" in note for note in padding_notes(backend))


class Block(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.qkv, self.extra = nn.Linear(32, 96), extra

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return self.extra(x + F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


class Encoder(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.blocks = nn.ModuleList(Block(extra) for _ in range(2))

    def forward(self, x, attention_mask):
        for block in self.blocks:
            x = block(x, attention_mask[:, None, None].bool())
        return x


BY_TOKEN = {
    "norm": lambda x: F.layer_norm(x, (32,)).softmax(-1),
    "flattened": lambda x: (x.flatten(0, 1) @ torch.eye(32).flip(0)).view(x.shape),
    "halves": lambda x: torch.cat(x.chunk(2, -1)[::-1], -1) * torch.ones(x.shape[0], x.shape[1], 1),
}
ACROSS_TOKENS = {
    "shift": lambda x: F.pad(x, (0, 0, 1, -1)),
    "roll": lambda x: x.roll(1, 1),
    "cumsum": lambda x: x.cumsum(1),
    "over rows": lambda x: x.softmax(0),
    "over all": lambda x: x / x.abs().max(),
    "length": lambda x: x / x.shape[1],
    "row count": lambda x: x * x.shape[0],
    "positions": lambda x: x + torch.arange(x.shape[1])[:, None],
    "first token": lambda x: x + x[:, :1],
    "scrambled": lambda x: x.transpose(1, 2).reshape(x.shape),
    "rows swapped": lambda x: x.reshape(x.shape[1], x.shape[0], -1).transpose(0, 1),
}


@pytest.mark.parametrize("name", [*BY_TOKEN, *ACROSS_TOKENS])
def test_the_graph_decides_whether_a_block_treats_each_token_by_itself(captured, name):
    model, mask = Encoder((BY_TOKEN | ACROSS_TOKENS)[name]), padded()["attention_mask"]
    plain, backend = unconverted(model, skip_padding=True)
    x = torch.randn(3, 23, 32)
    assert error(model(x, mask)[mask.bool()], plain(x, mask)[mask.bool()]) < 1e-5
    assert (backend.report().padding_skipped > 0) == (name in BY_TOKEN) == (not padding_notes(backend))
    assert not count_ops(*captured)["scaled_dot_product_attention"]


class WithZLoss(hf.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        output = super().forward(input_ids, attention_mask, labels=labels)
        output.loss = output.loss + self.strength * output.logits.logsumexp(-1).square().mean()
        return output


def z_loss(strength):
    model = WithZLoss(hf.LlamaConfig(**SIZES))
    model.strength = strength
    return model


def hooked():
    model = MODELS["Llama"]()
    model.model.layers[0].register_forward_hook(lambda module, args, x: x - x.mean(1, keepdim=True))
    return model


def mixture(balanced):
    config = hf.MixtralConfig(
        **SIZES | {"num_hidden_layers": 4}, num_local_experts=4, output_router_logits=balanced, router_aux_loss_coef=1.0
    )
    return hf.AutoModelForCausalLM.from_config(config, experts_implementation="grouped_mm")


def with_loss_function():
    model = MODELS["Llama"]()
    model.loss_function = lambda logits, **others: logits.square().mean()
    return model


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(64, 64, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.lstm(x)[0].contiguous()


def with_recurrent_head():
    model = MODELS["Llama"]()
    model.lm_head = Recurrent()
    return model


class Normalizing(hf.BertModel):
    def forward(self, input_ids, attention_mask, labels):
        hidden = super().forward(input_ids, attention_mask).last_hidden_state
        unit = hidden / hidden.norm(dim=-1, keepdim=True)
        return hf.modeling_outputs.CausalLMOutput((unit[..., 0] * attention_mask).sum(), unit)


OBSERVED = {
    "loss function": (with_loss_function, False),
    "recurrent head": (with_recurrent_head, False),
    "division by the norm": (lambda: Normalizing(hf.BertConfig(**zoo.TEXT, initializer_range=0.2)).eval(), True),
    "z-loss": (lambda: z_loss(1.0), False),
    "hook that mixes": (hooked, False),
    "own forward": (lambda: z_loss(0.0), True),
    "classifier": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(**zoo.TEXT, initializer_range=0.2)).eval(),
        True,
    ),
}


@pytest.mark.parametrize("name", OBSERVED)
def test_any_other_loss_is_observed_for_a_step_before_padding_is_skipped(captured, name):
    build, skips = OBSERVED[name]
    model, batch = build(), padded()
    plain, backend = unconverted(model)
    if name == "classifier":
        batch["labels"] = torch.tensor([0, 1, 1])
    for _ in range(2):
        assert_close(step(model, batch), step(plain, batch), 1e-4)
    assert (backend.report().padding_skipped > 0) == skips == (not padding_notes(backend))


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


def test_a_trainers_own_loss_is_observed_too(captured, tmp_path):
    class Regularized(hf.Trainer):
        def compute_loss(self, model, inputs, **options):
            output = model(**inputs)
            return output.loss + output.logits.square().mean()

    def train(model):
        args = hf.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, save_strategy="no", report_to=[])
        return Regularized(model, args, lambda rows: padded(), [{"input_ids": [0]}]).train().training_loss

    plain, backend = unconverted(model := MODELS["Llama"]())
    assert train(model) == pytest.approx(train(plain), rel=1e-4) and "has a gradient" in padding_notes(backend)[0]


def test_a_loss_outside_the_model_that_reads_skipped_positions_ends_the_skipping(captured):
    model, batch = MODELS["Llama"](), padded()
    plain, _ = unconverted(model)
    model(**batch).logits.exp().mean().backward()
    with fp8_warnings() as messages:
        assert error(model(**batch).logits, plain(**batch).logits) < 1e-5
    assert len(messages) == 1 and "skip_padding=False" in messages[0]


def test_a_packed_block_is_lowered_for_cuda_once_for_all_token_counts(fake_cuda):
    fake_cuda.build = False
    model = adapted().bfloat16()
    backend = fp8pass.compile_(model, "layers", when="always")
    for lengths in (LENGTHS, (50, 3), (70, 71, 20, 5)):
        step(model, padded(lengths))
    assert (fake_cuda.launches("forward")["range_forward"], fake_cuda.launches("backward")["range_queries"]) == (1, 1)
    assert not any(graph.mutated_input_idxs for graph in fake_cuda.compiled)  # which would rule out a replay
    assert not fake_cuda.python_calls("backward") and backend.report().padding_skipped > 0.3
