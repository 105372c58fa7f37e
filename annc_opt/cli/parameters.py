"""Options that several commands take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import click

from annc_opt.measure.sample import DEFAULT_LENGTH

# Whether a path exists is a matter of exit code 1, not of usage.
PATH = click.Path(path_type=Path, readable=False)
POSITIVE = click.FloatRange(min=0, min_open=True)
HELP = {"help_option_names": ["-h", "--help"], "max_content_width": 100}

as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead.")
force = click.option("--force", is_flag=True, help="Write even where OUT is not our own output.")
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
    type=click.IntRange(min=1),
    default=DEFAULT_LENGTH,
    metavar="N",
    help=f"Size of the other dynamic axes, such as tokens.  [default: {DEFAULT_LENGTH}]",
)
signature = click.option(
    "--signature", metavar="NAME", help="The entry point to run.  [default: serving_default]"
)


def counts(name: str, help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """An option for positive integers, given with commas or by repeating it."""

    def split(context: click.Context, option: click.Parameter, lists: Sequence[str]) -> list[int]:
        words = (word for text in lists for word in text.split(","))
        return list(dict.fromkeys(click.IntRange(min=1)(word, option, context) for word in words))

    return click.option(name, multiple=True, callback=split, metavar="N[,N...]", help=help)
