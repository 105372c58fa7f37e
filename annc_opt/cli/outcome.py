"""What an optimization prints: its ops, the check's verdict, and what to do next."""

from __future__ import annotations

import shlex
from collections import Counter
from pathlib import Path

from annc_opt.cli.console import say
from annc_opt.cli.listing import print_listing
from annc_opt.cli.summary import kinds, print_summary
from annc_opt.cli.units import counted, percent, si
from annc_opt.cli.verify import print_checks, print_rounding, print_verdict
from annc_opt.options import AUTO
from annc_opt.passes import ALL, PASSES
from annc_opt.report import Report, is_changed

# Up to this many, a line for each op fits the screen too.
_FEW_OPS = 4
# Below this share, the passes that were left out may be worth naming.
_MOST = 0.9


def print_ops(report: Report, is_verbose: bool) -> None:
    if unused := _unused_precision(report):
        say(f"No layer took --precision {unused}.", "bold yellow")
    is_brief = not is_verbose and _op_count(report) > _FEW_OPS
    (print_summary if is_brief else print_listing)(report)
    if not (check := report["check"]):
        return
    if is_verbose or (not is_brief and 0 < len(check.get("outputs", ())) <= _FEW_OPS):
        print_checks(report if report["format"] == "folder" else check)
    else:
        _print_check_briefly(report)


def print_outcome(
    report: Report, input: Path, output: Path | None, inputs: Path | None, is_verbose: bool
) -> None:
    summary, is_dry = report["summary"], report["options"]["dry_run"]
    say(_headline(report), "bold", wrap=True)
    if (share := report["arithmetic_share"]) is not None and is_changed(summary):
        has_more = share < _MOST and len(report["options"]["passes"]) < len(PASSES)
        more = f"; `{ALL}` may take more" if has_more else ""
        say(f"KPGEMM takes about {percent(share)} of the model's arithmetic{more}.", wrap=True)
        say("Its share of the time can be far less; `annc-opt inspect` measures that.", "dim")
    if search := report["auto"]:
        rows = [*report["products"], *report["fusions"]]
        modes = Counter(row["precision"] for row in rows if row.get("precision"))
        choices = ", ".join(f"{count} {mode}" for mode, count in modes.items())
        say(f"Chose {choices} in {counted(search['trials'], 'trial')}.")
    if summary["growth_bytes"]:
        say(f"Packed copies add {si(summary['growth_bytes'], 'B')}; --exclude NAME avoids one.")
    if not is_verbose and _op_count(report) > _FEW_OPS:
        say(f"--verbose lists all {_op_count(report):,} ops.", "dim")
    _print_bundle(report)
    if is_dry or output is None:
        say("Dry run: nothing was written.")
    elif is_changed(summary):
        is_for_python = not (report["bundled_runtime"] or report["needs_bundled_runtime"])
        say(f"Wrote {output}.{' Serve it with ANNC_FLAGS=--layout-matmul.' * is_for_python}")
        say(f"Next: {_next_command(report, input, output, inputs)}")
    else:
        say(f"Copied the model unchanged to {output}.")


def _print_bundle(report: Report) -> None:
    summary = report["summary"]
    if libraries := report["bundled_runtime"]:
        say(
            f"The runtime is bundled as {', '.join(libraries)}. onnxruntime-genai loads it where "
            "genai_config.json names it; other programs register it as a custom-op library, or in "
            "Python set ANNC_FLAGS=--layout-matmul.",
            wrap=True,
        )
    elif report["needs_bundled_runtime"] and (is_changed(summary) or summary["already_packed"]):
        text = "onnxruntime-genai ignores ANNC_FLAGS: to reach KPGEMM, it needs --bundle-runtime."
        say(text, "bold", wrap=True)


def _unused_precision(report: Report) -> str | None:
    """The precision that was asked for, if no op has it. `auto` reports its own choices."""
    asked = report["options"]["precision"]
    rows = (*report["products"], *report["fusions"], *report["tables"])
    taken = {row.get("precision") for row in rows}
    return None if asked in ("f32", AUTO, *taken) else str(asked)


def _op_count(report: Report) -> int:
    return len(report["products"]) + len(report["fusions"]) + len(report["tables"])


def _headline(report: Report) -> str:
    summary, is_dry = report["summary"], report["options"]["dry_run"]
    parts = []
    if summary["packed"]:
        rows = report["products"]
        is_one_kind = len({row["kind"] for row in rows}) == 1
        total = kinds(rows) if is_one_kind else counted(len(rows), "layer")
        size = si(summary["packed_bytes"], "B")
        parts.append(f"{'pack' if is_dry else 'packed'} {summary['packed']:,} of {total} ({size})")
    if summary["fused"]:
        parts.append(f"{'fuse' if is_dry else 'fused'} {counted(summary['fused'], 'op')}")
    if summary["narrowed"]:
        size = si(sum(row.get("bytes", 0) for row in report["tables"]), "B")
        tables = counted(summary["narrowed"], "table")
        parts.append(f"{'narrow' if is_dry else 'narrowed'} {tables} ({size})")
    if text := " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]])):
        return f"Would {text}." if is_dry else f"{text[0].upper()}{text[1:]}."
    if summary["already_packed"]:
        return "Nothing more to pack: this model is already optimized."
    return "Nothing to pack: no op of these passes has a constant that we can take."


def _print_check_briefly(report: Report) -> None:
    checks = [row["check"] for row in report.get("models", [report]) if row["check"]]
    outputs = [row for check in checks for row in check["outputs"] if row["error"] is not None]
    if outputs:
        worst = max(outputs, key=lambda row: (not row["passed"], _judged_error(row)))
        calls = counted(sum(check["kpgemm"]["calls"] for check in checks), "time")
        how = "" if worst["op_error"] is None else " op by op"
        error = f"{_judged_error(worst):.1e}{how} (limit {worst['rtol']:.2g})"
        whole = [row for row in outputs if row["op_error"] is None]
        if distances := [d for row in whole if (d := row["cosine_distance"]) is not None]:
            error += f", and the cosine distance {max(distances):.1e}"
        modes = ", ".join(sorted({check["precision"] for check in checks} - {"f32"}))
        lossy = modes and f" The model is lossy ({modes})."
        say(f"Check: the largest error is {error}; KPGEMM ran {calls}.{lossy}", wrap=True)
        print_rounding(outputs)

    print_verdict(report["check"])


def _judged_error(output: Report) -> float:
    return float(output["error"] if output["op_error"] is None else output["op_error"])


def _next_command(report: Report, input: Path, output: Path, inputs: Path | None) -> str:
    """Prove the model right first, and then measure it."""
    if report["check"] and report["format"] == "folder":  # bench takes one model
        rows = (row for row in report["models"] if row["summary"])
        name = max(rows, key=lambda row: row["summary"]["packed_bytes"])["model"]
        input, output = input / name, output / name
    command = "bench" if report["check"] else "verify"
    given = ["--inputs", str(inputs)] if inputs else []
    return shlex.join(["annc-opt", command, str(input), str(output), *given])
