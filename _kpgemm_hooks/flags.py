"""What ANNC_FLAGS asks for, and the warnings of the hooks."""

import functools
import os
import sys


def routing_enabled() -> bool:
    if not os.environ.get("ANNC_FLAGS"):
        return False
    from kpgemm.shared import runtime

    return runtime.routing_enabled()


def is_forgotten() -> bool:
    """Whether ANNC_FLAGS turns routing neither on nor off."""
    text = os.environ.get("ANNC_FLAGS")
    if not text:
        return True
    from kpgemm.shared.runtime import parse_flags

    # Only a flag that is given as false outranks one that comes before it.
    return not parse_flags(text)[0] and parse_flags(f"--gemm-opt {text}")[0]


def warn_forgotten(consequence: str) -> None:
    warn(
        f"this model was optimized by annc-opt, but ANNC_FLAGS does not turn KPGEMM on, so "
        f"{consequence}; set ANNC_FLAGS=--layout-matmul, or --layout-matmul=false to silence this"
    )


def warn_not_loaded(error: Exception) -> None:
    warn(f"ANNC_FLAGS is set, but KPGEMM did not load: {error}")


@functools.cache
def warn(message: str) -> None:
    """Print this once. Python's own warnings would stop a server that treats them as errors."""
    if sys.stderr:
        print(f"kpgemm: warning: {message}", file=sys.stderr)
