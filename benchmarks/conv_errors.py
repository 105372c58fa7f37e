"""Prints the table of each form's rounding error, for docs/reference/ops.md."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.report.markdown import table
from kpgemm.shared import ops as tagged
from kpgemm.shared.ops.conv import Conv
from kpgemm.shared.ops.window import Window

CHANNELS = (64, 512)
# The image's side and the stride of a 3x3 layer that takes each form.
LAYERS = ((30, 1), (8, 1), (29, 2), (29, 3))


def _measure(side: int, stride: int, channels: int) -> tuple[str, float]:
    op = Conv(Window((3, 3), (stride, stride), (1, 1), (0, 0, 0, 0)), channels, 128)
    random = np.random.default_rng(0)
    x, w = (
        random.standard_normal(shape, np.float32)
        for shape in ((1, side, side, channels), op.filter_shape)
    )
    windows = sliding_window_view(x, (3, 3), axis=(1, 2))[:, ::stride, ::stride]
    exact = np.einsum("nhwcrs,rscm->nhwm", windows, w.astype(np.float64), optimize=True)
    difference = tagged.run(op, x, op.pack(w)) - exact
    return op.tiling(x.shape).form, float(abs(difference).max() / abs(exact).max())


def main() -> None:
    rows = []
    for side, stride in LAYERS:
        forms, errors = zip(*(_measure(side, stride, count) for count in CHANNELS), strict=True)
        rows.append([", ".join(sorted(set(forms))), *(f"{error:.1e}" for error in errors)])
    print(table(["Form", *(f"{count} channels" for count in CHANNELS)], rows))


if __name__ == "__main__":
    main()
