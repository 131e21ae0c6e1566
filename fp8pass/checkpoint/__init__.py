"""Safetensors in and out: our own format, and those that other libraries write."""

from fp8pass.checkpoint.loading import load_
from fp8pass.checkpoint.saving import save

__all__ = ["load_", "save"]
