"""Layers whose weights are stored quantized: making them, calibrating them, and going back."""
