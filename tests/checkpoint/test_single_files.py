"""Wan and Flux 2 under the names of their releases, against diffusers' converters on the dequantized values."""

import pytest
import torch

from fp8pass.checkpoint import load_
from tests.checkpoint.cases import E4M3, bits, refused, write

diffusers = pytest.importorskip("diffusers")


def wan():
    """The model, diffusers' converter, and the shape of each tensor of the release."""
    model = diffusers.WanTransformer3DModel(
        (1, 2, 2), 2, 16, 4, 4, text_dim=48, freq_dim=16, ffn_dim=64, num_layers=1, rope_max_seq_len=8
    )
    weights = {"patch_embedding": (32, 4, 1, 2, 2), "head.head": (16, 32), "time_projection.1": (192, 32)}
    weights |= {"text_embedding.0": (32, 48), "time_embedding.0": (32, 16), "blocks.0.norm3": (32,)}
    weights |= {"blocks.0.ffn.0": (64, 32), "blocks.0.ffn.2": (32, 64)}
    attention = [f"blocks.0.{kind}_attn." for kind in ("self", "cross")]
    square = ["text_embedding.2", "time_embedding.2", *(start + name for start in attention for name in "qkvo")]
    weights |= dict.fromkeys(square, (32, 32))
    shapes = {f"{name}.weight": shape for name, shape in weights.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in weights.items()}
    shapes |= {f"{start}norm_{name}.weight": (32,) for start in attention for name in "qk"}
    shapes |= {"head.modulation": (1, 2, 32), "blocks.0.modulation": (1, 6, 32)}
    return model, "convert_wan_transformer_to_diffusers", shapes


def flux2():
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
    sizes |= {"in_channels": 16, "joint_attention_dim": 48, "timestep_guidance_channels": 16}
    model = diffusers.Flux2Transformer2DModel(**sizes, axes_dims_rope=(4, 4, 4, 4))
    weights = {"img_in": (32, 16), "txt_in": (32, 48), "single_stream_modulation.lin": (96, 32)}
    weights |= {"final_layer.linear": (16, 32), "final_layer.adaLN_modulation.1": (64, 32)}
    weights |= {"single_blocks.0.linear1": (288, 32), "single_blocks.0.linear2": (32, 128)}
    for name in ("time_in", "guidance_in"):
        weights |= {f"{name}.in_layer": (32, 16), f"{name}.out_layer": (32, 32)}
    for side in ("img", "txt"):
        double = {"attn.qkv": (96, 32), "attn.proj": (32, 32), "mlp.0": (192, 32), "mlp.2": (32, 96)}
        weights |= {f"double_blocks.0.{side}_{name}": shape for name, shape in double.items()}
        weights[f"double_stream_modulation_{side}.lin"] = (192, 32)
    owners = ("single_blocks.0", "double_blocks.0.img_attn", "double_blocks.0.txt_attn")
    shapes = {f"{owner}.norm.{kind}_norm.scale": (16,) for owner in owners for kind in ("query", "key")}
    shapes |= {f"{name}.weight": shape for name, shape in weights.items()}
    return model, "convert_flux2_transformer_checkpoint_to_diffusers", shapes


@pytest.mark.parametrize("build", [wan, flux2])
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_a_scaled_release_file_keeps_its_values(build, prefix, tmp_path):
    model, converter, shapes = build()
    plain = {key: torch.randn(shape) for key, shape in shapes.items()}
    tensors, matrices = plain | {"scaled_fp8": torch.empty(0)}, [key for key in plain if len(shapes[key]) == 2]
    for key in matrices:
        data, scale = plain[key].to(E4M3), torch.rand(shapes[key][0], 1)
        tensors |= {key: data, key.replace(".weight", ".scale_weight"): scale}
        plain[key] = data.float() * scale
    report = load_(
        model, write(tmp_path, {prefix + key: value for key, value in tensors.items()}, name="a.safetensors")
    )
    assert len(report.converted) == len(matrices) + 4 * (build is flux2)  # each qkv becomes three
    for key, want in getattr(diffusers.loaders.single_file_utils, converter)(plain).items():
        module, _, attribute = key.rpartition(".")
        assert torch.equal(getattr(model.get_submodule(module), attribute).clone(), want), key


def test_diffusers_own_names_are_not_converted_even_beside_a_stranger(tmp_path):
    source, model = wan()[0], wan()[0]
    source.blocks[0].norm2.weight.data.normal_()  # the converter swaps norm2 and norm3
    load_(model, write(tmp_path, source.state_dict() | {"extra": torch.ones(1)}), strict=False)
    assert bits(model) == bits(source)


def test_a_file_that_the_converter_fails_on_or_drops_a_tensor_of_is_refused(tmp_path, monkeypatch):
    model, _, shapes = flux2()
    tensors = {key: torch.randn(shape) for key, shape in shapes.items()}
    with refused(model, "not those of a Flux2Transformer2DModel.*fails on them.*KeyError"):
        load_(model, write(tmp_path, tensors | {"single_blocks.0.other.weight": torch.ones(1)}))
    entry = diffusers.loaders.single_file_model.SINGLE_FILE_LOADABLE_CLASSES["Flux2Transformer2DModel"]
    real = entry["checkpoint_mapping_fn"]
    monkeypatch.setitem(
        entry, "checkpoint_mapping_fn", lambda checkpoint, config: real({k: checkpoint[k] for k in shapes})
    )
    with refused(model, "'lora.weight' has no place in the model"):
        load_(model, write(tmp_path, tensors | {"lora.weight": torch.ones(1)}))
