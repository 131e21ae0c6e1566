"""Load a transformers or diffusers model, and account for each of its tensors. No code from the hub is run."""

from __future__ import annotations

import argparse
import contextlib
import math
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch

from fp8pass.checkpoint.files import Checkpoint
from fp8pass.checkpoint.key_mapping import stale_keys
from fp8pass.cli.sources import ModelFiles, locate, open_weights, quantized_already, require
from fp8pass.frozen.freezing import check_placement
from fp8pass.ops.support import MODEL_DTYPES
from fp8pass.report import abbreviate

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_SCALE = re.compile(r"(weight_scale|scale_weight|scale_inv|input_scale|zero_point|SCB)$")
_PRETRAINING = re.compile(r"(^|\.)(pooler|cls\.seq_relationship)\.")  # BERT's uploads carry these whatever their class


class Loaded(NamedTuple):
    """`tokenizer` is None if the model has none. `notes` are for the command's report."""

    model: Any
    tokenizer: Any
    notes: tuple[str, ...] = ()


def choose_device(name: str | None) -> torch.device:
    device = check_placement(name or ("cuda" if torch.cuda.is_available() else "cpu"), None)
    assert device is not None
    return device


@contextlib.contextmanager
def _reading(source: ModelFiles, library: ModuleType, what: str) -> Iterator[None]:
    """Silence a library's log while it loads, and turn any exception that it raises into a one-line ValueError."""
    logging = library.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except Exception as error:
        if pointer := source.lfs_pointer():
            raise ValueError(f"{pointer} is a Git LFS pointer; run 'git lfs pull' to fetch the file") from error
        raise ValueError(
            f"{library.__name__} cannot load the {what} of {source} ({type(error).__name__}: {str(error)[:400]}); "
            "check that its files are whole and belong together"
        ) from error
    finally:
        logging.set_verbosity(verbosity)


def _model_class(source: ModelFiles, library: ModuleType, config: dict[str, Any]) -> tuple[Any, list[str]]:
    """Return the class that the config names, or else the Auto class with the same head and a note that says so."""
    names = [config["_class_name"]] if "_class_name" in config else config.get("architectures") or ["AutoModel"]
    if not isinstance(names, list) or not isinstance(name := names[0], str):
        raise ValueError(f"the config.json of {source} gives its class as {names!r:.80}; list the class's name there")
    if hasattr(kind := getattr(library, name, None), "from_pretrained"):
        return kind, []
    if "_class_name" in config:
        raise ValueError(f"diffusers {library.__version__} has no {name}; install a newer one")
    head = re.search(r"For[A-Z]\w+$", name.replace("LMHeadModel", "ForCausalLM"))
    if (kind := getattr(library, auto := "AutoModel" + (head[0] if head else ""), None)) is None:
        raise ValueError(
            f"transformers {library.__version__} has no {name}; install a newer one, or correct 'architectures' in "
            f"the config.json of {source}"
        )
    return kind, [f"transformers has no {name}, so the model was built by {auto}."]


def _account(
    source: ModelFiles, model: torch.nn.Module, info: dict[str, Any], stored: Checkpoint | None, drop: bool
) -> list[str]:
    """Raise unless the files filled the model and nothing in them was lost. Return a note on what may be left out."""
    kind, missing, unused = type(model).__name__, sorted(info["missing_keys"]), sorted(info["unexpected_keys"])
    if scales := [key for key in unused if _SCALE.search(key)]:
        raise quantized_already(source, f"it has the scale {scales[0]!r}")
    if mismatched := sorted(info["mismatched_keys"]):
        key, found, wanted = mismatched[0]
        raise ValueError(
            f"{source}: {key!r} has shape {tuple(found)}, but its config.json makes that {tuple(wanted)}; "
            "check that the files belong together"
        )
    if missing:
        spare = f", and holds {len(unused)} others ({abbreviate(unused)})" if unused else ""
        raise ValueError(
            f"{source} lacks {len(missing)} of the tensors of a {kind} ({abbreviate(missing)}){spare}. They would be "
            "random; save the model again without wrappers such as torch.compile's, or correct its config.json"
        )
    if not drop and (lost := [key for key in unused if not _PRETRAINING.search(key)]):
        raise ValueError(
            f"{source} holds {len(lost)} tensors that a {kind} has no place for ({abbreviate(lost)}); correct "
            "'architectures' or the sizes in its config.json, or pass --drop-unused to leave them out"
        )
    # The library does not report the keys that the model declares to be of no use.
    left_out = sorted({*unused, *stale_keys(model, set(stored.tensors if stored else ()) - set(model.state_dict()))})
    return [f"{len(left_out)} tensors that a {kind} does not use were left out ({abbreviate(left_out)})."] * bool(
        left_out
    )


