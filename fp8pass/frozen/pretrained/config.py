"""Fp8PassConfig: one `quantization_config` for transformers and diffusers."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

from fp8pass.frozen.pretrained.stored import VERSION, Table, decode_table, encode_table, table_id
from fp8pass.frozen.targets import Chooser
from fp8pass.layers.selection import Filter, Recipes
from fp8pass.recipes import get_recipe

# transformers insists on its own base class. diffusers takes anything with the same methods.
if find_spec("transformers"):
    from transformers.utils.quantization_config import QuantizationConfigMixin
else:
    from diffusers.quantizers.quantization_config import QuantizationConfigMixin


class Method(str, enum.Enum):
    """Both libraries expect `quant_method` to be a string that has a `value`."""

    FP8PASS = "fp8pass"


class Fp8PassConfig(QuantizationConfigMixin):
    """Pass it to `from_pretrained` as `quantization_config`, and each selected weight is frozen as it is read.

    The arguments are those of `quantize_`. A saved model's config also lists its frozen weights, and that list then
    decides, so a filter need not be one that JSON can hold.
    """

    table_id: int | None = None

    def __init__(
        self, recipe: Recipes = "float8", *, filter: Filter = None, exclude: Filter = None, protect: bool = True
    ) -> None:
        Chooser(recipe, filter, exclude, protect)  # so that bad options raise here, before any download
        self.quant_method = Method.FP8PASS
        self.recipe, self.filter, self.exclude, self.protect = recipe, filter, exclude, protect
        self.weights: Table = {}

    @classmethod
    def of(cls, weights: Table) -> Fp8PassConfig:
        """Return the config of a model whose frozen weights these are."""
        recipes = [stored.recipe for stored in weights.values()]
        config = cls(max(dict.fromkeys(recipes), key=recipes.count))
        config.weights, config.table_id = weights, table_id(weights)
        return config

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"quant_method": Method.FP8PASS.value, "version": VERSION}
        if isinstance(self.recipe, Mapping):
            fields["recipe"] = {str(pattern): get_recipe(recipe).name for pattern, recipe in self.recipe.items()}
        else:
            fields["recipe"] = get_recipe(self.recipe).name
        if self.weights:
            return fields | {"weights": encode_table(self.weights), "table_id": self.table_id}
        return fields | {"filter": _as_json(self.filter), "exclude": _as_json(self.exclude), "protect": self.protect}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        if weights := decode_table(config_dict):
            config = cls.of(weights)
            config.table_id = config_dict.get("table_id")
        else:
            config = cls(**{key: value for key, value in config_dict.items() if key not in ("quant_method", "version")})
        return (config, kwargs) if return_unused_kwargs else config

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fp8PassConfig) and vars(self) == vars(other)

    def __iter__(self) -> Iterator[tuple[str, object]]:
        return iter(self.to_dict().items())

    def __repr__(self) -> str:
        fields = self.to_dict()
        options = {key: fields[key] for key in ("filter", "exclude") if fields.get(key) is not None}
        shown = [repr(fields["recipe"]), *(f"{key}={value!r}" for key, value in options.items())]
        return f"Fp8PassConfig({', '.join(shown)})" + (f" with {len(self.weights)} weights" if self.weights else "")


def _as_json(option: object) -> object:
    """Return a filter as JSON. A function becomes an object, so that `from_dict` cannot take it for a regex."""
    if isinstance(option, list | tuple | set):
        return [_as_json(item) for item in option]
    return {"function": repr(option)} if callable(option) else getattr(option, "pattern", option)
