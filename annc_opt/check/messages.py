"""Shortens what the check has to say to one readable line."""

from __future__ import annotations

import re
from collections.abc import Sequence

_MESSAGE_LIMIT = 400
_NAMES_SHOWN = 3
# What frameworks put around a cause: stack traces, node lists, and the place in their C++ source
# with the signature of the function there.
_CONTEXT = re.compile(
    r"(?s:Original stack trace.*|\[\[.*?\]\]|\[Op:.*)"
    r"|\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|\S+\.(?:cc|h):\d+ (?:.*? was false\. |[\w:]+ )?"
)


def one_line(error: Exception) -> str:
    """Reduce a framework's error to its cause. Where there are many lines, that is the last."""
    lines = [line.strip() for line in _CONTEXT.sub("", str(error)).splitlines() if line.strip()]
    words = " ".join(lines[-1:] if len(lines) > 4 else lines).split()
    text = " ".join(words)
    if len(text) > _MESSAGE_LIMIT:
        start, end = text[: _MESSAGE_LIMIT // 2], text[-_MESSAGE_LIMIT // 2 :]
        text = f"{start.rpartition(' ')[0]} ... {end.partition(' ')[2]}"
    return text or type(error).__name__


def listed(names: Sequence[str]) -> str:
    """Join the first few names, and count the rest."""
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
