"""The kernels of a whole mixture-of-experts layer. routing.py describes the layout that they share."""
