"""Runs models in their hosts and compares their answers."""
