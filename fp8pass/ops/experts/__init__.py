"""A whole layer of gated experts as one op: trained in trained.py, and on stored FP8 weights in frozen.py."""
