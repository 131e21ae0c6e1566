"""How each layer is quantized, for the libraries that say so in the safetensors file itself.

They are ComfyUI, ModelOpt when it writes ComfyUI's header, and torchao.
"""

from __future__ import annotations

from typing import Any

from fp8pass.checkpoint.files import Checkpoint, FileTensor, parse_json, read_json
from fp8pass.checkpoint.schemes import (
    DYNAMIC_INT8,
    MODELOPT,
    MX,
    Scheme,
    Schemes,
    modelopt_scheme,
    parsing,
    unsupported,
)
from fp8pass.formats import E4M3, E5M2, PER_TENSOR

_COMFY = {
    "float8_e4m3fn": Scheme(format=E4M3),
    "float8_e4m3fn_rowwise": Scheme(format=E4M3),
    "float8_e5m2": Scheme(format=E5M2),
    "mxfp8": Scheme("dynamic", MX, E4M3, exponents=True, tiled=True),
    "int8_tensorwise": Scheme("dynamic"),
}
_TORCHAO_TYPES = ("Float8Tensor", "Int8Tensor", "MXTensor")
# What follows `P._weight_` in torchao's key, and what follows `P.` in the usual one.
_TORCHAO_PARTS = {
    "qdata": "weight",
    "scale": "weight_scale",
    "zero_point": "weight_zero_point",
    "act_quant_scale": "input_scale",
    "act_quant_zero_point": "input_zero_point",
}


def _comfy_layer(where: object, layer: Any, has_input_scale: bool, by_modelopt: bool) -> Scheme:
    """ModelOpt gives its own algorithm as the format. Its "mxfp8" differs from ComfyUI's, whose scales are tiled."""
    with parsing(where):
        layer = layer if isinstance(layer, dict) else {"format": layer}
        if str(layer.get("format")).upper() in MODELOPT and (by_modelopt or layer["format"] not in _COMFY):
            return modelopt_scheme(where, layer["format"])
        if layer.get("format") not in _COMFY:
            raise unsupported(where, "format", layer.get("format"))
        if layer.get("convrot") or (layer.get("params") or {}).get("convrot"):  # its inputs must be rotated too
            raise unsupported(where, "convrot", True)
    scheme = _COMFY[layer["format"]]._replace(scaled=True)
    if layer.get("full_precision_matrix_mult"):
        return scheme._replace(inputs=None)
    return scheme._replace(replaced_inputs=DYNAMIC_INT8) if has_input_scale and scheme.format is None else scheme


def comfy_schemes(checkpoint: Checkpoint) -> Schemes | None:
    """Return None unless the file has ComfyUI's markers. Bundles mix formats, so a layer's is checked when used."""
    tensors = checkpoint.tensors
    markers = {key.removesuffix("scaled_fp8"): value for key, value in tensors.items() if key.endswith("scaled_fp8")}
    by_modelopt = any("quant_algo" in each.get("quantization_config", "") for each in checkpoint.metadata.values())
    layers: dict[str, tuple[object, Any]] = {}
    for file, metadata in checkpoint.metadata.items():
        fields = parse_json(metadata.get("_quantization_metadata", "{}"), f"{file}: '_quantization_metadata'")
        if str(version := fields.get("format_version", 1)).partition(".")[0] not in ("0", "1"):
            raise unsupported(file, "format_version", version)
        with parsing(file):
            layers |= {name: (f"{file}: {name!r}", layer) for name, layer in fields.get("layers", {}).items()}
    for key, stored in tensors.items():
        if key.endswith(".comfy_quant"):
            layers[key.removesuffix(".comfy_quant")] = stored, read_json(stored)

    def scheme(name: str) -> Scheme:
        if found := layers.get(name) or layers.get(name.removeprefix("model.diffusion_model.")):
            return _comfy_layer(*found, f"{name}.input_scale" in tensors, by_modelopt)
        marker = markers.get(max((prefix for prefix in markers if name.startswith(prefix)), key=len, default=""))
        return Scheme(None if marker and marker.shape == (2,) else "any", scaled=False)

    return scheme if markers or layers else None


