"""Runs an original and an optimized model side by side."""

from annc_opt.products import ModelError


class CheckError(ModelError):
    """The optimized model failed its check, and was not published."""
