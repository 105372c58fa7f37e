"""Runs models in their hosts. What is made of the results is decided elsewhere."""
