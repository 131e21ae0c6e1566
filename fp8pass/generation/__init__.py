"""transformers' `generate()` with one CUDA graph for a token. Only `entry` and `traces` load without transformers."""
