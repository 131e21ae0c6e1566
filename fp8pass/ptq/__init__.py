"""Post-training quantization: ways to round a weight with less error than taking the nearest value."""
