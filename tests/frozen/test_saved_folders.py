"""What `save_pretrained` writes is the model that was asked for, and what was not written whole is never loaded."""

import itertools
import os
import shutil
import signal

import pytest
import safetensors.torch
import torch
import transformers

import fp8pass
from fp8pass.frozen.calibration import still_calibrating
from tests.checkpoint.cases import bits, meta, refused
from tests.checkpoint.test_data_loss import in_a_child, posix_only, run_out_of_room
from tests.frozen.test_libraries import TOKENS, flux
from tests.frozen.test_pretrained import CAUSAL, MIXED, MODELS, assert_same_bits, plain
from tests.harness import error

UP = "model.layers.0.mlp.up_proj.weight"


def frozen(recipe="float8", model=None):
    fp8pass.quantize_(model := plain() if model is None else model, recipe)
    return model


@pytest.mark.parametrize("kind", [*MODELS, "diffusers"])
def test_load_reads_it_too(kind, tmp_path):
    build = flux if kind == "diffusers" else lambda: plain(kind)
    (model := frozen(MIXED, build())).save_pretrained(tmp_path, max_shard_size="10KB")
    fp8pass.load_(loaded := build().to("meta") if kind == "diffusers" else meta(build), tmp_path)
    assert_same_bits(loaded, model)
    assert {p.dtype for p in loaded.parameters()} == {p.dtype for p in model.parameters()}


@pytest.mark.parametrize("save", [fp8pass.save, lambda model, path: model.save_pretrained(path)])
def test_load_sets_the_generation_config(save, tmp_path):
    (model := frozen()).generation_config.eos_token_id = [5, 6]
    save(model, tmp_path)
    fp8pass.load_(loaded := plain(), tmp_path)
    assert loaded.generation_config.eos_token_id == [5, 6]


@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_a_folder_that_is_loaded_dequantized_is_saved_as_a_plain_one(library, tmp_path):
    (source := frozen(model=plain() if library == "transformers" else flux())).save_pretrained(tmp_path / "frozen")
    kind, folder = type(source), tmp_path / "frozen"
    own = library == "transformers"
    model = kind(kind.config_class.from_pretrained(folder)) if own else kind.from_config(kind.load_config(folder))
    assert not fp8pass.load_(model, folder, exclude="").converted
    model.save_pretrained(tmp_path / "plain")
    assert bits(kind.from_pretrained(tmp_path / "plain")) == bits(model)


def test_a_given_state_dict_is_what_is_saved(tmp_path):
    model = frozen(fp8pass.get_recipe("int4").weight_only(), plain(dtype=torch.float32))
    state = {key: value.contiguous() for key, value in model.state_dict().items()}  # plain values, as an EMA holds
    state |= {"model.norm.weight": state["model.norm.weight"] * 5, UP: -state[UP]}
    model.save_pretrained(tmp_path, state_dict=dict(state))
    back = CAUSAL.from_pretrained(tmp_path).state_dict()
    assert 0 < error(back.pop(UP), state[UP]) < 0.15
    assert all(torch.equal(value, state[key]) for key, value in back.items())
    with pytest.raises(ValueError, match="in state_dict= is a FrozenTensor of int8"):
        model.save_pretrained(tmp_path, state_dict=frozen("int8").state_dict())


def test_a_weight_that_is_no_longer_frozen_is_not_saved_as_one(tmp_path):
    layer = (model := frozen()).model.layers[0].mlp.up_proj
    layer._parameters["weight"] = torch.nn.Parameter(layer.weight.contiguous())
    with pytest.raises(ValueError, match="was frozen, but is now a Tensor"):
        model.save_pretrained(tmp_path)
    assert not os.listdir(tmp_path)


def test_an_unfinished_calibration_starts_again(tmp_path):
    (model := frozen("float8_static"))(TOKENS)
    model.save_pretrained(tmp_path)
    (other := frozen("float8_static")).load_state_dict(model.state_dict())
    assert model.model.layers[0].mlp.up_proj.calibration.any() and len(still_calibrating(model)) == 14
    assert still_calibrating(CAUSAL.from_pretrained(tmp_path)) == still_calibrating(other) == still_calibrating(model)


