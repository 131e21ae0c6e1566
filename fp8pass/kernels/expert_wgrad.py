"""The height of the experts' tiles, for the cost model."""

from fp8pass.kernels.experts.wgrad import HEIGHT as TOKEN_BLOCK

__all__ = ["TOKEN_BLOCK"]
