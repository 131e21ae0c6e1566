"""What another library's config or header says about how each layer is quantized."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from fp8pass.checkpoint.files import Checkpoint, parse_json
from fp8pass.formats import BLOCK, E4M3, E5M2, INT8, PER_ROW, PER_TENSOR, Cast, Format
from fp8pass.kernels.reference import Block

STATIC = Cast(E4M3, PER_TENSOR, "static", exact_scale=True)
_COMFY_FORMATS = {"float8_e4m3fn": E4M3, "float8_e5m2": E5M2, "float8_e4m3fn_rowwise": E4M3}
_MODELOPT = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
WAY_OUT = "load the 16-bit weights with recipe= instead"


class Scheme(NamedTuple):
    """The default is for a file that says nothing.

    Args:
        inputs: None for weight-only. "dynamic" leaves the granularity to us, and "any" also allows an input scale.
        block: Of the weight, if it has blocks. Partial edge blocks make it impossible to tell from shapes.
        format: Of the weight, which may be stored as bytes.
        scaled: Whether an FP8 weight must have a scale. None: if any other has.
    """

    inputs: Cast | Literal["dynamic", "any"] | None = "any"
    block: Block | None = None
    format: Format | None = None
    scaled: bool | None = None
    outlier_threshold: float | None = 6.0


Schemes = Callable[[str], Scheme]  # from a layer's name in the file


def _unsupported(where: object, key: str, value: object) -> ValueError:
    return ValueError(f"{where}: {key!r} is {value!r}, which fp8pass does not read; {WAY_OUT}")


def _cast(where: object, side: str, fields: dict[str, Any]) -> Cast:
    """From compressed-tensors' QuantizationArgs."""
    for key, wanted in {"num_bits": 8, "symmetric": True}.items():
        if fields.get(key, wanted) != wanted:
            raise _unsupported(where, f"{side}.{key}", fields[key])
    format, strategy = E4M3 if fields.get("type") == "float" else INT8, fields.get("strategy") or "tensor"
    blocks: dict[str, Any] = {"tensor": PER_TENSOR, "channel": PER_ROW, "token": PER_ROW}
    if format == E4M3:
        blocks |= {"group": (1, fields.get("group_size")), "block": tuple(fields.get("block_structure") or ())}
    if strategy not in blocks:
        raise _unsupported(where, f"{side}.strategy", strategy)
    if side == "weights" or fields.get("dynamic"):
        return Cast(format, blocks[strategy])
    if (format, strategy) != (E4M3, "tensor"):
        raise _unsupported(where, side, f"static {format} by {strategy}")
    return STATIC


def _compressed_tensors(where: object, config: dict[str, Any]) -> Schemes:
    if config.get("transform_config"):  # its weights are rotated, and need inputs that are
        raise _unsupported(where, "transform_config", "set")
    targets: dict[str, Scheme] = {}
    for group in (config.get("config_groups") or {}).values():
        if (format := group.get("format") or config.get("format")) and "pack" in format:
            raise _unsupported(where, "format", format)
        if group.get("weights"):
            weights, inputs = _cast(where, "weights", group["weights"]), group.get("input_activations")
            inputs = _cast(where, "input_activations", inputs) if inputs else None
            targets |= dict.fromkeys(group["targets"], Scheme(inputs, weights.block, scaled=True))
    patterns = {re.compile(target[3:]): scheme for target, scheme in targets.items() if target.startswith("re:")}
    classes = [scheme for target, scheme in targets.items() if target.isidentifier() and target[0].isupper()]
    otherwise = targets.get("Linear", classes[0] if classes else Scheme(scaled=True))
    return lambda name: targets.get(name) or next((s for p, s in patterns.items() if p.match(name)), otherwise)


