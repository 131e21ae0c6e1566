"""Graph passes. Before autograd: match, decide, rewrite. After it: choose what backward keeps, then fuse."""
