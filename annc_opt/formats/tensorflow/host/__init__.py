"""Runs and profiles a model in TensorFlow."""
