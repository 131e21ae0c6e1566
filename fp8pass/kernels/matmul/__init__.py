"""Matmuls written in Triton."""