def _stored_dtype(stored: Checkpoint | None) -> torch.dtype:
    """Return the dtype of the largest weight. diffusers would otherwise widen every model to fp32."""
    if stored is None or not stored.tensors:
        return torch.float32
    dtype = max(stored.tensors.values(), key=lambda tensor: math.prod(tensor.shape)).dtype
    return dtype if dtype in MODEL_DTYPES else torch.bfloat16


def _open(args: argparse.Namespace) -> tuple[ModelFiles, dict[str, Any], ModuleType]:
    source, config = locate(args.model, args.subfolder, args.revision)
    library = require("diffusers" if "_class_name" in config else "transformers", f"loading {args.model}")
    if not sys.stderr.isatty():
        library.utils.logging.disable_progress_bar()
    return source, config, library


def _without_weights(source: ModelFiles, config: dict[str, Any], library: ModuleType, dtype: str | None) -> Loaded:
    kind, notes = _model_class(source, library, config)
    with _reading(source, library, "config"), torch.device("meta"):
        if "_class_name" in config:
            model = kind.from_config(config)
        else:
            described = library.AutoConfig.from_pretrained(source.name, trust_remote_code=False, **source.options)
            is_auto = not issubclass(kind, torch.nn.Module)
            model = kind.from_config(described, trust_remote_code=False) if is_auto else kind(described)
    named = getattr(torch, str(dtype or config.get("dtype") or config.get("torch_dtype")), None)
    # The base class's method, since diffusers' own warns about any cast.
    model = torch.nn.Module.to(model, "meta", named if named in MODEL_DTYPES else torch.bfloat16).eval()
    return Loaded(model, None, (*notes, "The model was built from its config alone."))


def load(args: argparse.Namespace, default_dtype: str, writing: bool) -> Loaded:
    """Load the model on the CPU, in `--dtype` or else `default_dtype`, where "auto" is the checkpoint's own.

    Unless the command is `writing` the model, the files may hold tensors that it does not use, and with
    `--config-only` or a folder that has no weights it is built on the meta device.
    """
    source, config, library = _open(args)
    if not writing and (args.config_only or source.has_only_a_config()):
        return _without_weights(source, config, library, args.dtype)
    (kind, notes), stored = _model_class(source, library, config), open_weights(source, config)
    dtype, options = getattr(torch, args.dtype or default_dtype, "auto"), source.options
    if "_class_name" in config:
        settings = {"torch_dtype": _stored_dtype(stored) if dtype == "auto" else dtype}
    else:
        options |= {"trust_remote_code": False}
        settings = {"dtype": dtype, "ignore_mismatched_sizes": True}  # so that they are listed
    with _reading(source, library, "model"):
        model, info = kind.from_pretrained(source.name, output_loading_info=True, **settings, **options)
    notes += _account(source, model, info, stored, drop=not writing or args.drop_unused)
    tokenizer = None
    if "_class_name" not in config:
        with _reading(source, library, "tokenizer"):
            if source.find("preprocessor_config.json") or source.find("processor_config.json"):
                tokenizer = library.AutoProcessor.from_pretrained(source.name, **options)
            elif any(map(source.find, _TOKENIZER_FILES)):
                tokenizer = library.AutoTokenizer.from_pretrained(source.name, **options)
    return Loaded(model, tokenizer, tuple(notes))
