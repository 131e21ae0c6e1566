"""The quantizer that transformers calls as it loads and saves a model."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import transformers
from packaging.version import Version
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer

from fp8pass.frozen import freezing, states
from fp8pass.frozen.pretrained.config import Fp8PassConfig, Method
from fp8pass.frozen.pretrained.loader import Loader, check_device_map, check_files
from fp8pass.frozen.pretrained.stored import Table, is_ours, pack_state, table_of
from fp8pass.frozen.tensor import FrozenTensor
from fp8pass.frozen.weights import CALIBRATION
from fp8pass.report import Report

_OLDEST_READER = (5, 8)  # earlier releases ignore `update_weight_conversions`, and load a broken model


class _Put(ConversionOps):
    """Puts frozen weights into the model itself, and hands any other tensor back to transformers."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __deepcopy__(self, memo: Any) -> _Put:
        """transformers copies a converter for each key."""
        return self

    def convert(
        self, input_dict: dict[str, Any], *, full_layer_name: str, missing_keys: Any = None, **unused: Any
    ) -> dict[str, Tensor]:
        others = {}
        for key, value in input_dict.items():
            key = full_layer_name if len(input_dict) == 1 else key
            tensor = value[0] if isinstance(value, list) else value
            if self._loader.takes(key, tensor):
                self._loader.put(key, tensor)._is_hf_initialized = True  # type: ignore[attr-defined]
                missing_keys.discard(key)
            else:
                others[key] = tensor
        return others


@register_quantizer(Method.FP8PASS.value)
class Fp8PassQuantizer(HfQuantizer):
    """After `from_pretrained`, `report` says what became of each layer."""

    is_trainable = is_compileable = True
    quantization_config: Fp8PassConfig
    pre_quantized: bool
    report: Report | None = None
    _loader: Loader

    def __init__(self, quantization_config: Fp8PassConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.pre_quantized = self.pre_quantized and bool(quantization_config.weights)

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        check_device_map(device_map)
        if self.pre_quantized and Version(transformers.__version__).release < _OLDEST_READER:
            raise ImportError(
                f"loading a saved frozen model needs transformers 5.8 or newer, not {transformers.__version__}; "
                "run: pip install 'transformers>=5.8', or fill the model with fp8pass.load_"
            )

    def adjust_max_memory(self, max_memory: dict[Any, Any]) -> dict[Any, Any]:
        """Leave room for the weight that is being read."""
        return {device: room * 0.9 for device, room in max_memory.items()}

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        check_files(kwargs.get("checkpoint_files"), self.quantization_config)
        ties = model.all_tied_weights_keys
        self._loader = Loader(model, self.quantization_config, {*ties, *ties.values()}, model.base_model_prefix)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return hasattr(self, "_loader") and param_name in self._loader.plan

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        planned = self.param_needs_quantization(model, param_name)
        return self._loader.plan[param_name].nbytes / param.numel() if planned else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _Put(self._loader)

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any) -> list[Any]:
        """A frozen model is saved as it lies in memory, so none of the conversions from its original files apply."""
        if not self.pre_quantized or not hasattr(self, "_loader"):
            return weight_conversions
        attributes = sorted({key.rpartition(".")[2] for key in self.quantization_config.weights})
        renamings = [conversion for conversion in weight_conversions if not isinstance(conversion, WeightConverter)]
        return renamings + [WeightConverter(name, name, [_Put(self._loader)]) for name in attributes]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if self.pre_quantized:  # these converters refer to the loader, and through it to the model
            model._weight_conversions = []
        loader = self._loader
        del self._loader
        self.report = loader.finish()

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, str]]:
        """Return what `save_pretrained` is to write. It calls this before it writes the config.

        It also replaces its own `state_dict` argument with the result, and does not pass that argument on. Its frame
        is the only place where the user's state dict can be found.
        """
        given = inspect.currentframe().f_back.f_locals.get("state_dict")  # type: ignore[union-attr]
        if getattr(model, "_hf_peft_config_loaded", False) or not (table := table_of(model)):
            return given, {}  # in the first case only the adapter is saved
        state = model.state_dict()
        for key in table:
            if key in state and state[key].is_meta:
                state[key] = _offloaded(model, key, state[key])
        if given is not None:
            state = _frozen_like(state, given, table)
        packed = pack_state(state, table)
        _unshare_config(model)
        model.config.quantization_config = self.quantization_config = Fp8PassConfig.of(table)
        model._weight_conversions = []  # undoing them would slice and transpose the packed bytes
        return packed

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        freezing.dequantize_(model)
        return model if dtype is None else nn.Module.to(model, dtype)


def _frozen_like(own: Mapping[str, Tensor], given: Mapping[str, Tensor], table: Table) -> dict[str, Tensor]:
    """Return a user's state dict with each weight of the table frozen as it is in `own`, which is the model's."""
    state = dict(given)
    for key in table.keys() & given.keys() & own.keys():
        value, current, (recipe, shape, _) = given[key], own[key], table[key]
        whole = isinstance(current, FrozenTensor) and not current.is_meta
        try:  # plain values are frozen whole, even for a sharded model
            like = current if whole or isinstance(value, FrozenTensor) else value
            state[key] = states.fitted(value, like, recipe, shape, assign=False)
        except ValueError as error:
            raise ValueError(f"{key!r} in state_dict= {error}") from None
        for name in {f"{key}_{field}" for field in CALIBRATION} & own.keys():
            state.setdefault(name, own[name])
    return state


def _offloaded(model: nn.Module, key: str, blank: Tensor) -> Tensor:
    path, _, attribute = key.rpartition(".")
    weights = getattr(getattr(model.get_submodule(path), "_hf_hook", None), "weights_map", None)
    return blank if weights is None else weights[attribute]


def _unshare_config(model: Any) -> None:
    """Other models may have been built from the same config object, and they are not frozen."""
    shared, own = model.config, copy.copy(model.config)
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = own


def update_quantizer(model: Any) -> None:
    """`is_quantized` is left unset after `quantize_`, since transformers would then refuse to cast the model."""
    quantizer, table = getattr(model, "hf_quantizer", None), table_of(model)
    if table and quantizer is None:
        model.hf_quantizer = Fp8PassQuantizer(Fp8PassConfig.of(table))
    elif not table and isinstance(quantizer, Fp8PassQuantizer):
        quantizer.remove_quantization_config(model)
        vars(model.config).pop("_is_quantized", None)
    elif not table and is_ours(getattr(model.config, "quantization_config", None)):  # it was built from a saved config
        _unshare_config(model)
        del model.config.quantization_config


register_quantization_config(Method.FP8PASS.value)(Fp8PassConfig)
