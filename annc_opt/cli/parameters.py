"""Options that several commands take."""

from __future__ import annotations

from pathlib import Path

import click

# Whether a path exists is a matter of exit code 1, not of usage.
PATH = click.Path(path_type=Path, readable=False)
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
