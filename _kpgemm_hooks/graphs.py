"""Loads the TensorFlow plugin, and notices an optimized model that would run without it.

TensorFlow would load the plugin from site-packages/tensorflow-plugins/. But if that folder exists,
the import also lists the devices, which fixes TF_XLA_FLAGS before a program can set it.
"""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any

from _kpgemm_hooks import flags

NEEDS = "load_library"


@functools.cache
def attach(tensorflow: ModuleType) -> None:
    _route(tensorflow)
    # Every loader passes its graphs and functions through here. Routing does not depend on it.
    importer: Any = sys.modules.get("tensorflow.python.framework.importer")
    if not (prepare := getattr(importer, "_ProcessGraphDefParam", None)):
        return

    @functools.wraps(prepare)
    def prepare_and_look(*args: Any, **kwargs: Any) -> Any:
        graph = prepare(*args, **kwargs)
        if _is_optimized(graph) and not _route(tensorflow) and flags.is_forgotten():
            flags.warn_forgotten("it runs slower than the original")
        return graph

    importer._ProcessGraphDefParam = prepare_and_look


_is_routing = False


def _route(tensorflow: ModuleType) -> bool:
    """Load the plugin if ANNC_FLAGS asks for it, and tell whether it is loaded."""
    global _is_routing
    try:
        if not _is_routing and flags.routing_enabled():
            from kpgemm.tensorflow import plugin_path

            tensorflow.load_library(str(plugin_path()))
            _is_routing = True
    except Exception as error:  # The stock bodies give the same answers.
        flags.warn_not_loaded(error)
    return _is_routing


def _is_optimized(graph: Any) -> bool:
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    return any(
        node.op == "PartitionedCall" and "_annc_spec" in node.attr
        for nodes in bodies
        for node in nodes
    )
