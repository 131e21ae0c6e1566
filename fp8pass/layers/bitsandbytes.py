"""What bitsandbytes' four-bit layers need from us, found by their attributes so that the package is never imported."""

from __future__ import annotations

from torch import Tensor, nn


def with_quantization_state(tensor: Tensor) -> list[Tensor]:
    """Return a tensor, or for a weight of bitsandbytes', its bytes and the scales that it keeps in attributes."""
    if (state := vars(tensor).get("quant_state")) is None:
        return [tensor]
    fields = [value for each in (state, state.state2) if each is not None for value in vars(each).values()]
    return [tensor.as_subclass(Tensor), *(value for value in fields if isinstance(value, Tensor))]


def cast_biases_(model: nn.Module) -> None:
    """Cast each four-bit layer's bias to the dtype that it computes in, exactly as the layer's first call would.

    That call assigns to `bias.data`, which breaks the graph. `prepare_model_for_kbit_training` leaves every bias so.
    """
    for module in model.modules():
        weight, bias = (dict(module.named_parameters(recurse=False)).get(name) for name in ("weight", "bias"))
        if bias is not None and hasattr(weight, "quant_state") and vars(module).get("compute_type_is_set"):
            bias.data = bias.data.to(vars(module)["compute_dtype"] or bias.dtype)
