"""The original Flux release's layout, against diffusers' own converter."""

import pytest
import torch

from fp8pass.checkpoint import flux, load_
from fp8pass.checkpoint.entries import Entry
from fp8pass.checkpoint.lazy import converted
from tests import zoo
from tests.checkpoint.cases import E4M3, meta, values, write
from tests.harness import error


def release(width, head, inputs, guidance, make):
    """Its state dict, for two blocks of each kind."""
    linears = {"img_in": (width, 16), "txt_in": (width, 32), "final_layer.linear": (16, inputs)}
    linears["final_layer.adaLN_modulation.1"] = (2 * width, inputs)
    for name, size in {"time_in": 256, "vector_in": 32, **({"guidance_in": 256} if guidance else {})}.items():
        linears |= {f"{name}.in_layer": (width, size), f"{name}.out_layer": (width, inputs)}
    double = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4)}
    single = {"modulation.lin": (3, 1), "linear1": (7, 1), "linear2": (1, 5)}
    norms = []
    for index in range(2):
        for start in (f"double_blocks.{index}.img_", f"double_blocks.{index}.txt_", f"single_blocks.{index}."):
            table, owner = (single, start) if "single" in start else (double, start + "attn.")
            linears |= {start + name: (rows * width, columns * inputs) for name, (rows, columns) in table.items()}
            norms += [f"{owner}norm.{kind}_norm.scale" for kind in ("query", "key")]
    state = {f"{name}.weight": make(shape) for name, shape in linears.items()}
    return (
        state | {f"{name}.bias": make(shape[:1]) for name, shape in linears.items()} | {n: make((head,)) for n in norms}
    )


@pytest.mark.parametrize("guidance", [False, True])
def test_the_mapping_is_diffusers_own(guidance):
    theirs = pytest.importorskip("diffusers.loaders.single_file_utils").convert_flux_transformer_checkpoint_to_diffusers
    state = release(3072, 128, 2, guidance, torch.randn)  # its converter knows only the real number of rows
    want = theirs(dict(state))
    entries = {key: Entry(key, tuple(value.shape), value.dtype, value.clone) for key, value in state.items()}
    for function in (flux.to_diffusers, theirs):  # a user may pass such a converter as it is
        got = converted(entries, function)
        assert got.keys() == want.keys() and all(torch.equal(got[key].read(), want[key]) for key in want)


@pytest.mark.parametrize("layout", ["comfy", "rows", "flux-fp8-api", "cast"])
def test_a_quantized_release_file_loads_into_diffusers_model(layout, tmp_path):
    plain = release(32, 16, 32, False, lambda shape: torch.randn(shape) * (0.1 if len(shape) == 2 else 0.3))
    tensors = dict(plain)
    for key, weight in plain.items():
        name = key.removesuffix(".weight")
        if layout == "cast":
            tensors[key] = weight.to(E4M3)
            plain[key] = tensors[key].float()
        elif weight.dim() == 2:
            scale = (weight.abs().amax(1, keepdim=True) if layout == "rows" else weight.abs().amax()) / 448
            tensors[key] = data = (weight / scale).to(E4M3)
            plain[key] = data.float() * scale
            if layout == "flux-fp8-api":
                tensors |= {key: torch.zeros(1), f"{name}.float8_data": data, f"{name}.scale_reciprocal": scale}
                tensors[f"{name}.input_scale"] = torch.tensor(1024.0)
            else:
                tensors[f"{name}.scale_weight"] = scale
    if layout == "comfy":
        tensors = {f"model.diffusion_model.{k}": v for k, v in (tensors | {"scaled_fp8": torch.empty(0)}).items()}
    (reference, call), (model, _) = zoo.flux(), meta(zoo.flux)
    reference.load_state_dict(want := flux.to_diffusers(plain))
    report = load_(model, write(tmp_path, tensors, name="flux1-fp8.safetensors"), dtype=torch.float32)
    assert len(report.converted) == (41 if layout == "cast" else 48)
    for name in report.converted:
        assert torch.equal(values(model.get_submodule(name)), want[f"{name}.weight"]), name
    modulation = model.transformer_blocks[0].norm1.linear.recipe
    assert (modulation.forward.lhs is None) == (layout != "flux-fp8-api")
    assert error(call(model, "cpu"), call(reference, "cpu")) < (0.15 if layout == "flux-fp8-api" else 0.08)