def test_a_trainer_resumes_and_loads_its_best_model(tmp_path):
    def trainer(**options):
        rows = [{"input_ids": row, "labels": row} for row in TOKENS]
        options |= {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "use_cpu": True, "report_to": []}
        model = frozen(model=plain(dtype=torch.float32))
        return transformers.Trainer(
            model, transformers.TrainingArguments(tmp_path, **options), train_dataset=rows, eval_dataset=rows
        )

    (first := trainer(eval_strategy="steps", eval_steps=2, load_best_model_at_end=True)).train()
    assert first.state.best_model_checkpoint.endswith("checkpoint-4")
    (resumed := trainer()).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same_bits(resumed.model, first.model)


@pytest.mark.parametrize(("saved", "held"), [("int8", "float8"), ("float8", "int8"), ("int4_wo", "float8")])
def test_packed_weights_of_another_recipe_are_not_loaded_as_a_state_dict(saved, held, tmp_path):
    frozen(saved).save_pretrained(tmp_path)
    weight = (model := frozen(held)).get_parameter(UP).contiguous()
    with pytest.raises(RuntimeError, match=f"{UP} (does not hold|has .* bytes)"):
        model.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"), strict=False)
    assert torch.equal(model.get_parameter(UP), weight)


@pytest.mark.parametrize("writer", ["save", "export", "transformers", "diffusers"])
def test_a_file_that_ends_in_zeros_is_refused_by_name(writer, tmp_path):
    build = flux if writer == "diffusers" else plain
    if writer in ("save", "export"):
        fp8pass.save(frozen(), tmp_path, format="fp8pass" if writer == "save" else "compressed-tensors")
    else:
        frozen(model=build()).save_pretrained(tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-100] + bytes(100))
    with refused(model := build(), f"{file.name} is damaged"):
        fp8pass.load_(model, tmp_path)
    if writer not in ("save", "export"):
        with pytest.raises(ValueError, match=f"{file.name} is damaged"):
            type(model).from_pretrained(tmp_path)


@posix_only
@pytest.mark.parametrize("fault", ["killed", "full disk"])
@pytest.mark.parametrize(
    ("library", "earlier"), [("transformers", None), ("transformers", "float8"), ("diffusers", "int8")]
)
def test_an_interrupted_save_leaves_either_model_or_an_error(library, earlier, fault, tmp_path):
    build, size = (plain, "20KB") if library == "transformers" else (flux, "100KB")
    models = {"old": frozen(earlier, build()) if earlier else build(), "new": frozen(model=build())}
    for parameter in models["new"].parameters():
        if parameter.requires_grad:
            parameter.data += 1
    models["old"].save_pretrained(tmp_path / "old", max_shard_size=size)

    def save(folder, step):
        """Each library writes one shard after another. Stop before one of them."""
        calls, real = itertools.count(), safetensors.torch.save_file

        def write(*args, **kwargs):
            if next(calls) == step:
                if fault == "killed":
                    os.kill(os.getpid(), signal.SIGKILL)
                run_out_of_room()
            real(*args, **kwargs)

        safetensors.torch.save_file = transformers.modeling_utils.safe_save_file = write
        models["new"].save_pretrained(folder, max_shard_size=size)

    outcomes = []
    for step in itertools.count():
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(step))
        finished = in_a_child(lambda folder=folder, step=step: save(folder, step)) == 0
        for read in (type(models["old"]).from_pretrained, lambda path: fp8pass.load_(m := build(), path) and m):
            try:
                found = bits(read(folder))
            except (ValueError, OSError, safetensors.SafetensorError):
                outcomes.append("error")
            else:
                [name] = (name for name, model in models.items() if bits(model) == found)
                outcomes.append(name)
        if finished:
            break
    assert outcomes[-2:] == ["new", "new"] and "error" in outcomes and step > 1


def test_a_transformers_that_would_misread_the_folder_is_refused(tmp_path, monkeypatch):
    frozen().save_pretrained(tmp_path)
    monkeypatch.setattr("fp8pass.frozen.pretrained.for_transformers.transformers.__version__", "5.7.0")
    with pytest.raises(ImportError, match=r"needs transformers 5\.8 or newer, not 5\.7\.0"):
        CAUSAL.from_pretrained(tmp_path)
