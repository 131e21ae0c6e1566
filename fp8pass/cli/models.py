"""Load a transformers or diffusers model by its hub name or folder. No code from the hub is run."""

from __future__ import annotations

import argparse
import importlib
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fp8pass.frozen.freezing import check_placement

_DENOISERS = ("transformer", "unet")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


def _require(package: str, purpose: str, install: str | None = None) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {package} ({error}); run: pip install {install or package}") from error


def choose_device(name: str | None) -> torch.device:
    device = check_placement(name or ("cuda" if torch.cuda.is_available() else "cpu"), None)
    assert device is not None
    return device


class Source(NamedTuple):
    name: str
    subfolder: str = ""

    def find(self, file: str) -> Path | None:
        if Path(self.name).is_dir():
            path = Path(self.name, self.subfolder, file)
            return path if path.is_file() else None
        purpose = f"finding {self.name!r}, which is not a folder,"
        hub = _require("huggingface_hub", purpose, "transformers  # or diffusers, for its models")
        try:
            return Path(hub.hf_hub_download(self.name, file, subfolder=self.subfolder or None))
        except (OSError, ValueError):  # offline and through a mirror, a missing file looks like a missing model
            return None

    def read(self, file: str) -> dict[str, Any] | None:
        path = self.find(file)
        try:
            return None if path is None else dict(json.loads(path.read_text(encoding="utf-8")))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is not a JSON object ({error}); download the model again") from error


class Loaded(NamedTuple):
    model: Any
    tokenizer: Any  # None if the model has none
    source: Source


def _locate(name: str, subfolder: str | None) -> tuple[Source, dict[str, Any]]:
    path = Path(name).expanduser()
    if not path.is_dir() and (
        path.exists() or name.startswith((".", "~")) or path.is_absolute() or name.count("/") > 1
    ):
        raise FileNotFoundError(f"there is no folder {name}; give a model's folder, or a hub name such as owner/model")
    source = Source(str(path) if path.is_dir() else name, subfolder or "")
    config = source.read("config.json")
    if config is None and subfolder is None and (parts := source.read("model_index.json")):
        source = source._replace(subfolder=next((part for part in _DENOISERS if part in parts), ""))
        config = source.read("config.json")
    if config is None and not path.is_dir():
        raise FileNotFoundError(
            f"{'/'.join(filter(None, source))!r} is neither a folder nor a model on the Hugging Face hub with a "
            "config.json; check the name and the connection, and for a gated model run: hf auth login"
        )
    if config is None:
        raise FileNotFoundError(
            f"{Path(*source)} has no config.json; give a folder from save_pretrained, or name one with --subfolder"
        )
    if "quantization_config" in config or any(Path(*source).glob("fp8pass*.safetensors")):
        raise ValueError(f"{name} is quantized already; start from its 16-bit weights, or read it with fp8pass.load_")
    return source, config


def load(args: argparse.Namespace, dtype: str) -> Loaded:
    """On the CPU. `dtype` is a name, or "auto" for the checkpoint's own."""
    source, config = _locate(args.model, args.subfolder)
    is_diffusers = "_class_name" in config
    library = _require("diffusers" if is_diffusers else "transformers", f"loading {args.model}")
    if not sys.stderr.isatty():
        library.utils.logging.disable_progress_bar()
    if is_diffusers:
        kind = getattr(library, config["_class_name"], None)
        if kind is None:
            raise ValueError(f"diffusers {library.__version__} has no {config['_class_name']}; install a newer one")
        stored = _stored_dtype(source) if dtype == "auto" else getattr(torch, dtype)
        return Loaded(kind.from_pretrained(source.name, subfolder=source.subfolder, torch_dtype=stored), None, source)
    kind = getattr(library, (config.get("architectures") or ["AutoModel"])[0], library.AutoModel)
    options = {"subfolder": source.subfolder, "trust_remote_code": False}
    model = kind.from_pretrained(source.name, dtype=dtype if dtype == "auto" else getattr(torch, dtype), **options)
    tokenizer = None
    if source.find("preprocessor_config.json") or source.find("processor_config.json"):
        tokenizer = library.AutoProcessor.from_pretrained(source.name, **options)
    elif any(map(source.find, _TOKENIZER_FILES)):
        tokenizer = library.AutoTokenizer.from_pretrained(source.name, **options)
    return Loaded(model, tokenizer, source)


def _stored_dtype(source: Source) -> torch.dtype:
    """That of the largest weight in the first file. diffusers would otherwise widen every model to fp32."""
    from safetensors import safe_open

    index = source.read("diffusion_pytorch_model.safetensors.index.json")
    path = source.find(min(index["weight_map"].values()) if index else "diffusion_pytorch_model.safetensors")
    if path is None:
        return torch.float32
    with safe_open(path, "pt") as file:
        largest = max(map(file.get_slice, file.keys()), key=lambda part: torch.Size(part.get_shape()).numel())
        return {"F32": torch.float32, "F16": torch.float16}.get(largest.get_dtype(), torch.bfloat16)
