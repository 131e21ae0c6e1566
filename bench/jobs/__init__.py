"""Whole jobs on unmodified transformers and diffusers models. Run `python -m bench.jobs`."""
