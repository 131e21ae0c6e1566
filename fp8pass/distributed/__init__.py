"""What torch.distributed's engines need beyond the backend itself."""

from fp8pass.distributed.all_gather import enable_fp8_all_gather_

__all__ = ["enable_fp8_all_gather_"]
