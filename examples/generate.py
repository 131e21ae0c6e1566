"""Preview what FP8 does to a causal LM's text, with `generate()`. Needs transformers."""

import argparse
from collections.abc import Sequence

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8pass


def main(argv: Sequence[str] | None = None) -> tuple[fp8pass.Report, str]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name or folder")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=20)
    args = parser.parse_args(argv)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)

    # torch.compile(model).generate() would bypass the compiled wrapper. Decoding a few tokens is faster in bf16,
    # so without when="always" these layers are left alone.
    backend = fp8pass.compile_(model, strict=True, when="always")

    prompt = tokenizer(args.prompt, return_tensors="pt").to(device)
    text = tokenizer.decode(model.generate(**prompt, max_new_tokens=args.tokens, do_sample=False)[0])
    print(backend.report(), text, sep="\n\n")
    return backend.report(), text


if __name__ == "__main__":
    main()
