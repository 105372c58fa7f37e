"""Changes a graph."""
