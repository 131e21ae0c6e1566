"""What a replay would miss either takes effect at the next call, or keeps the step from being replayed."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers as hf

import fp8pass
from tests.generation.cases import RECORDS, build, compare, notes, pair, prompts


def test_each_change_takes_effect_at_the_next_call(replays):
    plain, model, backend = pair(build("gemma3_text"))
    before = compare(plain, model)[1].logits[-1]

    def swap_weight(each):
        layer = each.model.layers[1].mlp.up_proj
        layer.weight = torch.nn.Parameter(layer.weight.flip(0))

    for change, captures in [
        (lambda each: each.model.layers[0].mlp.up_proj.weight.data.neg_(), 0),
        (swap_weight, 1),
        (lambda each: setattr(each.model.layers[1].mlp, "act_fn", torch.nn.Tanh()), 1),
        (lambda each: setattr(each.model.rotary_emb, "sliding_attention_attention_scaling", 2.0), 1),
        (lambda each: setattr(each.config, "final_logit_softcapping", 3.0), 1),
    ]:
        change(plain), change(model)
        count, after = replays.captures, compare(plain, model)[1].logits[-1]
        assert (replays.captures - count, notes(backend)) == (captures, "")
        assert not torch.allclose(after, before, atol=1e-2)
        before = after
    with torch.inference_mode():
        compare(plain, model)
    compare(plain, model)
    assert not notes(backend)


def test_disabled_and_adapters_switch_between_calls(replays):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(build(), config).eval()
    model.enable_input_require_grads()
    plain, backend = copy.deepcopy(model), fp8pass.compile_(model, "mlp", when="always")
    rounded = model.generate(**prompts(), max_new_tokens=8, **RECORDS).logits[1]
    with fp8pass.disabled():
        adapted = compare(plain, model)[1].logits[1]
        with plain.disable_adapter(), model.disable_adapter():
            assert not torch.allclose(compare(plain, model)[1].logits[1], adapted, atol=1e-2)
    assert not torch.allclose(rounded, adapted, atol=1e-3)
    assert (replays.captures, notes(backend)) == (3, "")


def test_a_hook_added_later_runs_for_every_token(replays):
    plain, model, backend = pair(build())
    model(**prompts(), output_hidden_states=True)  # which leaves idle hooks behind
    compare(plain, model)
    seen, count = [], replays.replays
    handle = model.model.embed_tokens.register_forward_hook(lambda *args: seen.append(1))
    compare(plain, model)
    assert len(seen) == 8 and replays.replays == count > 0 and "Embedding has a hook" in notes(backend)
    handle.remove()
    compare(plain, model)
    assert replays.replays == 2 * count


@pytest.mark.parametrize(("place", "reason"), [("layers.1.mlp", "side effects"), ("embed_tokens", "its own forward")])
def test_a_forward_with_side_effects_runs_for_every_token(replays, place, reason):
    plain, model, backend = pair(build())
    module, seen = model.model.get_submodule(place), []
    module.forward = lambda x: seen.append(x.sum()) or type(module).forward(module, x)
    compare(plain, model)
    assert len(seen) == 8 and not replays.captures and reason in notes(backend)


def test_a_blocks_own_forward_without_side_effects_is_replayed(replays):
    plain, model, backend = pair(build())
    for each in (plain, model):
        for layer in each.model.layers:
            layer.mlp.forward = lambda x, mlp=layer.mlp: mlp.down_proj(mlp.up_proj(x).tanh())
    compare(plain, model)
    assert replays.replays == 6 and not notes(backend)


def test_a_step_that_reads_values_on_the_host_is_not_replayed(replays):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    plain, model, backend = pair(build(max_position_embeddings=11, rope_parameters=rope))
    compare(plain, model)
    assert not replays.captures and "reads a tensor's values" in notes(backend)


def test_a_failed_capture_leaves_the_tokens_right(replays, monkeypatch):
    plain, model, backend = pair(build())

    def capturing():
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(model.generate, "pool", lambda device: type("Pool", (), {"capturing": capturing}))
    compare(plain, model)
    assert "capture failed (no room)" in notes(backend).replace("OutOfMemoryError: ", "")


@pytest.mark.parametrize(
    ("kind", "settings", "options", "reason"),
    [
        ("llama", {}, {"num_beams": 2}, "beam search"),
        ("llama", {}, {"prompt_lookup_num_tokens": 2}, "assisted generation"),
        ("llama", {}, {"output_hidden_states": True}, "output_hidden_states is set"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, {}, "cache"),
        ("phi3", {"original_max_position_embeddings": 10}, {}, "in its own way"),
    ],
)
def test_transformers_loop_runs_what_ours_does_not_cover(replays, kind, settings, options, reason):
    plain, model, backend = pair(build(kind, **settings))
    compare(plain, model, prompts(rows=1), **{"max_new_tokens": 5} | options)
    assert not replays.captures and "transformers' own loop" in notes(backend) and reason in notes(backend)


def test_transformers_own_compile_still_runs_the_shared_blocks(captured):
    plain, model, backend = pair(build(num_hidden_layers=4))
    model.lm_head.register_forward_hook(lambda *args: None)
    config = hf.CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True
    got = model.generate(**prompts(), max_new_tokens=4, cache_implementation="static", compile_config=config)
    assert torch.equal(got, plain.generate(**prompts(), max_new_tokens=4)) and "hook" in notes(backend)
    assert 2 <= backend.graphs <= 6


def test_copies_are_plain_models_with_their_own_weights(replays):
    plain, model, _ = pair(build())
    compare(plain, model)
    copies, count = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))], replays.replays
    model.lm_head.weight.data.neg_()
    for each in copies:
        compare(plain, each)
    assert all(each.generate.__self__ is each for each in [*copies, copy.copy(model)]) and replays.replays == count


def test_a_forward_with_gradients_frees_the_cache(captured):
    _, model, _ = pair(build())
    model.generate(**prompts(), max_new_tokens=3)
    keys = weakref.ref(model.generate.decoder._cache.layers[0].keys)
    with torch.no_grad():
        model(**prompts())
    assert keys() is not None
    gc.disable()
    try:
        model(**prompts())
        assert keys() is None
    finally:
        gc.enable()


def test_generation_false_compiles_nothing_and_a_second_compile_replaces_it(replays):
    plain, model, backend = pair(build(), generation=False)
    compare(plain, model)
    assert backend.graphs == replays.captures == 0
    pair(model)
    compare(plain, model)
    assert replays.captures == 1
    with pytest.raises(ValueError, match="generation"):
        fp8pass.compile_(model, generation="yes")


def test_grpo_rollouts_are_replayed_and_stop_compiling(replays, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from bench.jobs.finetuning import make_tokenizer

    settings = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 6, "max_steps": 4}
    settings |= {"beta": 0.1, "learning_rate": 0.0, "logging_steps": 1, "report_to": "none", "save_strategy": "no"}
    tokenizer, graphs = make_tokenizer(96), []
    build().save_pretrained(tmp_path)

    class Counter(hf.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            graphs.append(backend.graphs)

    trainer = trl.GRPOTrainer(
        str(tmp_path),
        lambda completion_ids, **_: [float(row[0]) for row in completion_ids],
        trl.GRPOConfig(str(tmp_path), use_cpu=True, disable_tqdm=True, **settings),
        datasets.Dataset.from_dict({"prompt": ["7 " * length for length in range(3, 11)]}),
        processing_class=tokenizer,
        callbacks=[Counter()],
    )
    backend = fp8pass.compile_(trainer, when="always")
    trainer.train()
    assert replays.captures == 4 and replays.replays >= 12 and not notes(backend)
    assert graphs[1] == graphs[-1] and [log["kl"] for log in trainer.state.log_history if "kl" in log] == [0] * 4
