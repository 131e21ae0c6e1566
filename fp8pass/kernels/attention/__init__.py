"""Attention's forward with int8 queries and keys, and e4m3 probabilities and values."""
