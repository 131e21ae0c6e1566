"""The folders that `save_pretrained` writes for a frozen model, in which each frozen weight is one tensor of bytes."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import torch

from fp8pass.checkpoint.entries import Entry
from fp8pass.checkpoint.files import Checkpoint, FileTensor
from fp8pass.frozen.pretrained.stored import Stored, check_one_save, check_size, decode_table, is_ours
from fp8pass.frozen.states import is_packed, unpack
from fp8pass.ops.support import MODEL_DTYPES


def settings(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Return the `quantization_config` of a checkpoint if it is such a folder."""
    found = checkpoint.config("config.json")[1].get("quantization_config")
    return found if is_ours(found) else None


def _weight(tensor: FileTensor, stored: Stored, dtype: torch.dtype) -> Entry:
    if not is_packed(tensor.shape, tensor.dtype):
        raise ValueError(f"{tensor} is not frozen, though config.json says that it is; save the model again")
    check_size(tensor, tensor.shape[0], stored)
    recipe, shape, dtype = stored.recipe, stored.shape, torch.float32 if stored.in_float32 else dtype
    return Entry(
        str(tensor), shape.sizes, dtype, lambda: unpack(tensor.read(), recipe, shape), recipe, shape.transposed
    )


def read(checkpoint: Checkpoint, config: dict[str, Any]) -> dict[str, Entry]:
    try:
        table = decode_table(config)
    except ValueError as error:
        raise ValueError(f"{checkpoint.config('config.json')[0]}: {error}") from None
    check_one_save(checkpoint.metadata, config.get("table_id"))
    sizes: Counter[torch.dtype] = Counter()  # the frozen weights computed in the commonest dtype of the others
    for tensor in checkpoint.tensors.values():
        sizes[tensor.dtype] += math.prod(tensor.shape)
    dtype = max((dtype for dtype in MODEL_DTYPES if sizes[dtype]), key=sizes.__getitem__, default=torch.bfloat16)
    return {
        key: _weight(tensor, table[key], dtype) if key in table else Entry.plain(tensor)
        for key, tensor in checkpoint.tensors.items()
    }
