"""Reads and writes a model's files."""
