"""Programs of pointwise ops and row sums, and their Triton source."""
