"""The matmuls on quantized operands, and the choice among them."""
