"""Allows for the rounding of an original that is float16 or quantized.

No other arithmetic can repeat that rounding, and a limit that was wide enough for it would hide our
own errors. So the optimized model is held to the usual limits against the widened original, which
does not round. The original itself must then be near enough to that to show that it means the same.
"""

from __future__ import annotations

from annc_opt.check.compare import is_finite
from annc_opt.check.limits import DEFAULTS
from annc_opt.check.trial import Answers, Output, Trial

# In norm. A transformer with every op quantized is off by 1, and an unrelated output by 1.4.
_MOST = {"f16-weights": 0.05, "int8": 1.25}
_MOST_CHANGED_LABELS = 0.9
NOTABLE_SHARE = 0.2  # of the limit, past which the user is warned


def own_error(trial: Trial, output: Output, published: Answers) -> float | None:
    """How far the original's rounding moves an output: in norm, or as a share of its labels.

    None if it changes the output's shape, as it may a sound's length, or makes it overflow.
    """
    found = trial.difference(output, published)
    pairs = ((wide, got) for wide, got in trial.pairs(output, published) if got is not None)
    if found.fault and any(got.shape != wide.shape or not is_finite(got) for wide, got in pairs):
        return None
    return found.relative if found.is_count or found.fault else found.in_norm


def limit(trial: Trial, output: Output, precision: str, rtol: float | None) -> float:
    """`precision` is the mode of ours that is most like the original's type."""
    if trial.expected_of(output)[0].dtype.kind != "f":
        return max(_MOST_CHANGED_LABELS, rtol or 0)
    return _MOST[precision] * max(1, (rtol or 0) / DEFAULTS[precision].rtol)
