"""What another library's config file says about how each layer is quantized."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from fp8pass.checkpoint.files import Checkpoint
from fp8pass.formats import BLOCK, E2M1, E4M3, INT4, INT8, PER_ROW, PER_TENSOR, Cast, Format
from fp8pass.kernels.reference import Block

STATIC = Cast(E4M3, PER_TENSOR, "static", exact_scale=True)
MX = (1, 32)  # the block of the microscaling formats
WAY_OUT = "load the 16-bit weights with recipe= instead"
DYNAMIC_INT8 = "the inputs get symmetric int8 scales for each token, in place of the file's scheme"
MODELOPT = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8")

Inputs = Cast | Literal["dynamic", "any"] | None


class Scheme(NamedTuple):
    """How a file says that a layer is quantized. The defaults are for a file that says nothing.

    Args:
        inputs: None for weight-only. "dynamic" leaves the granularity to us, and "any" also allows an input scale.
        block: Of the weight, if it has blocks. Partial edge blocks make it impossible to tell from shapes.
        format: Of the weight, which may be stored as bytes.
        scaled: Whether an FP8 weight must have a scale. None: if any other has.
        packed: The format of the values in `weight_packed`.
        asymmetric: Whether the weight has zero points. None: if they are stored.
        exponents: A scale that is stored as a byte is a power of two.
        tiled: The scales are in cuBLAS's order.
        stacks_by_column: The scales of a stack of experts are for its last axis.
        replaced_inputs: What the report says if `inputs` stands in for the file's scheme, whose scales then go unused.
        words: Whose way of packing `qweight` follows. "gptq_v2" stores its zero points as they are, unlike "gptq".
    """

    inputs: Inputs = "any"
    block: Block | None = None
    format: Format | None = None
    scaled: bool | None = None
    outlier_threshold: float | None = 6.0
    packed: Format | None = None
    asymmetric: bool | None = False
    exponents: bool = False
    tiled: bool = False
    stacks_by_column: bool = False
    replaced_inputs: str = ""
    words: Literal["awq", "gptq", "gptq_v2"] | None = None


Schemes = Callable[[str], Scheme]  # from a layer's name in the file


def unsupported(where: object, key: str, value: object) -> ValueError:
    return ValueError(f"{where}: {key!r} is {value!r:.80}, which fp8pass does not read; {WAY_OUT}")


@contextlib.contextmanager
def parsing(where: object) -> Iterator[None]:
    """Turn the errors that JSON of an unexpected structure causes into one that names its file."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError, re.error) as error:
        raise ValueError(f"{where} has malformed quantization settings ({error!r:.200}); fetch it again") from None


def _block(where: object, key: str, sizes: Any) -> Block:
    """Partial blocks are allowed, so a wrong size can give the right number of scales. Real ones are multiples of 8."""
    if len(sizes) != 2 or not all(type(n) in (int, float) and (n == 1 or (n > 0 and n % 8 == 0)) for n in sizes):
        raise unsupported(where, key, sizes)
    return int(sizes[0]), int(sizes[1])


def _cast(where: object, side: str, fields: dict[str, Any]) -> Cast:
    """Return the cast that compressed-tensors' QuantizationArgs describe. They default to int8 and one scale."""
    kind, bits, strategy = fields.get("type", "int"), fields.get("num_bits", 8), fields.get("strategy") or "tensor"
    format = {("float", 8): E4M3, ("float", 4): E2M1, ("int", 8): INT8, ("int", 4): INT4}.get((kind, bits))
    if format is None or (format == E2M1 and (strategy, fields.get("group_size")) != ("group", 32)):
        raise unsupported(where, *((f"{side}.num_bits", bits) if kind in ("int", "float") else (f"{side}.type", kind)))
    if strategy == "group":
        return Cast(format, _block(where, f"{side}.group_size", [1, fields["group_size"]]))
    if strategy == "block":
        return Cast(format, _block(where, f"{side}.block_structure", fields["block_structure"]))
    if strategy not in ("tensor", "channel", "token"):
        raise unsupported(where, f"{side}.strategy", strategy)
    return Cast(format, PER_TENSOR if strategy == "tensor" else PER_ROW)


def _group(where: object, group: dict[str, Any], layout: str) -> Scheme:
    fields, inputs = group["weights"], group.get("input_activations")
    weights = _cast(where, "weights", fields)
    scheme = Scheme(None, weights.block, scaled=True, asymmetric=not fields.get("symmetric", True))
    scheme = scheme._replace(exponents=not weights.format.is_integer and weights.block == MX)
    if weights.format == E2M1 or weights.format.is_integer:
        if "marlin" in layout:
            raise unsupported(where, "format", layout)
        scheme = scheme._replace(packed=weights.format)
    if not inputs:
        return scheme
    cast, dynamic = _cast(where, "input_activations", inputs), inputs.get("dynamic")
    if cast.format.is_integer and not (cast.format == INT8 and dynamic and inputs.get("symmetric", True)):
        return scheme._replace(inputs="dynamic", replaced_inputs=DYNAMIC_INT8)
    if not dynamic and cast != Cast(E4M3, PER_TENSOR):
        raise unsupported(where, "input_activations", f"static {cast.format} by {inputs.get('strategy')}")
    return scheme._replace(inputs="dynamic" if cast.format == E2M1 else cast if dynamic else STATIC)


