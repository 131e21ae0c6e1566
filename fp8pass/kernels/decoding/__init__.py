"""The kernels of a decoding step, in which each row has one new token."""
