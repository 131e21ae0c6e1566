"""Peak GPU memory of converting and loading a full-size Flux, under a cap that its bf16 weights exceed.

The weights are random. It needs 24 GB of disk in the scratch folder and 30 GB of host memory.
"""

import argparse
import gc
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from bench.harness.command import choose_device, record
from bench.harness.rows import Row, add_arguments
from bench.harness.tables import Table, listing
from fp8pass import Report, quantize_
from fp8pass.checkpoint import load_, save
from fp8pass.frozen.targets import count_bytes
from fp8pass.frozen.tensor import FrozenTensor

TINY = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1, "joint_attention_dim": 32}


def table(rows: Sequence[Row]) -> Table:
    columns = {
        "Case": "{case}",
        "Recipe": "{recipe}",
        "bf16 GB": "{bf16_gb:.2f}",
        "Cap GB": "{cap_gb:.2f}",
        "Quantized GB": "{quantized_gb:.2f}",
        "Plus one block GB": "{budget_gb:.2f}",
        "Peak GB": "{peak_gb:.2f}",
        "Peak reserved GB": "{reserved_gb:.2f}",
    }
    return listing(rows, columns, labels=2)


def _skeleton(tiny: bool) -> Any:
    from diffusers import FluxTransformer2DModel

    with torch.device("meta"):
        return FluxTransformer2DModel(guidance_embeds=True, **(TINY if tiny else {})).bfloat16()


def _fill_and_write(model: Any, folder: Path) -> None:
    """Each tensor is a window on one random pool, since drawing 12 billion values takes minutes."""
    parameters = list(model.to_empty(device="cpu").parameters())
    pool = (torch.randn(max(p.numel() for p in parameters) + len(parameters)) * 0.02).bfloat16()
    for start, parameter in enumerate(parameters):
        parameter.data.view(-1).copy_(pool[start : start + parameter.numel()])
    model.save_pretrained(folder, max_shard_size="3GB")


def _set_cap(cap: int, bf16: int) -> None:
    torch.cuda.set_per_process_memory_fraction(min(1.0, cap / torch.cuda.get_device_properties(0).total_memory))
    try:
        torch.empty(bf16, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        return
    raise RuntimeError(f"the bf16 weights ({bf16} bytes) fit under the cap ({cap}); pass a lower --cap")


def _run(call: Callable[[], Report], gpu: bool) -> Row:
    if gpu:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    report = call()
    row: Row = {"quantized_bytes": report.bytes_after, "converted": len(report.converted), "linears": report.total}
    if gpu:
        torch.cuda.synchronize()
        row |= {"peak_bytes": torch.cuda.max_memory_allocated(), "reserved_bytes": torch.cuda.max_memory_reserved()}
    return row | {"seconds": time.perf_counter() - start}


def _checksums(model: Any) -> dict[str, list[int]]:
    def checksum(tensor: torch.Tensor) -> int:
        return int(tensor.flatten().view(torch.uint8)[::61].sum())

    state = model.state_dict().items()
    return {key: [*map(checksum, value.parts if isinstance(value, FrozenTensor) else [value])] for key, value in state}


def _measure(args: argparse.Namespace, device: str, scratch: Path) -> Iterator[Row]:
    from fp8pass.huggingface import Fp8PassConfig

    model = _skeleton(args.tiny)

    def from_pretrained(folder: Path, **options: Any) -> Report:
        nonlocal model
        model = type(model).from_pretrained(folder, torch_dtype=torch.bfloat16, device_map=device, **options)
        return model.hf_quantizer.report

    plain, frozen, pretrained = (scratch / name for name in ("bf16", "frozen", "pretrained"))
    bf16, block = count_bytes(model), count_bytes(model.transformer_blocks[0])
    common: Row = {"recipe": args.recipe, "tiny": args.tiny, "bf16_bytes": bf16, "block_bytes": block}
    _fill_and_write(model, plain)
    if device == "cuda" and not args.tiny:
        common["cap_bytes"] = int(args.cap * 1e9)
        _set_cap(common["cap_bytes"], bf16)
    cases: dict[str, Callable[[], Report]] = {
        "quantize_ from the CPU": lambda: quantize_(model, args.recipe, device=device),
        "from_pretrained from bf16": lambda: from_pretrained(plain, quantization_config=Fp8PassConfig(args.recipe)),
        "load_ from bf16": lambda: load_(model, plain, recipe=args.recipe, device=device),
        "from_pretrained from quantized": lambda: from_pretrained(pretrained),
        "load_ from quantized": lambda: load_(model, frozen, device=device),
    }
    first = None
    for case, call in cases.items():
        try:
            row = _run(call, device == "cuda")
            first = first or _checksums(model)
            if _checksums(model) != first:
                raise RuntimeError("the weights differ from those of the first case")
            yield {"case": case, **common, **row, "budget_bytes": row["quantized_bytes"] + block}
            if case == "load_ from bf16":
                shutil.rmtree(plain)
                save(model, frozen)
                model.save_pretrained(pretrained)
        except (RuntimeError, OSError, ValueError):
            yield {"case": case, **common, "failure": traceback.format_exc()}
        model = _skeleton(args.tiny)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.loading", description=__doc__)
    add_arguments(parser)
    parser.add_argument("--tiny", action="store_true", help="toy sizes and no cap, to check the command; needs no GPU")
    parser.add_argument("--recipe", default="float8")
    parser.add_argument("--cap", type=float, default=16, metavar="GB", help="default: 16")
    parser.add_argument("--scratch", type=Path, metavar="DIR", help="default: the system's temporary folder")
    args = parser.parse_args(argv)
    device = choose_device(parser, args.tiny)
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        return record("loading", args, _measure(args, device, Path(scratch)), table)


if __name__ == "__main__":
    sys.exit(main())
