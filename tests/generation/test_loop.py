"""Our loop gives what transformers' own gives."""

import copy

import pytest
import torch
import transformers as hf

from fp8pass.generation import decoder
from fp8pass.generation.sampling import nucleus_weights
from fp8pass.ops.decoding import DECODING_ATTENTION
from tests.generation.cases import build, cache_of, compare, notes, pair, prompts

WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": ("llama", {}),
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "gemma3": ("gemma3_text", WINDOWS),
    "phi3": ("phi3", {}),
    "gpt2": ("gpt2", {}),
    "window in the cache alone": ("llama", {"sliding_window": 5}),
}


def assert_same_cache(got, want):
    assert type(got) is type(want) and got.get_seq_length() == want.get_seq_length()
    for ours, theirs in zip(got.layers, want.layers, strict=True):
        for name in ("keys", "values"):  # the first row has no padding, whose entries are unspecified
            torch.testing.assert_close(getattr(ours, name)[0], getattr(theirs, name)[0], atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gets_its_own_tokens_and_cache(replays, captured, family):
    kind, settings = FAMILIES[family]
    plain, model, backend = pair(build(kind, **settings))
    want, got = compare(plain, model)
    assert_same_cache(cache_of(got), cache_of(want))
    assert (replays.captures, replays.replays, notes(backend)) == (1, 6, "")
    assert any(gm.graph.find_nodes(op="call_function", target=DECODING_ATTENTION) for gm in captured)


@pytest.mark.parametrize("regional", [True, False])
def test_the_other_routes_are_replayed_too(replays, regional):
    plain, model, backend = pair(build(), regional=regional)
    compare(plain, model)
    assert (replays.captures, replays.replays, notes(backend)) == (1, 6, "")


class Collector:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens)

    def end(self):
        self.seen.append(torch.tensor(-1))


def test_options_keep_their_meaning_and_share_one_graph(replays):
    plain, model, backend = pair(build())
    free = compare(plain, model)[0].sequences
    stops, bare = free[[0, 1, 2], [9, 10, 11]].tolist(), {"return_dict_in_generate": False, "output_logits": False}
    for options in [
        {"eos_token_id": stops[0]},
        {"eos_token_id": stops, "output_scores": True},
        {"eos_token_id": stops, "min_new_tokens": 6, "output_scores": True},
        {"eos_token_id": stops, "min_length": 12, **bare},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "suppress_tokens": stops, "output_scores": True},
        {"do_sample": True, "top_k": 0},
        {"do_sample": True, "temperature": 2.0, "top_p": 0.8, "top_k": 20, "eos_token_id": stops},
        {"do_sample": True, "temperature": 2.0, "top_p": 0.8, "output_scores": True},
        {"do_sample": True, "top_p": 0.9, "min_p": 0.1},
        {"stopping_criteria": [lambda ids, scores: torch.isin(ids[:, -1], torch.tensor(stops))]},
        {"max_new_tokens": 1},
        {"cache_implementation": "static", "disable_compile": True},
    ]:
        want, got = compare(plain, model, **options)
        if not isinstance(want, torch.Tensor):
            assert_same_cache(cache_of(got), cache_of(want))
    streams = [Collector(), Collector()]
    for each, streamer in zip((plain, model), streams, strict=True):
        assert each.generate(**prompts(), max_new_tokens=8, eos_token_id=stops, streamer=streamer).shape[1] < 15
    torch.testing.assert_close(streams[1].seen, streams[0].seen)
    assert (replays.captures, notes(backend)) == (1, "") and replays.replays > 50


def test_other_lengths_compile_nothing_while_the_cache_grows(replays, monkeypatch):
    monkeypatch.setattr(decoder, "GRANULE", 6)
    for uneven in (False, True):
        plain, model, backend = pair(build(num_hidden_layers=3))
        compare(plain, model, prompts(uneven=uneven), max_new_tokens=4)
        graphs, captures = backend.graphs, replays.captures
        compare(plain, model, prompts(10, uneven=uneven), max_new_tokens=30)
        compare(plain, model, prompts(5, uneven=uneven))
        assert backend.graphs == graphs <= 6 and replays.captures == captures + 3 and not notes(backend)
        assert model.generate.decoder.capacity == 42


def test_a_given_cache_is_continued_and_embeddings_can_be_the_prompt(replays):
    plain, model, backend = pair(build())
    first = plain.generate(**prompts(uneven=False), max_new_tokens=3, return_dict_in_generate=True)
    name = "cache" if "cache" in first else "past_key_values"
    ids, caches = torch.cat([first.sequences, first.sequences[:, :2]], 1), [copy.deepcopy(first[name]) for _ in "ab"]
    want, got = (
        each.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=5, **{name: cache})
        for each, cache in zip((plain, model), caches, strict=True)
    )
    assert torch.equal(got, want)
    assert_same_cache(*caches)
    compare(plain, model, {"inputs_embeds": torch.randn(3, 5, 64)})
    assert replays.replays == 3 + 6 and not notes(backend)


def test_stop_strings_and_several_sequences_without_a_graph(captured):
    tokenizers = pytest.importorskip("tokenizers")
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(32 + index): index for index in range(96)}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=letters)
    plain, model, backend = pair(build())
    inputs = prompts(rows=1)
    stop = tokenizer.decode(plain.generate(**inputs, max_new_tokens=4)[0, -2:])
    assert compare(plain, model, inputs, stop_strings=[stop], tokenizer=tokenizer)[1].sequences.shape[1] <= 11
    compare(plain, model, inputs, do_sample=True, num_return_sequences=2)
    assert model.generate.decoder.suits(2, 7, 15) and not notes(backend)


@pytest.mark.parametrize(("top_k", "top_p", "least"), [(None, 0.9, 1), (7, 0.537, 1), (500, 0.0, 3), (3, 0.99, 1)])
def test_the_nucleus_is_transformers_own_also_with_ties(device, top_k, top_p, least):
    scores = (torch.randn(16, 300, device=device) * 8).round() / 4
    scores[:, ::5] = -torch.inf
    want = scores if top_k is None else hf.TopKLogitsWarper(top_k)(None, scores)
    want = hf.TopPLogitsWarper(top_p, min_tokens_to_keep=least)(None, want).softmax(-1)
    got = nucleus_weights(scores, top_k, top_p, least)
    assert not got[scores < scores.where(want > 0, torch.inf).amin(-1, keepdim=True)].any()
    torch.testing.assert_close((got / got.sum(-1, keepdim=True)).sort()[0], want.sort()[0])  # ties fall either way
