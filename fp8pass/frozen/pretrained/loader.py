"""One call of `from_pretrained`, in either library: which weights to freeze, and doing so as each arrives."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor, nn

from fp8pass._torch import require_supported_version
from fp8pass.formats import is_fp8
from fp8pass.frozen import checksums, freezing
from fp8pass.frozen.modules import install
from fp8pass.frozen.pretrained.config import Fp8PassConfig
from fp8pass.frozen.pretrained.stored import Stored, check_one_save, check_size
from fp8pass.frozen.states import is_packed, unpack
from fp8pass.frozen.targets import Chooser, count_bytes, find_targets
from fp8pass.frozen.weights import freeze
from fp8pass.layers.structure import join
from fp8pass.report import Report

_TIED = "its weight is tied to another module's, so freezing it would free nothing"


def check_device_map(device_map: object) -> None:
    require_supported_version()
    if isinstance(device_map, Mapping) and "disk" in device_map.values():
        raise ValueError(
            "this device_map puts layers on disk, from where fp8pass cannot run frozen weights; give the CPU more "
            "room in max_memory, or choose a smaller recipe such as 'int4_wo'"
        )


def check_files(files: Iterable[checksums.File] | None, config: Fp8PassConfig) -> None:
    """Raise if the files of a saved frozen model are damaged, or do not belong together."""
    if config.weights:
        ours = [file for file in files or () if str(file).endswith(".safetensors")]
        check_one_save(ours, config.table_id)
        checksums.verify(ours)


class Loader:
    """Freezes a model's weights as `from_pretrained` reads them.

    The model stays plain until a weight arrives, so one that the checkpoint lacks is initialised as usual.

    `prefix` is the name that a transformers model with a head gives its base model, which saved keys may have or lack.
    """

    def __init__(self, model: nn.Module, config: Fp8PassConfig, tied: Collection[str] = (), prefix: str = "") -> None:
        self._model, self._targets = model, find_targets(model)
        self._chooser = Chooser(config.recipe, config.filter, config.exclude, config.protect)
        self._saved_frozen = bool(config.weights)
        self._reasons: dict[str, str] = {}
        self.plan: dict[str, Stored] = {}
        paths = {module: path for path, module in model.named_modules()}
        for name, target in self._targets.items():
            key = join(paths[target.module], target.layer.attribute)
            if config.weights:
                spellings = (key, join(prefix, key), key.removeprefix(f"{prefix}."))
                stored = next((config.weights[saved] for saved in spellings if saved in config.weights), None)
                reason = "" if stored else "it was not frozen when the model was saved"
            else:
                recipe, reason = self._chooser.choose(target)
                recipe, reason = (None, _TIED) if recipe and key in tied else (recipe, reason)
                stored = Stored(recipe, target.laid_out(recipe)) if recipe else None
            self._reasons[name] = reason
            if stored:
                self.plan[key] = stored

    def takes(self, key: str, tensor: Tensor) -> bool:
        """Return whether a checkpoint's tensor should go to `put`. Packed bytes always do, if only to be refused."""
        if key in self.plan or not is_packed(tensor.shape, tensor.dtype):
            return key in self.plan
        module, _, attribute = key.rpartition(".")
        return getattr(self._model.get_submodule(module), attribute).is_floating_point()

    def put(self, key: str, tensor: Tensor, device: torch.device | str | None = None) -> Tensor:
        """Freeze a plain weight or unpack a stored one, on `device` or else its own, and return the new parameter."""
        if key not in self.plan:
            raise ValueError(
                f"{key!r} holds a frozen weight that the quantization_config does not list under that name; "
                "load the folder with the class and the config.json that it was saved with"
            )
        path, _, attribute = key.rpartition(".")
        module, stored = self._model.get_submodule(path), self.plan[key]
        blank, packed = getattr(module, attribute), is_packed(tensor.shape, tensor.dtype)
        if (found := stored.shape.sizes if packed else tuple(tensor.shape)) != tuple(blank.shape):
            raise ValueError(
                f"{key!r} has shape {found} in the checkpoint and {tuple(blank.shape)} in the model, so fp8pass cannot "
                "freeze it; leave the layer out with exclude=, and shard a model only after loading it"
            )
        if packed:
            check_size(repr(key), tensor.numel(), stored)
            weight = unpack(tensor, stored.recipe, stored.shape, device)
            dtype = torch.float32 if stored.in_float32 else blank.dtype
        elif self._saved_frozen:
            raise ValueError(f"{key!r} is not frozen, though config.json says that it is; save the model again")
        elif tensor.is_floating_point():
            weight = freeze(stored.shape.to_matrix(tensor), stored.recipe, device)
            dtype = blank.dtype if is_fp8(tensor.dtype) else tensor.dtype
        else:
            raise ValueError(f"{key!r} is {tensor.dtype}, so it is quantized already; read its file with fp8pass.load_")
        install(module, attribute, stored.shape, weight, dtype)
        return getattr(module, attribute)

    def finish(self) -> Report:
        freezing.finish_conversion(self._model)
        frozen = {name for name, target in self._targets.items() if target.layer.frozen_recipe}
        reasons = {
            name: reason if name in frozen else reason or "the checkpoint lacks it"
            for name, reason in self._reasons.items()
        }
        # The blank model's size would not do for the plain one's, since its weights were not tied yet.
        weights = [self._targets[name].weight for name in frozen]
        plain = count_bytes(self._model) + sum(w.numel() * w.dtype.itemsize - w.nbytes for w in weights)
        return freezing.report_on(self._model, self._targets, reasons, self._chooser, plain)
