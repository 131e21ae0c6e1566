"""Predicted times, from a card's rates and a layer's shapes."""
