"""Pack a model's constant matrices for KPGEMM."""

from annc_opt.pipeline import optimize
from annc_opt.products import ModelError
from annc_opt.verify import CheckError

__all__ = ["CheckError", "ModelError", "optimize"]
