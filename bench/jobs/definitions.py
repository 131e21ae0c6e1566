"""The jobs: a model, its batches, and who competes on it."""

from dataclasses import replace
from functools import partial

import torch

from bench.jobs import layers, models
from bench.jobs.kinds import Backward, Finetuning, Generation, Inference, Job, Rollouts, Training

_PAIR = ("tuned-bf16", "fp8pass")
_ON_BOTH_BASES = (*_PAIR, "fp8pass-float8")
_WITH_ATTENTION = ("tuned-bf16", "fp8pass-float8", "fp8pass-attention")
_AGAINST_UNSLOTH = ("unsloth", "fp8pass-float8")

# The seeds give 7,900 real tokens in a step, which is 54% of the padded ones, and 3,600 for the small batches.
_conversations = partial(Finetuning, rows=8, micro_batches=2, median=400, seed=193)
_conversations_8b = partial(_conversations, architecture=models.LLAMA_8B, compiling_gb=11, running_gb=27)
_full_rows = partial(Training, sizes=((4, 2048),), contenders=_PAIR, compiling_gb=9, running_gb=40)
_lora_8b = partial(Training, architecture=models.LLAMA_8B, sizes=((2, 2048),), passes=1, checkpointing=True)
_generate_8b = partial(
    Generation,
    architecture=models.LLAMA_8B,
    sizes=((1, 256),),
    contenders=("fp8pass", "fp8pass-float8"),  # bf16 through the same loop shows what FP8 itself gains
    running_gb=20,
)


def _blocks(title: str, blocks: layers.Blocks, *peers: str) -> Job:
    return Backward(title=title, architecture=blocks, sizes=(blocks.size,), contenders=(*_PAIR, *peers), running_gb=20)


