"""What every command shares: safe text, tables, the progress bar and one-line errors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Table
from rich.text import Text

from annc_opt.options import OptionError
from annc_opt.products import ModelError
from annc_opt.progress import Observer
from annc_opt.report import to_json

_PIPE_WIDTH = 10_000  # a pipe gets one line for each row, for grep


def printable(text: object) -> str:
    """Names come from the model, and must not reach a terminal as control codes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def say(line: str, style: str = "") -> None:
    Console().print(Text(printable(line), style), soft_wrap=True)


def warn(line: str) -> None:
    click.echo(f"Warning: {printable(line)}", err=True)


def print_json(report: Mapping[str, Any]) -> None:
    click.echo(to_json(report), nl=False)


def print_table(headers: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    """A header that starts with ">" is aligned right. A column with no content is left out."""
    columns = [column for column in zip(headers, *rows, strict=True) if any(column[1:])]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header, *_ in columns:
        justify: Any = "right" if header.startswith(">") else "left"
        table.add_column(header.removeprefix(">"), justify=justify, overflow="fold")
    for row in list(zip(*columns, strict=True))[1:]:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    if columns:
        console.print(table, end="\n\n")


class _ProgressBar(Observer):
    def __init__(self, display: Progress) -> None:
        self._display = display

    def step(self, description: str) -> None:
        for task in self._display.task_ids:
            self._display.remove_task(task)
        self._display.add_task(description, total=None)

    def advance(self, done: int, total: int) -> None:
        for task in self._display.task_ids:
            self._display.update(task, completed=done, total=total)


@contextmanager
def working(as_json: bool) -> Iterator[Observer]:
    """Show progress on a terminal's stderr, and turn our errors into a line and an exit code."""
    stderr = Console(stderr=True)
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=stderr,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        disable=not stderr.is_terminal,
    )
    try:
        with display:
            yield _ProgressBar(display)
    except OptionError as error:
        raise click.UsageError(printable(error)) from error
    except (ModelError, OSError, MemoryError) as error:
        if as_json:
            print_json({"error": str(error)})
        raise click.ClickException(printable(error) or "out of memory") from error
