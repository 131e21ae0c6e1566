"""Passes on Dynamo's graph, before autograd: match, decide, rewrite."""
