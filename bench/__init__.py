"""Benchmarks of fp8pass. Run each from the root of the checkout, as `python -m bench.jobs`."""