def _compressed_tensors(where: object, config: dict[str, Any]) -> Schemes:
    if config.get("transform_config"):  # its weights are rotated, and need inputs that are
        raise unsupported(where, "transform_config", "set")
    targets: dict[str, Scheme] = {}
    for group in (config.get("config_groups") or {}).values():
        if group.get("weights"):
            layout = str(group.get("format") or config.get("format"))
            targets |= dict.fromkeys(group["targets"], _group(where, group, layout))
    patterns = {re.compile(target[3:]): scheme for target, scheme in targets.items() if target.startswith("re:")}
    classes = [scheme for target, scheme in targets.items() if target.isidentifier() and target[0].isupper()]
    otherwise = targets.get("Linear", classes[0] if classes else Scheme(scaled=True))
    return lambda name: targets.get(name) or next((s for p, s in patterns.items() if p.match(name)), otherwise)


def modelopt_scheme(where: object, name: object) -> Scheme:
    """Return the scheme of one of ModelOpt's algorithms, by its name."""
    if (algorithm := str(name).upper()) not in MODELOPT:
        raise unsupported(where, "quant_algo", name)
    if algorithm == "FP8_PB_WO":
        return Scheme(None, (BLOCK, BLOCK), scaled=True)
    if algorithm == "MXFP8":
        return Scheme("dynamic", MX, scaled=True, exponents=True)
    return Scheme(STATIC if algorithm == "FP8" else "dynamic", scaled=True)


def _modelopt(where: object, config: dict[str, Any]) -> Schemes:
    def scheme(fields: dict[str, Any]) -> Scheme:
        return modelopt_scheme(where, fields.get("quant_algo"))

    layers = {name: scheme(fields) for name, fields in (config.get("quantized_layers") or {}).items()}
    otherwise = Scheme(scaled=True) if layers else scheme(config)
    return lambda name: layers.get(name, otherwise)


def _awq_or_gptq(where: object, config: dict[str, Any], method: str) -> Scheme:
    keys, known = (
        (("version", "format"), ["gemm"]) if method == "awq" else (("checkpoint_format", "format"), ["gptq", "gptq_v2"])
    )
    key = next((key for key in keys if config.get(key)), keys[0])
    layout = "marlin" if config.get("is_marlin_format") else str(config.get(key) or known[0]).lower()
    if layout not in known:
        raise unsupported(where, key, layout)
    bits, group = config.get("bits", 4), config.get("group_size", 128)
    if bits not in ((4,) if method == "awq" else (4, 8)):
        raise unsupported(where, "bits", bits)
    block = PER_ROW if group == -1 else _block(where, "group_size", [1, group])
    words: Any = "awq" if method == "awq" else layout
    return Scheme(None, block, scaled=True, packed=INT4 if bits == 4 else INT8, words=words)


def _configured(where: object, config: dict[str, Any]) -> Schemes:
    method = config.get("quant_method", "bitsandbytes" if {"load_in_8bit", "load_in_4bit"} & {*config} else None)
    if method == "compressed-tensors":
        return _compressed_tensors(where, config)
    if method == "modelopt" or "quant_algo" in config:
        return _modelopt(where, config)
    if method in ("fp8", "mxfp8"):
        static, sizes = config.get("activation_scheme") == "static", config.get("weight_block_size")
        block = _block(where, "weight_block_size", sizes) if sizes else MX if method == "mxfp8" else None
        exponents = block == MX or config.get("scale_fmt") == "ue8m0"
        scheme = Scheme(STATIC if static else "dynamic", block, scaled=True, exponents=exponents)
    elif method in ("awq", "gptq"):
        scheme = _awq_or_gptq(where, config, method)
    elif method == "fbgemm_fp8":
        scheme = Scheme("dynamic", scaled=True, stacks_by_column=True)
    elif method == "bitsandbytes":
        threshold = config.get("llm_int8_threshold", 6.0) or None
        if threshold is not None and not threshold > 0:
            raise unsupported(where, "llm_int8_threshold", threshold)
        scheme = Scheme(outlier_threshold=threshold)
    elif method in ("mxfp4", "torchao"):  # their keys and headers say it all
        scheme = Scheme(scaled=True)
    else:
        raise unsupported(where, "quant_method", method)
    return lambda name: scheme


def quantization_settings(config: dict[str, Any]) -> Any:
    """Return the quantization settings in a config.json, or None. A null there means that it is not quantized."""
    text = config.get("text_config")
    return config.get("quantization_config") or (text.get("quantization_config") if isinstance(text, dict) else None)


def config_schemes(checkpoint: Checkpoint) -> Schemes:
    where, config = checkpoint.config("config.json")
    if not (settings := quantization_settings(config)):
        where, config = checkpoint.config("hf_quant_config.json")
        settings = config.get("quantization")
    if not settings:  # AutoGPTQ's own file, which its early releases wrote alone
        where, config = checkpoint.config("quantize_config.json")
        settings = config and {"quant_method": "gptq", **config}
    with parsing(where):
        return _configured(where, settings) if settings else lambda name: Scheme()
