"""What FP8 does to a pretrained model's head: its loss and gradients on the prose of Python's manual, in fp32."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fp8pass
from bench.harness.command import record
from bench.harness.rows import Row, add_arguments
from bench.harness.tables import Table, listing
from bench.perplexity import windows

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
Loss = Callable[[Tensor, nn.Linear, Tensor], Tensor]


def _plain(x: Tensor, head: nn.Linear, target: Tensor) -> Tensor:
    return F.cross_entropy(head(x), target)


def _fused(x: Tensor, head: nn.Linear, target: Tensor) -> Tensor:
    return fp8pass.linear_cross_entropy(x, head.weight, target)


def _as_any_linear(x: Tensor, head: nn.Linear, target: Tensor) -> Tensor:
    twin = nn.Sequential(nn.Linear(head.in_features, head.out_features, bias=False, device="meta"))
    twin[0].weight = head.weight
    fp8pass.convert_linears_to_fp8(twin, "rowwise_fp8_wgrad", "", multi_kernel=False)
    return F.cross_entropy(twin(x), target)


def compare(x: Tensor, head: nn.Linear, target: Tensor) -> Iterator[Row]:
    """A row of the weight's gradient is "unseen" if its class is no token's target, and "lost" if it comes out zero."""

    def results(function: Loss) -> list[Tensor]:
        loss = function(x.requires_grad_(), head, target)
        return [loss.detach(), *torch.autograd.grad(loss, (x, head.weight))]

    want = results(_plain)
    norms = want[2].double().norm(dim=1)
    unseen = (target.bincount(minlength=len(norms)) == 0) & (norms > 0)
    for contender, function in {"linear_cross_entropy": _fused, "FP8 linear": _as_any_linear}.items():
        loss, d_x, d_weight = results(function)
        by_row = (d_weight - want[2]).double().norm(dim=1)
        yield {
            "contender": contender,
            "tokens": len(target),
            "loss_change": float(loss / want[0] - 1),
            "input_grad_error": float((d_x - want[1]).norm() / want[1].norm()),
            "weight_grad_error": float(by_row.norm() / norms.norm()),
            "unseen_row_error": float((by_row / norms)[unseen].median()),
            "worst_row_error": float((by_row / norms)[unseen].max()),
            "lost_rows": int((~d_weight.any(1) & (norms > 0)).sum()),
            "classes": len(norms),
        }


def _rows(names: Sequence[str], count: int) -> Iterator[Row]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name in names:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
        ids = windows(AutoTokenizer.from_pretrained(name), count)[0][:, 0].to(device)
        with torch.no_grad():
            x = model.base_model(ids[:, :-1]).last_hidden_state.flatten(0, 1)
        for row in compare(x, model.get_output_embeddings(), ids[:, 1:].flatten()):
            yield {"model": name, **row}


def table(rows: Sequence[Row]) -> Table:
    columns = {
        "Model": "{model}",
        "Head": "{contender}",
        "Loss": "{loss_change:+.2%}",
        "Err dX": "{input_grad_error:.3f}",
        "Err dW": "{weight_grad_error:.3f}",
        "Median err, unseen rows": "{unseen_row_error:.3f}",
        "Lost rows": "{lost_rows}/{classes}",
    }
    return listing(rows, columns, labels=2)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.head_accuracy", description=__doc__)
    add_arguments(parser)
    parser.add_argument("--models", nargs="+", default=MODELS, help="causal models whose logits are a plain linear's")
    parser.add_argument("--windows", type=int, default=2, help="of 512 tokens each")
    args = parser.parse_args(arguments)
    return record("head_accuracy", args, _rows(args.models, args.windows), table)


if __name__ == "__main__":
    sys.exit(main())
