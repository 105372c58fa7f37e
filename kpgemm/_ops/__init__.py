"""The kinds of tagged op, one to a module."""