JOBS: dict[str, Job] = {
    "trl-lora-8b": _conversations_8b(
        title="LoRA on Llama-3-8B in TRL",
        contenders=(*_AGAINST_UNSLOTH, "fp8pass-float8-budget", "unsloth-no-checkpoints", "fp8pass", "tuned-bf16"),
    ),
    "trl-qlora-8b": _conversations_8b(
        title="QLoRA on Llama-3-8B in TRL", contenders=("unsloth-nf4", "fp8pass-int4_wo", "fp8pass-nf4")
    ),
    "trl-1b": _conversations(
        title="All weights of Llama-3.2-1B in TRL",
        architecture=models.LLAMA_1B,
        rank=None,
        contenders=("unsloth", "fp8pass", "fp8pass-budget", "tuned-bf16"),
        compiling_gb=17,
        running_gb=18,
        activations_gb=8,
    ),
    "trl-small-8b": _conversations_8b(
        title="LoRA on Llama-3-8B in TRL, small batches",
        rows=2,
        micro_batches=4,
        median=300,
        seed=95,
        contenders=_AGAINST_UNSLOTH,
        compiling_gb=8,
        running_gb=21,
        activations_gb=8,
    ),
    "trl-lora-4b": _conversations(
        title="LoRA on Qwen3-4B in TRL, long rows",
        architecture=models.QWEN3_4B,
        rows=4,
        median=800,
        longest=2048,
        contenders=_AGAINST_UNSLOTH,
        compiling_gb=9,
        running_gb=17,
        activations_gb=24,
    ),
    "grpo-1b": Rollouts(
        title="GRPO on Llama-3.2-1B in TRL",
        architecture=models.LLAMA_1B,
        rows=8,
        micro_batches=8,
        median=96,
        longest=256,
        contenders=("bf16", "fp8pass"),
        compiling_gb=18,
        running_gb=20,
    ),
    "sft-1b": _full_rows(
        title="All weights of Llama-3.2-1B",
        architecture=models.LLAMA_1B,
        contenders=(*_PAIR, "fp8pass-no-logits", "torchao-tensorwise", "liger", "torch.compile"),
        running_gb=28,
    ),
    "pretrain-1b": _full_rows(
        title="Pretraining Llama-3.2-1B with fp32 weights",
        architecture=replace(models.LLAMA_1B, dtype=torch.float32),
        contenders=(*_PAIR, "fp8pass-reuse", "torchao-tensorwise"),
        micro_batches=4,
        passes=1,
        compiling_gb=14,
        running_gb=44,
    ),
    "pretrain-8b": Training(
        title="Pretraining Llama-3-8B with FlashOptim",
        architecture=models.LLAMA_8B,
        sizes=((1, 4096),),
        contenders=("fp8pass",),  # bf16's activations do not fit beside the optimizer's state
        flash_optimizer=True,
        micro_batches=4,
        passes=1,
        compiling_gb=12,
        running_gb=74,
    ),
    "padded-1b": _full_rows(
        title="All weights of Llama-3.2-1B, padded rows",
        architecture=replace(models.LLAMA_1B, padded=True),
        sizes=((8, 1000), (8, 613), (8, 1190), (8, 787)),
        passes=1,
    ),
    "qwen3-1.7b": _full_rows(title="All weights of Qwen3-1.7B", architecture=models.QWEN3_1_7B),
    "qwen3-1.7b-4k": _full_rows(
        title="All weights of Qwen3-1.7B, half the batch",
        architecture=models.QWEN3_1_7B,
        sizes=((2, 2048),),
        running_gb=28,
    ),
    "phi-4-mini": _full_rows(title="Phi-4-mini, cut to 16 layers", architecture=models.PHI_4_MINI),
    "mistral-7b": _full_rows(title="Mistral-7B, cut to 10 layers", architecture=models.MISTRAL_7B),
    "gemma-4b": _full_rows(
        title="Gemma-3-4B, cut to 12 layers",
        architecture=models.GEMMA_3_4B,
        sizes=((2, 4096),),
        compiling_gb=14,
        running_gb=42,
    ),
    "lora-8b": _lora_8b(title="LoRA on Llama-3-8B, full rows", rank=16, contenders=(*_ON_BOTH_BASES, "liger")),
    "lora-8b-r64": _lora_8b(
        title="LoRA on Llama-3-8B, rank 64 with dropout", rank=64, dropout=0.05, contenders=_ON_BOTH_BASES
    ),
    "lora-flux": Training(
        title="LoRA on Flux, cut to 12 blocks",
        architecture=models.FLUX,
        sizes=((1, 4096, 512),),
        rank=16,
        contenders=_ON_BOTH_BASES,
    ),
    "moe": _full_rows(
        title="Qwen3-30B-A3B, cut to 2 layers and 1,024 words",
        architecture=models.QWEN3_30B_A3B,
        sizes=((4, 4096),),
        passes=6,
    ),
    "blocks-8b": _blocks("4 bare blocks of Llama-3-8B", layers.LLAMA_8B, "torchao-tensorwise", "torchao-rowwise"),
    "blocks-1b": _blocks("4 bare blocks of Llama-3.2-1B", layers.LLAMA_1B, "torchao-tensorwise", "torchao-rowwise"),
    "blocks-qwen-7b": _blocks("4 bare blocks of Qwen2.5-7B's size", layers.QWEN_7B),
    "blocks-gpt2": _blocks("4 bare blocks of GPT-2", layers.GPT2, "torchao-tensorwise", "torchao-rowwise"),
    "stacks-mixtral": replace(
        _blocks("Lone expert stacks of Mixtral's size", layers.MIXTRAL_STACKS),
        contenders=("tuned-bf16", "fp8pass-always"),
        compiling_gb=14,
    ),
    "eager-8b": _generate_8b(
        title="Llama-3-8B generating 8 tokens, not compiled",
        sizes=((8, 256),),
        new_tokens=8,
        rounds=3,
        contenders=("bf16", "float8", "int8", "int4_wo"),
    ),
    "generate-8b": _generate_8b(
        title="Llama-3-8B generating, batch 1", contenders=("bf16", "fp8pass", "fp8pass-float8", "fp8pass-int4_wo")
    ),
    "generate-8b-sampled": _generate_8b(
        title="Llama-3-8B sampling, batch 1", sampling={"temperature": 0.7, "top_p": 0.9}
    ),
    "generate-8b-64": _generate_8b(
        title="Llama-3-8B generating, batch 64", sizes=((64, 256),), compiling_gb=12, running_gb=28
    ),
    "generate-4b": _generate_8b(
        title="Qwen3-4B generating, batch 8",
        architecture=models.QWEN3_4B,
        sizes=((8, 256),),
        contenders=("bf16", "fp8pass-float8"),
    ),
    "wan": Inference(
        title="Wan 2.1 14B video, cut to 2 blocks",
        architecture=models.WAN_14B,
        sizes=((21, 60, 104, 512),),
        contenders=_WITH_ATTENTION,
    ),
    "flux": Inference(
        title="Flux image, cut to 12 blocks",
        architecture=models.FLUX,
        sizes=((1, 4096, 512),),
        contenders=_WITH_ATTENTION,
        passes=6,
    ),
    "prefill-int4-8b": Inference(
        title="Llama-3-8B in four bits reading a prompt of 8,192 tokens",
        architecture=models.LLAMA_8B,
        sizes=((1, 8192),),
        contenders=("tuned-bf16", "fp8pass-int4_wo"),
    ),
    "prefill-8b": Inference(
        title="Llama-3-8B reading a prompt of 32,768 tokens",
        architecture=models.LLAMA_8B,
        sizes=((1, 32768),),
        contenders=_WITH_ATTENTION,
        passes=1,
    ),
}
