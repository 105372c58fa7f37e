"""Pack a model's constant matrices for KPGEMM."""

from annc_opt.check.verify import CheckError
from annc_opt.errors import ModelError
from annc_opt.tool import optimize

__all__ = ["CheckError", "ModelError", "optimize"]
