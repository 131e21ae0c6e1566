"""Trains a small Qwen3-MoE from scratch with its experts in bf16 and in FP8, and compares held-out losses.

Only the experts are converted, and nothing else is compiled, so the gap is theirs alone. A token is a byte of the
Python standard library's source.
"""

import importlib
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

import fp8pass
from bench.harness.command import choose_device, make_parser, record
from bench.harness.rows import Row
from bench.harness.tables import Table, listing
from fp8pass.demo.corpus import read_corpus, standard_library
from fp8pass.demo.training import learning_rates


@dataclass(frozen=True)
class Settings:
    width: int = 256
    hidden: int = 128
    experts: int = 32
    chosen: int = 4
    layers: int = 2
    batch: int = 32
    sequence: int = 256
    steps: int = 500
    learning_rate: float = 2e-3
    held_out_batches: int = 32


TINY = Settings(32, 16, 4, 2, layers=1, batch=2, sequence=16, steps=3, held_out_batches=2)
RUNS = {"bf16": (False, 0), "fp8pass": (True, 0), "bf16-second-seed": (False, 1), "fp8pass-second-seed": (True, 1)}


def build(settings: Settings, seed: int, device: str) -> Any:
    transformers: Any = importlib.import_module("transformers")
    config = transformers.Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=settings.width,
        moe_intermediate_size=settings.hidden,
        num_experts=settings.experts,
        num_experts_per_tok=settings.chosen,
        num_hidden_layers=settings.layers,
        num_attention_heads=4,
        num_key_value_heads=4,
        norm_topk_prob=True,
        use_cache=False,
    )
    torch.manual_seed(seed)
    options = {"dtype": torch.bfloat16, "experts_implementation": "grouped_mm"}
    return transformers.AutoModelForCausalLM.from_config(config, **options).to(device)


def _batches(text: bytes, settings: Settings, count: int, seed: int, device: str) -> Tensor:
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    rows = tokens[: len(tokens) // settings.sequence * settings.sequence].view(-1, settings.sequence)
    drawn = torch.randint(len(rows), (count, settings.batch), generator=torch.Generator().manual_seed(seed))
    return rows[drawn].long().to(device)


def train(model: Any, batches: Tensor, peak_rate: float) -> float:
    """Returns the mean of the last ten losses. The optimizer keeps the weights in fp32."""
    weights = list(model.parameters())
    masters = [weight.detach().float() for weight in weights]
    optimizer, losses = torch.optim.AdamW(masters, betas=(0.9, 0.95), fused=True), []
    for batch, rate in zip(batches, learning_rates(peak_rate, len(batches)), strict=True):
        result = model(input_ids=batch, labels=batch, output_router_logits=True)  # which adds the balancing loss
        for master, grad in zip(masters, torch.autograd.grad(result.loss, weights), strict=True):
            master.grad = grad.float()
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.param_groups[0]["lr"] = float(rate)
        optimizer.step()
        for weight, master in zip(weights, masters, strict=True):
            weight.data.copy_(master)
        losses.append(result.loss.detach())
    return float(torch.stack(losses[-10:]).mean())


def _rows(settings: Settings, device: str) -> Iterator[Row]:
    size = settings.batch * settings.sequence
    corpus = read_corpus([standard_library()], settings.steps * size, settings.held_out_batches * size)
    held_out, baseline = _batches(corpus.held_out, settings, settings.held_out_batches, 0, device), 0.0
    for name, (converts, seed) in RUNS.items():
        torch.compiler.reset()
        model = build(settings, seed, device)
        backend = fp8pass.fp8_backend("experts", when="always", model=model)
        for layer in model.model.layers if converts else ():
            layer.mlp.experts.compile(backend=backend, fullgraph=True, dynamic=False)
        last = train(model, _batches(corpus.training, settings, settings.steps, seed, device), settings.learning_rate)
        loss = statistics.fmean(model(input_ids=batch, labels=batch).loss.item() for batch in held_out)
        converted = len(backend.report().converted) if converts else 0
        if converted != 2 * settings.layers * converts:
            raise RuntimeError(f"every stack of experts must run in FP8, but only {converted} do")
        row = {"run": name, "seed": seed, "converted": converted, "training_loss": last}
        row |= {"held_out_loss": loss, **({"gap": loss / baseline - 1} if baseline else {})}
        baseline = baseline if converts else loss
        yield row | asdict(settings)


def table(rows: Sequence[Row]) -> Table:
    """An FP8 run is compared with the bf16 run of its seed, and the second bf16 run with the first."""
    columns = {
        "Run": "{run}",
        "Steps": "{steps}",
        "Training loss": "{training_loss:.4f}",
        "Held-out loss": "{held_out_loss:.4f}",
        "Gap": "{gap:+.2%}",
        "FP8 stacks": "{converted}",
    }
    return listing(rows, columns)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser("expert_convergence", __doc__)
    parser.add_argument("--steps", type=int, help=f"default: {Settings.steps}")
    args = parser.parse_args(arguments)
    settings = TINY if args.tiny else Settings()
    settings = replace(settings, steps=args.steps or settings.steps)
    return record("expert_convergence", args, _rows(settings, choose_device(parser, args.tiny)), table)


if __name__ == "__main__":
    sys.exit(main())
