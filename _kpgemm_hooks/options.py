"""What we must know of a SessionOptions and ONNX Runtime does not tell."""

from __future__ import annotations

import functools
import itertools
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

# A session's copy of its options has their config entries, but not their libraries. So each copy
# is marked as one generation later, and library.c marks the generation that it has joined.
_COPIED, _REGISTERED = "kpgemm.copied.{}", "kpgemm.registered.{}"
# With this entry, library.c registers only as many op types as a usual model has bodies.
_FEW_BODIES_KEY, FEW_BODIES = "kpgemm.few_bodies", 64

_initializers: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()
_copies: WeakSet[Any] = WeakSet()


def watch(onnxruntime: Any) -> None:
    add_initializer = onnxruntime.SessionOptions.add_initializer
    get_options = onnxruntime.InferenceSession.get_session_options

    @functools.wraps(add_initializer)
    def add_and_note(self: Any, *args: Any, **kwargs: Any) -> None:
        add_initializer(self, *args, **kwargs)
        _initializers.setdefault(self, set()).add(args[0] if args else kwargs["name"])

    @functools.wraps(get_options)
    def get_whole_options(self: Any) -> Any:
        copy = get_options(self)
        if copy is not None and copy not in _copies:
            _copies.add(copy)
            _complete(copy, _initializers.get(self, set()))
        return copy

    onnxruntime.SessionOptions.add_initializer = add_and_note
    onnxruntime.InferenceSession.get_session_options = get_whole_options


def added_initializers(options: Any) -> set[str]:
    return set() if options is None else _initializers.get(options, set())


def note_session(session: Any, options: Any) -> None:
    if names := added_initializers(options):
        _initializers[session] = set(names)


def is_registered(options: Any) -> bool:
    return options is not None and _has(options, _REGISTERED.format(_generation(options)))


def expect_few_bodies(options: Any) -> None:
    """Sessions then start sooner. Options that have the library already stay as they are."""
    if not (is_registered(options) or expects_few_bodies(options)):
        options.add_session_config_entry(_FEW_BODIES_KEY, "1")


def expects_few_bodies(options: Any) -> bool:
    return _has(options, _FEW_BODIES_KEY)


def _complete(copy: Any, initializers: set[str]) -> None:
    _initializers.setdefault(copy, set()).update(initializers)
    if is_registered(copy):
        from kpgemm.onnxruntime import register

        copy.add_session_config_entry(_COPIED.format(_generation(copy)), "1")
        register(copy)


def _generation(options: Any) -> int:
    return next(count for count in itertools.count() if not _has(options, _COPIED.format(count)))


def _has(options: Any, key: str) -> bool:
    try:
        options.get_session_config_entry(key)
    except RuntimeError:
        return False
    return True
