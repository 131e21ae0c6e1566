"""What low-precision attention alone does to pretrained models in fp32. On a CPU it runs the kernel's reference."""

import argparse
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bench.harness.command import record
from bench.harness.rows import Row, add_arguments
from bench.harness.tables import Table, listing
from fp8pass.ops.attention import ATTENTION, SDPA, Arguments, why_unsupported

LANGUAGE, SPEECH, VISION = "HuggingFaceTB/SmolLM2-135M", "openai/whisper-tiny", "google/vit-base-patch16-224"
_SAMPLE_RATE = 16000


class LowPrecision(TorchFunctionMode):
    """Gives every call of attention to the op that the pass would put in its place."""

    calls = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in SDPA:
            return function(*args, **(kwargs or {}))
        call = Arguments(*args, **(kwargs or {}))
        if reason := why_unsupported(call):
            raise ValueError(f"this model's attention cannot be converted: {reason}")
        self.calls += 1
        return ATTENTION(*call[:3], call.scale, call.is_causal, call.query.dtype, [0, 2, 1, 3])


@torch.no_grad()
def compare(run: Callable[[], Tensor], targets: Tensor | None = None) -> Row:
    """`run` returns (batch, tokens, features), which are logits if there are targets."""
    want = run()
    with LowPrecision() as mode:
        got = run()
    by_token = F.cosine_similarity(got, want, dim=2)
    weights = got.norm(dim=2).double(), want.norm(dim=2).double()
    cosine = (by_token * weights[0] * weights[1]).sum() / (weights[0].norm() * weights[1].norm())
    row: Row = {"tokens": want.shape[1], "calls": mode.calls, "cosine": float(cosine)}
    if targets is not None:
        before, after = (float(F.cross_entropy(logits.flatten(0, 1), targets.flatten())) for logits in (want, got))
        row |= {"perplexity": math.exp(before), "perplexity_change": math.expm1(after - before)}
    return row


def _voice() -> Tensor:
    """Thirty seconds of syllables: a gliding pitch whose harmonics pass through moving resonances, over some noise."""
    time = torch.arange(30 * _SAMPLE_RATE) / _SAMPLE_RATE
    pitch = 140 + 40 * torch.sin(1.7 * time) + 15 * torch.sin(9 * time)
    phase, sound = (2 * math.pi / _SAMPLE_RATE * pitch.double().cumsum(0)), torch.zeros_like(time)
    resonances = (550 + 250 * torch.sin(11 * time), 1600 + 600 * torch.sin(7 * time))
    for harmonic in range(1, 24):
        gain = sum(1 / (1 + ((harmonic * pitch - centre) / 120) ** 2) for centre in resonances)
        sound += gain * torch.sin(harmonic * phase)
    noise = torch.randn(len(time), generator=torch.Generator().manual_seed(0))
    return 0.1 * sound * torch.sin(13 * time).abs() + 0.003 * noise


def _rows(windows: int, length: int, device: str) -> Iterator[Row]:
    import matplotlib.cbook
    import transformers
    from PIL import Image

    def load(kind: Any, name: str) -> Any:
        return kind.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa").to(device)

    text = "\n".join(dict.fromkeys(topics.values()))
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(LANGUAGE)(text, verbose=False)["input_ids"])
    ids = ids.unfold(0, length + 1, len(ids) // windows)[:windows].to(device)
    model = load(transformers.AutoModelForCausalLM, LANGUAGE)
    row = compare(lambda: model(ids[:, :-1], use_cache=False).logits, ids[:, 1:])
    yield {"model": LANGUAGE, "input": f"{len(ids)} passages of Python's manual", **row}

    extract = transformers.WhisperFeatureExtractor.from_pretrained(SPEECH)
    features = extract(_voice().numpy(), sampling_rate=_SAMPLE_RATE, return_tensors="pt").input_features.to(device)
    model = load(transformers.WhisperModel, SPEECH).encoder
    yield {"model": SPEECH, "input": "a synthetic voice", **compare(lambda: model(features).last_hidden_state)}

    photograph = Image.open(str(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    pixels = transformers.AutoImageProcessor.from_pretrained(VISION)(photograph, return_tensors="pt").pixel_values
    model = load(transformers.ViTForImageClassification, VISION).vit
    yield {"model": VISION, "input": "a photograph", **compare(lambda: model(pixels.to(device)).last_hidden_state)}


def table(rows: Sequence[Row]) -> Table:
    columns = {
        "Model": "{model}",
        "Input": "{input}",
        "Tokens": "{tokens}",
        "Calls converted": "{calls}",
        "Cosine of the output": "{cosine:.4f}",
        "Perplexity": "{perplexity_change:+.2%}",
    }
    return listing(rows, columns, labels=2)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.attention_accuracy", description=__doc__)
    add_arguments(parser)
    parser.add_argument("--windows", type=int, default=2, help="passages for the language model")
    parser.add_argument("--length", type=int, default=2048, help="tokens in each")
    args = parser.parse_args(arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return record("attention_accuracy", args, _rows(args.windows, args.length, device), table)


if __name__ == "__main__":
    sys.exit(main())
