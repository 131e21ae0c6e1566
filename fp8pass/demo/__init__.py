"""`fp8pass demo`: a small byte-level Llama, trained on Python's own source in bf16 and in FP8."""
