"""Passes on the forward graph and the backward graph, after the partitioner."""
