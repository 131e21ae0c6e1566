"""Small configurations of real architectures: each builds a model, a call of it, and the regex of its blocks."""

import pytest
import torch
import transformers as hf

TEXT = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0, "use_cache": False}


def tokens(device="cpu"):
    return torch.randint(1, 128, (2, 9), generator=torch.Generator().manual_seed(0)).to(device)


def causal(config):
    return hf.AutoModelForCausalLM.from_config(config), lambda model, device: model(input_ids=tokens(device)).logits


def normal(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(device)


def llama(**options):
    return causal(hf.LlamaConfig(**{**DECODER, **options}))


def t5():
    config = hf.T5Config(
        vocab_size=128, d_model=64, d_kv=16, d_ff=128, num_layers=1, num_heads=4, feed_forward_proj="gated-gelu"
    )
    config.decoder_start_token_id = 0

    def call(model, device):
        return model(input_ids=tokens(device), decoder_input_ids=tokens(device)[:, :5], use_cache=False).logits

    return hf.T5ForConditionalGeneration(config), call


def flux():
    model = pytest.importorskip("diffusers").FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    )

    def call(model, device):
        inputs = (
            normal(device, 1, 13, 16),
            normal(device, 1, 5, 32),
            normal(device, 1, 32),
            torch.ones(1, device=device) / 2,
        )
        return model(*inputs, img_ids=normal(device, 13, 3), txt_ids=normal(device, 5, 3)).sample

    return model, call


def dit():
    model = pytest.importorskip("diffusers").DiTTransformer2DModel(
        2, 16, num_layers=1, sample_size=8, num_embeds_ada_norm=10
    )
    steps = torch.tensor([1, 2])
    return model, lambda model, device: model(normal(device, 2, 4, 8, 8), steps.to(device), steps.to(device)).sample


def from_timm(name, size, **options):
    model = pytest.importorskip("timm").create_model(name, num_classes=10, **options)
    return model, lambda model, device: model(normal(device, 2, 3, size, size))


def vit():
    model = hf.ViTForImageClassification(hf.ViTConfig(**TEXT, image_size=16, patch_size=4, num_labels=100))
    return model, lambda model, device: model(normal(device, 2, 3, 16, 16)).logits


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**TEXT)), lambda model, device: model(tokens(device)).logits


# The builder, and how many linear layers lie inside the model's blocks.
ZOO = {
    "Llama": (llama, 14),
    "Qwen2": (lambda: causal(hf.Qwen2Config(**DECODER)), 14),
    "Qwen3": (lambda: causal(hf.Qwen3Config(**DECODER)), 14),
    "Gemma2": (lambda: causal(hf.Gemma2Config(**DECODER)), 14),
    "Phi3": (lambda: causal(hf.Phi3Config(**DECODER)), 8),
    "GPT-2": (lambda: causal(hf.GPT2Config(vocab_size=128, n_embd=64, n_layer=2, n_head=4, use_cache=False)), 8),
    "BERT": (bert, 12),
    "T5": (t5, 18),
    "ViT": (vit, 12),
    "Flux": (flux, 40),
    "DiT": (dit, 9),
    "timm ViT": (lambda: from_timm("vit_tiny_patch16_224", 32, img_size=32, depth=2), 8),
    "timm ConvNeXt": (
        lambda: from_timm("convnext_tiny", 32, depths=(1, 1, 1, 1), dims=(32, 32, 48, 64), ls_init_value=1.0),
        8,
    ),
}


def with_head(model_class, config, output="logits"):
    config.num_hidden_layers = 1
    return model_class(config), lambda model, device: getattr(model(input_ids=tokens(device)), output)


def multiple_choice():
    model = hf.BertForMultipleChoice(hf.BertConfig(**{**TEXT, "num_hidden_layers": 1}))
    return model, lambda model, device: model(input_ids=tokens(device).view(2, 3, 3)).logits


def siglip_pooler():
    model = hf.SiglipVisionModel(hf.SiglipVisionConfig(**{**TEXT, "num_hidden_layers": 1}, image_size=8, patch_size=4))
    return model, lambda model, device: model(normal(device, 2, 3, 8, 8)).pooler_output


# Models that pick or pool tokens before their last layers: the builder, and the names of those layers.
HEADS = {
    "BERT classifier": (
        lambda: with_head(hf.BertForSequenceClassification, hf.BertConfig(**TEXT, num_labels=16)),
        ["bert.pooler.dense", "classifier"],
    ),
    "BERT multiple choice": (multiple_choice, ["bert.pooler.dense", "classifier"]),
    "RoBERTa classifier": (
        lambda: with_head(hf.RobertaForSequenceClassification, hf.RobertaConfig(**TEXT, num_labels=5)),
        ["classifier.dense", "classifier.out_proj"],
    ),
    "Llama reward model": (
        lambda: with_head(hf.LlamaForSequenceClassification, hf.LlamaConfig(**DECODER, num_labels=8)),
        ["score"],
    ),
    "CLIP text projection": (
        lambda: with_head(hf.CLIPTextModelWithProjection, hf.CLIPTextConfig(**TEXT, eos_token_id=2), "text_embeds"),
        ["text_projection"],
    ),
    "SigLIP attention pooler": (siglip_pooler, ["head.mlp.fc1", "head.mlp.fc2"]),
    "ViT classifier": (vit, ["classifier"]),
}
