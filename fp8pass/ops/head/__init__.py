"""The op that replaces an output head together with its loss."""
