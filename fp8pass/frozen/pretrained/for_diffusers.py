"""The quantizer that diffusers calls as it loads and saves a model."""

from __future__ import annotations

from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers import DiffusersQuantizer, auto
from torch import Tensor

from fp8pass.frozen import freezing
from fp8pass.frozen.pretrained.config import Fp8PassConfig, Method
from fp8pass.frozen.pretrained.loader import Loader, check_device_map, check_files
from fp8pass.frozen.pretrained.stored import is_ours, pack_state, table_of
from fp8pass.report import Report


class Fp8PassQuantizer(DiffusersQuantizer):
    """After `from_pretrained`, `report` says what became of each layer."""

    is_trainable = is_compileable = is_serializable = use_keep_in_fp32_modules = True
    supports_parallel_loading = False  # threads would each hold a weight that is yet to be frozen
    quantization_config: Fp8PassConfig
    report: Report | None = None
    _loader: Loader

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        check_device_map(device_map)

    def update_torch_dtype(self, torch_dtype: torch.dtype | None) -> torch.dtype:
        """Return fp32 in place of None, under which diffusers would cast the packed bytes too."""
        return torch_dtype or torch.float32

    def get_special_dtypes_update(self, model: Any, torch_dtype: torch.dtype) -> dict[str, torch.dtype]:
        return dict.fromkeys(self._loader.plan, torch.uint8)

    def adjust_max_memory(self, max_memory: dict[Any, Any]) -> dict[Any, Any]:
        """Leave room for the scales, and for the weight that is being read."""
        return {device: room * 0.9 for device, room in max_memory.items()}

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        """This is the only call that shows a quantizer the files."""
        check_files(checkpoint_files, self.quantization_config)
        return loaded_keys

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._loader = Loader(model, self.quantization_config)

    def check_if_quantized_param(self, model: Any, param_value: Tensor, param_name: str, *_: Any, **__: Any) -> bool:
        return self._loader.takes(param_name, param_value)

    def create_quantized_param(
        self, model: Any, param_value: Tensor, param_name: str, target_device: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._loader.put(param_name, param_value, target_device)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        model.hf_quantizer = self
        loader = self._loader
        del self._loader
        self.report = loader.finish()

    def get_state_dict_and_metadata(self, state_dict: dict[str, Any], **kwargs: Any) -> tuple[Any, dict[str, str]]:
        return pack_state(state_dict, self.quantization_config.weights)

    def _dequantize(self, model: Any) -> Any:
        freezing.dequantize_(model)
        model.hf_quantizer = self  # diffusers goes on to delete it
        return model


def update_quantizer(model: Any) -> None:
    """diffusers writes the config before it asks the quantizer anything, so the config must be right all the time.

    `is_quantized` is left unset after `quantize_`, since diffusers would then refuse to cast the model.
    """
    quantizer, table = vars(model).get("hf_quantizer"), table_of(model)
    if not hasattr(model, "register_to_config") or not isinstance(quantizer, Fp8PassQuantizer | None):
        return
    if table:
        model.hf_quantizer = quantizer or Fp8PassQuantizer(Fp8PassConfig.of(table))
        model.hf_quantizer.quantization_config = Fp8PassConfig.of(table)
        model.register_to_config(quantization_config=model.hf_quantizer.quantization_config)
    elif quantizer is not None or is_ours(model.config.get("quantization_config")):
        for name in ("hf_quantizer", "is_quantized", "quantization_method"):
            vars(model).pop(name, None)
        model._internal_dict = FrozenDict({key: v for key, v in model.config.items() if key != "quantization_config"})


auto.AUTO_QUANTIZER_MAPPING[Method.FP8PASS.value] = Fp8PassQuantizer  # diffusers has no function that registers one
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[Method.FP8PASS.value] = Fp8PassConfig
