"""Routes ONNX Runtime's sessions to KPGEMM, since no setting of its own loads a library."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from _kpgemm_hooks import flags, options
from _kpgemm_hooks.onnx_files import Kind, survey

NEEDS = "InferenceSession"


@functools.cache
def attach(onnxruntime: ModuleType) -> None:
    options.watch(onnxruntime)
    create = onnxruntime.InferenceSession.__init__

    @functools.wraps(create)
    def create_routed(
        self: Any, path_or_bytes: Any, sess_options: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        # The host has its own message for options of another type.
        if isinstance(sess_options, onnxruntime.SessionOptions | None):
            sess_options = _prepare(onnxruntime, path_or_bytes, sess_options)
            options.note_session(self, sess_options)
        create(self, path_or_bytes, sess_options, *args, **kwargs)

    onnxruntime.InferenceSession.__init__ = create_routed


def _prepare(onnxruntime: ModuleType, model: Any, given: Any) -> Any:
    """The options to open this model with."""
    kind, functions = survey(model)
    if kind is Kind.FOREIGN:
        return given
    if kind is not Kind.UNKNOWN and (names := options.added_initializers(given)):
        from _kpgemm_hooks.initializers import check_overrides

        check_overrides(model, names)
    try:
        if flags.routing_enabled():
            from kpgemm.onnxruntime import register

            given = given or onnxruntime.SessionOptions()
            if kind is Kind.OPTIMIZED and functions <= options.FEW_BODIES:
                options.expect_few_bodies(given)
            elif functions and options.expects_few_bodies(given):
                flags.warn(
                    "these SessionOptions were set up for a smaller model, so some ops of this "
                    "one run without KPGEMM; give it options of its own"
                )
            register(given)
    except Exception as error:  # The stock bodies give the same answers.
        flags.warn_not_loaded(error)
        return given
    _advise(kind, options.is_registered(given), bool(given and given.optimized_model_filepath))
    return given


def _advise(kind: Kind, is_routed: bool, saves_copy: bool) -> None:
    remedy = "serve annc-opt's own output instead"
    if kind is Kind.SAVED_WITH_CALLS and not is_routed:
        flags.warn(
            "this model was saved by a session that ran on KPGEMM, and loads only with "
            f"ANNC_FLAGS=--layout-matmul; {remedy}"
        )
    if kind is Kind.SAVED_INLINED and is_routed:
        flags.warn(
            "this model was saved by a session that ran without KPGEMM, and has no packed "
            f"weights left; {remedy}"
        )
    if kind is Kind.OPTIMIZED and not is_routed and flags.is_forgotten():
        flags.warn_forgotten("it gains nothing and loads slowly")
    if kind is Kind.OPTIMIZED and saves_copy:
        fate = (
            "will not load without KPGEMM, nor away from the model's data file"
            if is_routed
            else "will never run on KPGEMM"
        )
        flags.warn(f"the copy that optimized_model_filepath saves {fate}; {remedy}")
