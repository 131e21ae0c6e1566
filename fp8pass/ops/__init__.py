"""The ops that replace a linear: `linear` before autograd, and the primitives that its forward and backward call."""
