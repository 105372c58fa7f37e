"""What every command shares: safe text, tables, the progress bar and one-line errors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import click
from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Table
from rich.text import Text

from annc_opt.errors import ModelError
from annc_opt.options import OptionError
from annc_opt.progress import Observer
from annc_opt.report import Report, json_text

_PIPE_WIDTH = 10_000  # a pipe gets one line for each row, for grep
_MAX_ROWS = 500
_LEAST_TEXT_WIDTH = 24


def printable(text: object) -> str:
    """Escape control codes, which a model's names must not send to a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def say(line: str, style: str = "", *, wrap: bool = False) -> None:
    """`wrap` breaks prose between words on a terminal. A path or a command must stay whole."""
    console = Console()
    console.print(Text(printable(line), style), soft_wrap=not (wrap and console.is_terminal))


def fail(line: str) -> NoReturn:
    raise click.ClickException(printable(line))


def print_json(report: Report) -> None:
    click.echo(json_text(report), nl=False)


def show(report: Report, as_json: bool, print_text: Callable[[Report], None]) -> None:
    """Print a command's result. Its warnings, and those of its check, go to stderr."""
    for part in filter(None, (report, report.get("check"))):
        for warning in part.get("warnings", ()):
            click.echo(f"Warning: {printable(warning)}", err=True)
    (print_json if as_json else print_text)(report)


def print_table(
    headers: Iterable[str], rows: Iterable[Iterable[str]], limit: int | None = _MAX_ROWS
) -> None:
    """A header that starts with ">" holds numbers. A column with no content is left out."""
    cells = [[printable(cell) for cell in row] for row in rows]
    columns = [column for column in zip(headers, *cells[:limit], strict=True) if any(column[1:])]
    if not columns:
        return
    console = Console()
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    if sum(_least_width(column) + 2 for column in columns) - 2 > console.width:
        _print_records(console, columns)
    else:
        _print_grid(console, columns)
    if limit and len(cells) > limit:
        say(f"... and {len(cells) - limit:,} more; --json lists them all.")
    say("")


def _least_width(column: Sequence[str]) -> int:
    """How narrow a column can be drawn. Text may fold, but numbers may not."""
    width = max(cell_len(cell.removeprefix(">")) for cell in column)
    return width if column[0].startswith(">") else min(width, _LEAST_TEXT_WIDTH)


def _print_grid(console: Console, columns: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        header = column[0].removeprefix(">")
        is_number = header != column[0]
        is_short = _least_width(column) < _LEAST_TEXT_WIDTH
        justify: JustifyMethod = "right" if is_number else "left"
        table.add_column(header, justify=justify, no_wrap=is_number or is_short, overflow="fold")
    for row in list(zip(*columns, strict=True))[1:]:
        table.add_row(*map(Text, row))
    with console.capture() as drawn:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in drawn.get().splitlines()))


def _print_records(console: Console, columns: Sequence[Sequence[str]]) -> None:
    """Print each row as a short paragraph, for a terminal too narrow for the columns."""
    headers, *rows = zip(*columns, strict=True)
    for row in rows:
        (first, title), *fields = (
            (header.removeprefix(">"), cell)
            for header, cell in zip(headers, row, strict=True)
            if cell
        )
        console.print(Text(f"{first} {title}" if title.isdigit() else title, "bold"))
        lines = [Text()]
        for header, cell in fields:
            field = Text.assemble("  ", (f"{header}: ", "dim"), cell)
            if lines[-1] and lines[-1].cell_len + field.cell_len > console.width:
                lines.append(Text())
            lines[-1] += field
        console.print(*lines, sep="\n")


class _ProgressBar(Observer):
    def __init__(self, display: Progress) -> None:
        self._display = display
        self._prefix = ""

    def subject(self, name: str) -> None:
        self._prefix = name and f"{printable(name)}: "

    def step(self, description: str) -> None:
        for task in self._display.task_ids:
            self._display.remove_task(task)
        self._display.add_task(self._prefix + description, total=None)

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
        fail(str(error) or "out of memory")