def _torchao_weight(where: str, fields: dict[str, Any], parts: dict[str, FileTensor]) -> Scheme:
    kind, settings, shape = fields["_type"], fields["_data"], parts["qdata"].shape
    if kind not in _TORCHAO_TYPES:
        raise unsupported(where, "_type", kind)
    if unknown := set(fields["_tensor_data_names"]) - set(_TORCHAO_PARTS):
        raise unsupported(where, "_tensor_data_names", unknown)
    inputs = settings.get("act_quant_kwargs")
    scheme = Scheme("dynamic" if inputs else None, scaled=True, asymmetric=None)
    if kind == "MXTensor":
        if not parts["qdata"].dtype.is_floating_point:
            raise unsupported(where, "elem_dtype", settings["elem_dtype"]["_data"])
        if settings["block_size"] != MX[1]:
            raise unsupported(where, "block_size", settings["block_size"])
        return scheme._replace(block=MX, exponents=True, tiled=bool(settings["is_swizzled_scales"]))
    sizes = settings["block_size"] or shape
    if len(sizes) != len(shape) or not all(type(size) is int and size > 0 for size in sizes):
        raise unsupported(where, "block_size", sizes)
    if len(shape) in (2, 3):
        if any(length % size for size, length in zip(sizes, shape, strict=True)):  # torchao has no partial blocks
            raise unsupported(where, "block_size", sizes)
        rows, columns = (None if size == length else size for size, length in zip(sizes[-2:], shape[-2:], strict=True))
        square = sizes[-1] == sizes[-2] == 128  # blocks that happen to span an axis are still blocks
        block = (128, 128) if square and (rows, columns) != PER_TENSOR else (rows, columns)
        scheme = scheme._replace(block=block)
    asymmetric = inputs and (inputs["_data"].get("mapping_type") or {}).get("_data") == "ASYMMETRIC"
    return scheme._replace(replaced_inputs=DYNAMIC_INT8) if asymmetric or "act_quant_scale" in parts else scheme


def torchao_schemes(checkpoint: Checkpoint) -> tuple[Schemes | None, dict[str, FileTensor]]:
    """Return the schemes, or None if torchao did not write the file, and the tensors under their usual keys."""
    described = {key: (file, text) for file, metadata in checkpoint.metadata.items() for key, text in metadata.items()}
    tensors, schemes = dict(checkpoint.tensors), {}
    for key in [key for key in tensors if key.endswith("_qdata")]:
        module, dot, attribute = key.removesuffix("_qdata").rpartition(".")
        weight, start = module + dot + attribute.removeprefix("_"), key.removesuffix("qdata")
        if weight not in described or weight in tensors:
            raise ValueError(
                f"{tensors[key]} is torchao's, and needs the header to describe {weight!r}, and no tensor of that "
                "name; save it again with the metadata that flatten_tensor_state_dict returns"
            )
        where, linear = f"{described[weight][0]}: the metadata {weight!r}", attribute == "_weight"
        parts = {part: tensors.pop(start + part) for part in _TORCHAO_PARTS if start + part in tensors}
        with parsing(where):
            fields = parse_json(described[weight][1], where)
            schemes[module if linear else weight] = _torchao_weight(where, fields, parts)
            if absent := [part for part in fields["_tensor_data_names"] if part not in parts]:
                raise ValueError(f"{where} lists {start + absent[0]!r}, which is missing; fetch the checkpoint again")
        for part, stored in parts.items():
            name = _TORCHAO_PARTS[part]
            tensors[module + dot + name if linear else weight if part == "qdata" else f"{weight}_{name}"] = stored
    return (lambda name: schemes.get(name, Scheme(scaled=False))) if schemes else None, tensors
