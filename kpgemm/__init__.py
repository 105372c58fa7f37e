"""Float32 matrix products with one operand packed ahead of time."""

import importlib
import pkgutil
from types import ModuleType

# Python started in a checkout finds this folder first, and the compiled parts in the installed one.
__path__ = pkgutil.extend_path(__path__, __name__)

from kpgemm import _quota, _threads
from kpgemm._matrix import PackedMatrix, matmul, pack_lhs, pack_rhs, unpack

__all__ = ["PackedMatrix", "matmul", "pack_lhs", "pack_rhs", "unpack"]

_quota.limit_pool()
_threads.register()


def __getattr__(name: str) -> ModuleType:
    # `kpgemm.onnxruntime.register` works after a bare `import kpgemm`, which loads no framework.
    if name in ("onnxruntime", "tensorflow"):
        return importlib.import_module(f"kpgemm.{name}")
    raise AttributeError(f"module 'kpgemm' has no attribute {name!r}")
