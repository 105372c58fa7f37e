"""Warns when ONNX Runtime's quantizers are given an optimized model."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from _kpgemm_hooks import flags
from _kpgemm_hooks.onnx_files import DOMAIN

# Every quantizer wraps its model in this class.
NEEDS = "ONNXModel"


@functools.cache
def attach(module: ModuleType) -> None:
    wrap = module.ONNXModel.__init__

    @functools.wraps(wrap)
    def look_and_wrap(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if any(function.domain == DOMAIN for function in getattr(model, "functions", ())):
            flags.warn(
                "ONNX Runtime cannot quantize the weights that annc-opt has packed; quantize the "
                "original model, or optimize it with --precision int8"
            )
        wrap(self, model, *args, **kwargs)

    module.ONNXModel.__init__ = look_and_wrap
