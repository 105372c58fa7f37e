"""Answers questions about a graph without changing it."""
