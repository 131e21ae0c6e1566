"""Importing this module lets transformers and diffusers load frozen models, and freeze others as they load."""

from fp8pass.frozen import pretrained

pretrained.register()

from fp8pass.frozen.pretrained.config import Fp8PassConfig  # noqa: E402

__all__ = ["Fp8PassConfig"]
