"""Pack a model's constant matrices for KPGEMM."""

from annc_opt.check.verify import CheckError
from annc_opt.pipeline import optimize
from annc_opt.products import ModelError

__all__ = ["CheckError", "ModelError", "optimize"]
