import copy
import warnings

import torch
import transformers as hf

import fp8pass

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
RECORDS = {"return_dict_in_generate": True, "output_logits": True}


def build(kind="llama", **settings):
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **SIZES | settings)).eval()


def pair(model, **options):
    """Return a plain copy, the compiled model, in which no layer is converted, and its backend."""
    warnings.filterwarnings("ignore", ".*selects no layer")
    return copy.deepcopy(model), model, fp8pass.compile_(model, exclude="", **options)


def prompts(length=7, rows=3, uneven=True, device="cpu"):
    ids = torch.randint(3, 96, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = torch.arange(length) >= 2 * uneven * torch.arange(rows)[:, None] % length
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def cache_of(output):
    return output.get("cache") or output["past_key_values"]


def notes(backend):
    return " ".join(note for note in backend.report().notes if "generate()" in note)


def compare(plain, model, inputs=None, tolerance=2e-4, **options):
    """Both models must return the same from the same seed, and leave the random generator in the same state."""
    results, inputs = [], inputs or prompts()
    for each in (plain, model):
        torch.manual_seed(1)
        output = each.generate(**inputs, **{"max_new_tokens": 8} | RECORDS | options)
        results.append((output, torch.rand(1, device=model.device)))
    (want, state), (got, new_state) = results
    assert type(got) is type(want) and state == new_state
    if isinstance(want, torch.Tensor):
        assert torch.equal(got, want)
        return want, got
    assert got.keys() == want.keys() and torch.equal(got.sequences, want.sequences)
    for name in {"logits", "scores"} & want.keys():
        torch.testing.assert_close(got[name], want[name], atol=tolerance, rtol=tolerance)
    return want, got
