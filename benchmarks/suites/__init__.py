"""A suite is a module here, whose `SUBJECTS` maps each model's name to a function that makes it.

To add one, write the module and name it below. The report then has a table of its cases.
"""

import importlib
from collections.abc import Callable, Mapping

from benchmarks.subject import Subject

NAMES = ("published", "rankers", "convolutions", "sequences", "tensorflow", "products", "quantized")
ON_ONE_THREAD = ("products", "quantized")  # the others run on all threads too


def subjects(suite: str) -> Mapping[str, Callable[[], Subject]]:
    return importlib.import_module(f"{__name__}.{suite}").SUBJECTS
