"""Connects KPGEMM to ONNX Runtime and TensorFlow when a program imports them.

kpgemm.pth imports this file at every start of Python, so it loads nothing else. The other files
load with their host. They lie outside the kpgemm package, and import it only for a model of ours or
for ANNC_FLAGS, so that any other program runs as if we were absent.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# A host's module, and the file here whose `attach` gets it once it has run.
_HOOKS = {
    "onnxruntime": "sessions",
    "onnxruntime.quantization.onnx_model": "quantization",
    "tensorflow": "graphs",
}


class _Finder:
    """Finds a host's module as the other finders would, and has its loader call our hook."""

    searching = False

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in _HOOKS or self.searching:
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

        def execute_and_attach(module: "ModuleType") -> None:
            execute(module)
            if module.__name__ == name:  # A zip file's modules share one loader.
                _attach(name, module)

        spec.loader.exec_module = execute_and_attach  # type: ignore[method-assign]
        return spec


def _attach(name: str, module: "ModuleType") -> None:
    import importlib

    hook = importlib.import_module(f"{__name__}.{_HOOKS[name]}")
    # A user's own file may have the host's name.
    if hasattr(module, hook.NEEDS):
        hook.attach(module)


sys.meta_path.insert(0, _Finder())
