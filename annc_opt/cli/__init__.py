"""The command line: parsing and printing only."""

from __future__ import annotations

import io
import os
import signal
import sys
from collections.abc import Sequence

import click

from annc_opt.cli.bench import bench
from annc_opt.cli.build_xla import build_xla
from annc_opt.cli.doctor import doctor
from annc_opt.cli.inspect import inspect
from annc_opt.cli.optimize import optimize
from annc_opt.cli.unpack import unpack
from annc_opt.cli.verify import verify

COMMANDS: dict[str | None, click.Command] = {
    command.name: command for command in (verify, bench, inspect, unpack, doctor, build_xla)
}

optimize.epilog = "\b\nOther commands, each with its own --help:\n" + "\n".join(
    f"  {name:<10} {command.get_short_help_str(64)}" for name, command in COMMANDS.items()
)


def main(args: Sequence[str] | None = None) -> None:
    """The main form has no command word, as in ANNC's tool, so this is not a click.Group."""
    words = list(sys.argv[1:] if args is None else args)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Unwinding removes the draft and stops the hosts.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a model's names may be in any script
            stream.reconfigure(errors="backslashreplace")
    try:
        if words and words[0] in COMMANDS:
            COMMANDS[words[0]].main(words[1:], prog_name=f"annc-opt {words[0]}")
        else:
            optimize.main(words, prog_name="annc-opt")
    except OSError as error:  # each command reports its own, so this one comes from printing
        sys.stdout = io.StringIO()  # or Python would flush it again on its way out
        sys.exit(f"Error: cannot print the result: {error.strerror}")
