"""Shapes as formulas in the sizes of a graph's inputs, and what follows from them."""
