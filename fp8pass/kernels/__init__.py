"""Triton kernels, each beside its PyTorch reference. Throughout, x ≈ data * scale."""