def _modelopt(where: object, config: dict[str, Any]) -> Schemes:
    def scheme(fields: dict[str, Any]) -> Scheme:
        if (algorithm := str(fields.get("quant_algo")).upper()) not in _MODELOPT:
            raise _unsupported(where, "quant_algo", fields.get("quant_algo"))
        if algorithm == "FP8_PB_WO":
            return Scheme(None, (BLOCK, BLOCK), scaled=True)
        return Scheme(STATIC if algorithm == "FP8" else "dynamic", scaled=True)

    layers = {name: scheme(fields) for name, fields in (config.get("quantized_layers") or {}).items()}
    otherwise = Scheme(scaled=True) if layers else scheme(config)
    return lambda name: layers.get(name, otherwise)


def _configured(where: object, config: dict[str, Any]) -> Schemes:
    method = config.get("quant_method", "bitsandbytes" if "load_in_8bit" in config else None)
    if method == "compressed-tensors":
        return _compressed_tensors(where, config)
    if method == "modelopt" or "quant_algo" in config:
        return _modelopt(where, config)
    if method == "fp8":
        static, block = config.get("activation_scheme") == "static", config.get("weight_block_size")
        scheme = Scheme(STATIC if static else "dynamic", block and Cast(E4M3, tuple(block)).block, scaled=True)
    elif method == "fbgemm_fp8":
        scheme = Scheme("dynamic", scaled=True)
    elif method == "bitsandbytes":
        if config.get("load_in_4bit"):
            raise _unsupported(where, "load_in_4bit", True)
        scheme = Scheme(outlier_threshold=config.get("llm_int8_threshold", 6.0) or None)
    else:
        raise _unsupported(where, "quant_method", method)
    return lambda name: scheme


def _comfy(checkpoint: Checkpoint) -> Schemes | None:
    tensors = checkpoint.tensors
    markers = {key.removesuffix("scaled_fp8"): value for key, value in tensors.items() if key.endswith("scaled_fp8")}
    layers: dict[str, tuple[object, Any]] = {}
    for file, metadata in checkpoint.metadata.items():
        fields = parse_json(metadata.get("_quantization_metadata", "{}"), f"{file}: '_quantization_metadata'")
        if str(version := fields.get("format_version", 1)).partition(".")[0] not in ("0", "1"):
            raise _unsupported(file, "format_version", version)
        layers |= {name: (f"{file}: {name!r}", layer) for name, layer in fields.get("layers", {}).items()}
    for key, stored in tensors.items():
        if key.endswith(".comfy_quant"):
            layers[key.removesuffix(".comfy_quant")] = stored, parse_json(bytes(stored.read().tolist()), stored)

    def scheme(name: str) -> Scheme:
        where, layer = layers.get(name) or layers.get(name.removeprefix("model.diffusion_model."), (None, None))
        if layer is None:
            marker = markers.get(max((prefix for prefix in markers if name.startswith(prefix)), key=len, default=""))
            return Scheme(None if marker and marker.shape == (2,) else "any", scaled=False)
        layer = layer if isinstance(layer, dict) else {"format": layer}
        if layer.get("format") not in _COMFY_FORMATS:
            raise _unsupported(where, "format", layer.get("format"))
        inputs: Any = None if layer.get("full_precision_matrix_mult") else "any"
        return Scheme(inputs, format=_COMFY_FORMATS[layer["format"]], scaled=True)

    return scheme if markers or layers else None


def find_schemes(checkpoint: Checkpoint) -> Schemes:
    where: object = checkpoint.path
    try:
        if comfy := _comfy(checkpoint):
            return comfy
        for name, key in (("config.json", "quantization_config"), ("hf_quant_config.json", "quantization")):
            where, config = checkpoint.config(name)
            if fields := config.get(key) or (config.get("text_config") or {}).get(key):
                return _configured(where, fields)
    except (LookupError, TypeError, AttributeError, re.error) as error:
        raise ValueError(f"{where} has malformed quantization settings ({error!r}); fetch it again") from None
    return lambda name: Scheme()
