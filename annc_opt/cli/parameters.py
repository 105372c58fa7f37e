"""Options that several commands take."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from annc_opt.measure.sample import DEFAULT_LENGTH

# Whether a path exists is a matter of exit code 1, not of usage.
PATH = click.Path(path_type=Path, readable=False)
COUNT = click.IntRange(min=1, max=2**31 - 1)
HELP = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


class Positive(click.FloatRange):
    """A number above zero. A plain FloatRange lets nan through, which is in no order."""

    def __init__(self, limit: float) -> None:
        super().__init__(min=0, min_open=True, max=limit)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail("nan is not a number.", param, ctx)
        return number


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead.")
force = click.option("--force", is_flag=True, help="Write even where OUT is not our own output.")
single_file = click.option(
    "--single-file", is_flag=True, help="Write ONNX as one file, which also loads from bytes."
)
data_file = click.option(
    "--data-file", metavar="NAME", help="The name of an ONNX model's data file."
)
inputs = click.option(
    "--inputs", type=PATH, metavar="F.npz", help="Run on these arrays, named as the model's inputs."
)
rtol = click.option(
    "--rtol",
    type=float,
    help="Error allowed, as a share of each output's largest value.  [default: 1e-4 for f32]",
)
atol = click.option("--atol", type=float, help="Error allowed on top of that.  [default: 0]")
length = click.option(
    "--length",
    type=COUNT,
    metavar="N",
    help="Size of the other dynamic axes.  "
    f"[default: {DEFAULT_LENGTH} tokens, 224×224 pixels, a second of sound]",
)
signature = click.option(
    "--signature", metavar="NAME", help="The entry point to run.  [default: serving_default]"
)


def counts(name: str, help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """An option for positive integers, given with commas or by repeating it."""

    def split(context: click.Context, option: click.Parameter, lists: Sequence[str]) -> list[int]:
        words = (word for text in lists for word in text.split(","))
        return list(dict.fromkeys(COUNT(word, option, context) for word in words))

    return click.option(name, multiple=True, callback=split, metavar="N[,N...]", help=help)
