"""annc-opt build-xla"""

from __future__ import annotations

import click

from annc_opt.cli.console import fail, say, working
from annc_opt.cli.parameters import HELP
from annc_opt.doctor.xla import build_extension
from kpgemm.shared.xla import BuildError


@click.command("build-xla", context_settings=HELP)
def build_xla() -> None:
    """Compile the extension that lets XLA call KPGEMM.

    Run it once, and again after upgrading TensorFlow or annc-opt. It needs a C++ compiler (CXX).
    The extension goes beside the package or, where that is read-only, into ~/.cache/kpgemm.
    KPGEMM_XLA_DIR names another folder, here and when serving.
    """
    try:
        with working(as_json=False) as observer:
            path, compiled = build_extension(observer)
    except BuildError as error:
        fail(str(error))
    say(f"{'Built' if compiled else 'Already built:'} {path}")
    say("With ANNC_FLAGS=--layout-matmul, XLA now runs packed products on KPGEMM.")
