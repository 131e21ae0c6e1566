"""A step's time and memory, predicted from the graphs that Inductor would be given."""
