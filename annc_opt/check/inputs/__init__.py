"""Inputs for a model: the user's own, or made up from its signature."""

from annc_opt.check.inputs.given import batch_inputs, read, with_batch
from annc_opt.check.inputs.shapes import Sizes, widths
from annc_opt.check.inputs.values import cannot_generate, guesses

__all__ = [
    "Sizes",
    "batch_inputs",
    "cannot_generate",
    "guesses",
    "read",
    "widths",
    "with_batch",
]
