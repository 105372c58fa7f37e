"""SavedModels and frozen GraphDefs. docs/internals/architecture.md maps this package."""

from annc_opt.formats.tensorflow.model import load

__all__ = ["load"]
