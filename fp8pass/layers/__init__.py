"""A model's linear layers and the user's choice among them. Nothing here looks at a graph."""
