"""Lets ANNC_FLAGS reach ONNX Runtime, which loads no library by itself.

kpgemm_onnxruntime.pth imports this at start-up when the variable is set. It lives outside the
kpgemm package so that nothing heavy is imported until the program creates a session.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def _route_sessions(onnxruntime: ModuleType) -> None:
    import functools
    import warnings

    create = onnxruntime.InferenceSession.__init__

    @functools.wraps(create)
    def create_routed(
        self: Any, path_or_bytes: Any, sess_options: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        try:
            from kpgemm._runtime import routing_enabled
            from kpgemm.onnxruntime import register

            if routing_enabled():
                sess_options = sess_options or onnxruntime.SessionOptions()
                register(sess_options)
        except Exception as error:  # The stock bodies give the same answers.
            warnings.warn(f"ANNC_FLAGS is set, but KPGEMM did not load: {error}", stacklevel=2)
        create(self, path_or_bytes, sess_options, *args, **kwargs)

    onnxruntime.InferenceSession.__init__ = create_routed


class _Finder:
    """Finds onnxruntime as the other finders would, and patches it once it has run."""

    searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "onnxruntime" or self.searching:
            return None
        import importlib.util

        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_route(module: ModuleType) -> None:
            execute(module)
            if hasattr(module, "InferenceSession"):
                _route_sessions(module)

        spec.loader.exec_module = execute_and_route  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _Finder())
