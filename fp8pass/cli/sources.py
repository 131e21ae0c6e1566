"""The files behind a model's hub name or folder, checked before a library loads them."""

from __future__ import annotations

import importlib
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from fp8pass.checkpoint import foreign
from fp8pass.checkpoint.files import Checkpoint, is_lfs_pointer, read_json
from fp8pass.checkpoint.folders import recover
from fp8pass.checkpoint.schemes import quantization_settings

_DENOISERS = ("transformer", "unet")
# In the order in which transformers and diffusers look for them.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_DIFFUSERS_WEIGHTS = ("diffusion_pytorch_model.safetensors.index.json", "diffusion_pytorch_model.safetensors")


def require(package: str, purpose: str, install: str | None = None) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {package} ({error}); run: pip install {install or package}") from error


class ModelFiles(NamedTuple):
    """Where a model is: a folder or a name on the hub."""

    name: str
    subfolder: str = ""
    revision: str | None = None

    def __str__(self) -> str:
        return "/".join(filter(None, (self.name, self.subfolder)))

    @property
    def folder(self) -> Path | None:
        """The local folder, or None for a model on the hub."""
        return Path(self.name, self.subfolder) if Path(self.name).is_dir() else None

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that `from_pretrained` needs to find the model."""
        return {"subfolder": self.subfolder, **({"revision": self.revision} if self.revision else {})}

    def find(self, file: str) -> Path | None:
        if self.folder:
            return self.folder / file if (self.folder / file).is_file() else None
        purpose = f"finding {self.name!r}, which is not a folder,"
        hub = require("huggingface_hub", purpose, "transformers  # or diffusers, for its models")
        try:
            return Path(hub.hf_hub_download(self.name, file, subfolder=self.subfolder or None, revision=self.revision))
        except (OSError, ValueError):  # offline and through a mirror, a missing file looks like a missing model
            return None

    def read(self, file: str) -> dict[str, Any] | None:
        return read_json(path) if (path := self.find(file)) else None

    def has_only_a_config(self) -> bool:
        suffixes = (".safetensors", ".bin", ".index.json")
        return self.folder is not None and not any(file.name.endswith(suffixes) for file in self.folder.iterdir())

    def lfs_pointer(self) -> Path | None:
        files = sorted(self.folder.iterdir()) if self.folder else []
        return next((file for file in files if file.is_file() and is_lfs_pointer(file)), None)


def locate(name: str, subfolder: str | None, revision: str | None) -> tuple[ModelFiles, dict[str, Any]]:
    """Return the model that a command's arguments mean, and its config."""
    path = Path(name).expanduser()
    path = path.parent if path.name == "config.json" and path.is_file() else path
    if not path.is_dir() and (
        path.exists() or name.startswith((".", "~")) or path.is_absolute() or name.count("/") > 1
    ):
        raise FileNotFoundError(f"there is no folder {name}; give a model's folder, or a hub name such as owner/model")
    if path.is_dir() and revision is not None:
        raise ValueError(f"--revision {revision} is for a hub name, but {name} is a folder; leave it out")
    source = ModelFiles(str(path) if path.is_dir() else name, subfolder or "", revision)
    if source.folder:
        recover(source.folder)
    config = source.read("config.json")
    if config is None and subfolder is None and (parts := source.read("model_index.json")):
        source = source._replace(subfolder=next((part for part in _DENOISERS if part in parts), ""))
        config = source.read("config.json")
    if config is None and not path.is_dir():
        raise FileNotFoundError(
            f"{str(source)!r} is neither a folder nor a model on the Hugging Face hub with a config.json"
            f"{f' at revision {revision!r}' if revision else ''}; check the name and the connection, and for a gated "
            "model run: hf auth login"
        )
    if config is None:
        raise FileNotFoundError(
            f"{source} has no config.json; give a folder from save_pretrained, or name one with --subfolder"
        )
    return source, config


def quantized_already(source: ModelFiles, evidence: str) -> ValueError:
    return ValueError(
        f"{source} is quantized already ({evidence}); start from its 16-bit weights, or read it with fp8pass.load_"
    )


def open_weights(source: ModelFiles, config: dict[str, Any]) -> Checkpoint | None:
    """Return the checked headers of the safetensors files that the library will read, or None if it has none.

    This raises if the model is quantized: a library would load the stored values without their scales.
    """
    if quantization_settings(config):
        raise quantized_already(source, "config.json has a quantization_config")
    modelopt = (source.read("hf_quant_config.json") or {}).get("quantization")
    if isinstance(modelopt, dict) and modelopt.get("quant_algo"):
        raise quantized_already(source, "it has ModelOpt's hf_quant_config.json")
    if source.folder and any(source.folder.glob("fp8pass*.safetensors")):
        raise quantized_already(source, "fp8pass saved it")
    first = next(filter(None, map(source.find, _DIFFUSERS_WEIGHTS if "_class_name" in config else _WEIGHTS)), None)
    if first is None:
        return None
    if not source.folder and first.suffix == ".json" and isinstance(shards := read_json(first).get("weight_map"), dict):
        for name in sorted(set(map(str, shards.values()))):
            source.find(name)  # into the cache, beside the index
    checkpoint = Checkpoint(first)
    for key, entry in foreign.read(checkpoint, "").items():
        integers = key.endswith("weight") and len(entry.shape) > 1 and entry.dtype in (torch.int8, torch.uint8)
        if entry.recipe or entry.remark or integers:
            raise quantized_already(source, f"{key!r} is stored in 8 bits or fewer")
    return checkpoint
