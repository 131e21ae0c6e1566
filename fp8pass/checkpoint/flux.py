"""From the names and fused layers of the original Flux release to those of diffusers' FluxTransformer2DModel."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

import torch

_EMBEDDERS = {"time_in": "timestep_embedder", "vector_in": "text_embedder", "guidance_in": "guidance_embedder"}
# Several names share a module's rows out among them.
_OUTER = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
    **{f"{old}.in_layer": f"time_text_embed.{new}.linear_1" for old, new in _EMBEDDERS.items()},
    **{f"{old}.out_layer": f"time_text_embed.{new}.linear_2" for old, new in _EMBEDDERS.items()},
}
_DOUBLE = {
    "img_mod.lin": "norm1.linear",
    "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "img_attn.proj": "attn.to_out.0",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mod.lin": "norm1_context.linear",
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
    "txt_attn.proj": "attn.to_add_out",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
}
_SINGLE = {
    "modulation.lin": "norm.linear",
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
    "linear2": "proj_out",
}
_BLOCKS = {"double_blocks": ("transformer_blocks", _DOUBLE), "single_blocks": ("single_transformer_blocks", _SINGLE)}
_KEY = re.compile(r"(?:(double_blocks|single_blocks)\.(\d+)\.)?(.+)\.(weight|bias|scale)")


def applies(file_keys: Collection[str], model_keys: Collection[str]) -> bool:
    return "img_in.weight" in file_keys and "x_embedder.weight" in model_keys and "img_in.weight" not in model_keys


def to_diffusers(state: dict[str, Any]) -> dict[str, Any]:
    """Keys that are not Flux's pass through."""
    result, width = {}, state["img_in.weight"].shape[0]
    for key, value in state.items():
        match = _KEY.fullmatch(key)
        blocks, table = _BLOCKS.get(match[1], ("", _OUTER)) if match else ("", {})
        if not match or match[3] not in table:
            result[key] = value
            continue
        names = table[match[3]].split()
        if names == ["norm_out.linear"]:  # the release has the shift first, and diffusers the scale
            value = torch.cat([value[width:], value[:width]])
        prefix, suffix = f"{blocks}.{match[2]}." if blocks else "", ".bias" if match[4] == "bias" else ".weight"
        for index, name in enumerate(names):
            end = None if name == names[-1] else (index + 1) * width
            result[prefix + name + suffix] = value if len(names) == 1 else value[index * width : end]
    return result
