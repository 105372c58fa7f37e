"""The cost model: the seconds that KPGEMM and the hosts would take, judged from shapes alone.

The passes ask about REFERENCE, so that a model gives the same output on every machine. `auto` asks
about the CPU at hand. In both cases the runtime says which form it would run.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kpgemm.shared import runtime
from kpgemm.shared.format import Format
from kpgemm.shared.forms import STRIP
from kpgemm.shared.ops.conv import Conv, Tiling

# The share of a core's limit that our kernels reach.
_PRODUCT_EFFICIENCY = 0.9  # also of a 1×1 convolution
_WINDOW_EFFICIENCY = 0.85
_DEPTHWISE_EFFICIENCY = 0.75
_ATTENTION_EFFICIENCY = 0.7  # there are exponentials between its products
_ROUNDING_ATTENTION = 20  # rounding a token takes as long as float32 attending to so many keys
_FINDING_A_WINDOW = 200  # multiply-adds, for each output pixel of the direct form
_DEPTHWISE_SETUP = 6  # multiply-adds for each output value, in any depthwise kernel
# What a transposed layer's sums take, in multiply-adds: for each vector of products, and each one.
_SUMMING_A_VECTOR, _SUMMING_A_VALUE = 100, 10
# What an integer form spends beside its products, in multiply-adds.
_STAGING_A_ROW = 1200  # finding the scale of a pixel or a window, and rounding it
_STAGING_A_POINT = 280  # the same for one of Winograd's points
_COPYING_A_RUN = 250  # each row of a window that is unfolded
_SCALING_A_STRIP = 400  # of sums, for each tap or point
# And for each value.
_ROTATING = 8  # an input of int8
_TRANSFORMING = 14  # a point, on its way in or out
_UNFOLDING = 22  # an input, for each window that holds it
_WIDENING, _BLOCK_PIXELS = 10, 256  # a half-size weight, once for each block of so many pixels
_PLANNING = 2e-6  # seconds to choose a form and a tiling, and to lay out the scratch
# With AVX2's 16 registers, the tile of f32-fast is too small to gain as much as the runtime says.
_AVX2_FAST_GAIN = 1.05

_REFERENCE_LANES = 16
_REFERENCE_GAINS = {"int8": 3.5, "int16": 1.8, "bf16": 3}  # those of VNNI, and of AMX
CALL = 2e-6  # seconds in which a host starts a convolution
# What it takes to move an image, in plain passes that read and write each value once.
REORDER = 1.15  # between the graph's layout and the host's blocked one
TRANSPOSE = 2.3
CHANNELS_LAST_STEP = 1.3  # a stock op on channels-last images, such as an Add
_ACTIVATION_PASSES = {None: 0, "relu": 0, "relu6": 1, "leaky-relu": 1, "hard-swish": 1}
_OTHER_ACTIVATION_PASSES = 2
_UNFOLDED_SLOWDOWN = 1.25  # of ONNX Runtime's product, on windows that it has copied
_SPREADING_PASSES = 4  # over a transposed layer's products, which ONNX Runtime adds one by one
_TENSORFLOW_SLOWDOWN = 1.3  # of its convolution, against ONNX Runtime's
_TENSORFLOW_CALL = 20e-6
# Dense layers in ONNX Runtime, where a call may take as long as the arithmetic. In cycles.
_CYCLE = 1 / 2.8e9
_HOST_OP, _OUR_CALL, _OUR_LAYER = 1500, 1750, 350
_LEAST_ROWS = 8  # fewer wait for the weights, and take as long
_HOST_LATENCY = 1.5  # what so few rows then add in the host, for each k of a lone panel
# For each value of x: against a panel that has the tile to itself, and one that shares it.
_LONE_PANEL, _HOST_PANEL, _OUR_PANEL = 1.04, 0.625, 0.56
# The same for one of our narrow panels and each of its columns, or for all such panels joined.
_NARROW_PANEL, _NARROW_COLUMN, _JOINED_PANELS = 0.22, 0.048, 1.15
# For each row's outputs: a pass over any of those, and each value with its bias and activation.
_NARROW_OUTPUT, _JOINED_OUTPUT, _HOST_ROW, _HOST_VALUE, _OUR_VALUE = 16, 8, 4, 0.8, 0.4
# The sizes from which a GRU's arithmetic outweighs the fixed cost of our steps.
_LEAST_GRU_UNITS, _GRU_UNITS_PER_NARROW_PANEL, _LEAST_GRU_BATCH = 40, 22, 5


@dataclass(frozen=True)
class Core:
    """One core that runs KPGEMM. The default rates are those that an Ice Lake core sustains."""

    peak: float = 104e9  # float32 FLOP/s
    bandwidth: float = 26e9  # bytes/s from beyond L2, where a model's weights usually are
    is_reference: bool = False  # otherwise it has the kernels of the CPU at hand

    def seconds(self, multiply_adds: float, nbytes: float) -> float:
        """The limit of any kernel. Arithmetic and memory traffic overlap, but not wholly."""
        return math.hypot(2 * multiply_adds / self.peak, nbytes / self.bandwidth)

    def product(self, stored: Format, m: int) -> float:
        """For m rows against each matrix of this weight."""
        rows = m * math.prod(stored.stack)
        work = rows * stored.k * stored.n / self._gain(stored, m)
        nbytes = 4 * rows * (stored.k + stored.n) + stored.nbytes
        return self.seconds(work, nbytes) / _PRODUCT_EFFICIENCY

    def convolution(self, op: Conv, out: Sequence[int], images: int = 1) -> float:
        """For an output with these sides, or in a transposed layer for such an input.

        It is infinite if the runtime would refuse the layer.
        """
        # Padding costs nothing, and this kind gives the output from an input of a plain size.
        padded = replace(op, window=replace(op.window, padding="same-upper"), spread=None)
        sides = [side * stride for side, stride in zip(out, op.window.strides, strict=True)]
        lanes = _REFERENCE_LANES if self.is_reference else None
        try:
            tiling = padded.tiling(op.input_shape(images, sides), lanes=lanes)
        except (ValueError, OverflowError):
            return math.inf
        pixels = images * math.prod(out)
        nbytes, gain = _bytes_moved(op, pixels), self._gain(op.format, pixels)
        work, efficiency = tiling.work / gain, _PRODUCT_EFFICIENCY
        if op.spread and op.groups == op.channels == op.output_channels > 1 and not op.form:
            work = 0
        elif op.format.is_integer:
            work = _staged_work(op, tiling, pixels, work)
        elif tiling.form == "depthwise":
            work = tiling.work * (1 + _DEPTHWISE_SETUP / op.format.k)
            efficiency = _DEPTHWISE_EFFICIENCY
        elif not op.is_product:
            work, efficiency = _window_work(op, tiling, pixels, gain), _WINDOW_EFFICIENCY
        work += _summing(op, pixels) if op.spread else 0
        is_planned = op.spread or not (op.is_product or tiling.form == "depthwise")
        return self.seconds(work, nbytes) / efficiency + (_PLANNING if is_planned else 0)

    def attention(self, flops: float, precision: str = "f32", length: float = math.inf) -> float:
        """For sequences of this length. Rounding the operands only pays on long ones."""
        gain = runtime.attention_gain(precision)
        rounding = _ROUNDING_ATTENTION / length if gain > 1 else 0
        return flops / self.peak / _ATTENTION_EFFICIENCY * (1 / gain + rounding)

    def _gain(self, stored: Format, m: int) -> float:
        """How much faster than float32 the kernel for this weight multiplies."""
        if self.is_reference:
            return _REFERENCE_GAINS.get(stored.precision, 1)
        ran = runtime.blocking(stored.matrices, m)
        return _AVX2_FAST_GAIN if (ran.kernel, runtime.isa()) == ("winograd", "avx2") else ran.gain


def _window_work(op: Conv, tiling: Tiling, pixels: int, gain: float) -> float:
    """The time of a floating-point form, in multiply-adds. A product has this `gain`."""
    stored = op.format
    unfolded = pixels * stored.k * (_whole(stored.n) / gain + _UNFOLDING)
    if tiling.form == "product":
        return unfolded
    work = tiling.work + (_FINDING_A_WINDOW * pixels if tiling.form == "direct" else 0)
    if stored.element != "float32":
        work += _WIDENING * stored.k * stored.n * math.ceil(pixels / _BLOCK_PIXELS)
    return min(work, unfolded) if gain > 1 and op.groups == 1 else work


def _staged_work(op: Conv, tiling: Tiling, pixels: int, products: float) -> float:
    """The time of an integer form, in multiply-adds. `products` is that of its kernels."""
    stored = op.format
    depth = stored.matrices.k
    channels, filters = _whole(depth) * op.groups, _whole(op.filters // op.groups) * op.groups
    rows = tiling.multiplications / (depth * op.filters)  # of all the taps or points together
    work = products * _whole(depth) / depth
    work += rows * _SCALING_A_STRIP * math.ceil(filters / op.groups / STRIP) * op.groups
    strides = math.prod(map(min, op.window.strides, op.window.size))
    inputs = pixels * strides if stored.form else pixels
    work += inputs * channels * _ROTATING * (op.precision == "int8")
    if tiling.form.startswith("winograd"):
        return work + rows * (_STAGING_A_POINT * op.groups + (channels + filters) * _TRANSFORMING)
    if not (stored.form or op.is_product):
        work += pixels * (channels * _UNFOLDING + math.prod(op.window.size[:-1]) * _COPYING_A_RUN)
    return work + inputs * _STAGING_A_ROW * op.groups


REFERENCE = Core(is_reference=True)

# The rest describes the hosts, on the reference core. It was fitted to chains of like layers.


def passes_over(values: float) -> float:
    """For a plain op that reads and writes so many values."""
    return REFERENCE.seconds(0, 8 * values)


def onnxruntime_convolution(op: Conv, pixels: int, edge_values: int) -> float:
    """For so many output pixels. `edge_values` come from the graph's layout, or go back to it."""
    per_group = min(op.channels, op.filters) // op.groups
    has_blocks = op.groups in (1, op.channels) or per_group % _REFERENCE_LANES == 0
    passes = _ACTIVATION_PASSES.get(op.activation, _OTHER_ACTIVATION_PASSES)
    moved: float = passes * pixels * op.filters
    if op.window.rank == 2 and has_blocks:
        # Its blocked layout pads the channels too, except for the few of a first layer.
        is_padded = op.groups == 1 and op.channels > _REFERENCE_LANES
        work = _direct_work(op, pixels) * (_whole(op.channels) / op.channels if is_padded else 1)
        moved += REORDER * edge_values
    else:
        # It runs a product whose vectors run over the pixels, on a copy of every window.
        work = _whole(pixels) * op.format.k * op.filters
        if not op.is_product:
            work *= _UNFOLDED_SLOWDOWN
            moved += pixels * op.format.k * op.groups
    return CALL + REFERENCE.seconds(work, _bytes_moved(op, pixels)) + passes_over(moved)


def onnxruntime_transposed(op: Conv, pixels: int, inner_values: int) -> float:
    """For so many input pixels. It has no blocked layout, which `inner_values` leave or enter."""
    moved = _SPREADING_PASSES * pixels * op.filters + bool(op.activation) * _outputs(op, pixels)
    running = REFERENCE.seconds(_whole(pixels) * op.format.k * op.filters, _bytes_moved(op, pixels))
    return CALL + running + passes_over(moved + REORDER * inner_values * (op.window.rank == 2))


def tensorflow_convolution(op: Conv, pixels: int) -> float:
    """For so many output pixels. TensorFlow reorders the filter on each call."""
    running = REFERENCE.seconds(_direct_work(op, pixels), _bytes_moved(op, pixels))
    reordering = passes_over(REORDER * op.format.k * op.filters)
    return _TENSORFLOW_CALL + _TENSORFLOW_SLOWDOWN * running + reordering


def onnxruntime_dense_layers(layers: Sequence[tuple[int, int]], rows: int, ops: int) -> float:
    """For float32 layers of these (k, n), in so many ops. It takes two padded panels at a time."""
    cycles: float = ops * _HOST_OP
    for k, n in layers:
        pairs, lone = divmod(_whole(n) // _REFERENCE_LANES, 2)
        cycles += max(rows, _LEAST_ROWS) * k * (2 * pairs * _HOST_PANEL + lone * _LONE_PANEL)
        cycles += lone * k * _HOST_LATENCY + rows * (_HOST_ROW + n * _HOST_VALUE)
    return cycles * _CYCLE


def dense_layers(layers: Sequence[tuple[int, int]], rows: int) -> float:
    """For the same layers in one call of ours."""
    cycles: float = _OUR_CALL
    for k, n in layers:
        panels, edge = divmod(n, _REFERENCE_LANES)
        whole = k * (_LONE_PANEL if panels == 1 else panels * _OUR_PANEL)
        apart = edge.bit_count() * (k * _NARROW_PANEL + _NARROW_OUTPUT) + k * edge * _NARROW_COLUMN
        joined = k * _JOINED_PANELS + _JOINED_OUTPUT
        cycles += max(rows, _LEAST_ROWS) * (whole + min(apart, joined))
        cycles += _OUR_LAYER + rows * n * _OUR_VALUE
    return cycles * _CYCLE


def onnxruntime_wins_gru(units: int, steps: int | None, batch: int | None) -> bool:
    """For a float32 GRU without `linear_before_reset`. An open batch counts as one sequence.

    Our step has three small products, and each takes a pass for every narrow panel at its edge.
    """
    narrow_panels = (units % _REFERENCE_LANES).bit_count()
    is_small = units < _LEAST_GRU_UNITS + _GRU_UNITS_PER_NARROW_PANEL * narrow_panels
    return is_small and steps != 1 and (batch or 1) < _LEAST_GRU_BATCH


def _direct_work(op: Conv, pixels: int) -> int:
    """The multiply-adds of a host's direct convolution, whose vectors run over the filters."""
    if op.spread:
        return pixels * op.format.k * op.spread.taps * _whole(op.output_channels)
    if op.groups == op.channels > 1:
        return pixels * (op.format.k + _DEPTHWISE_SETUP) * _whole(op.filters)
    return pixels * op.format.k * _whole(op.filters // op.groups) * op.groups


def _bytes_moved(op: Conv, pixels: int) -> int:
    """The inputs that a window touches, the output and the filter, each moved once."""
    inputs = math.prod(map(min, op.window.strides, op.window.size)) * op.channels
    return 4 * (pixels * inputs + _outputs(op, pixels) * (1 + op.residual)) + op.format.nbytes


def _outputs(op: Conv, pixels: int) -> int:
    """The values that come of so many windows."""
    return pixels * op.output_channels * math.prod(op.spread.window.strides if op.spread else ())


def _summing(op: Conv, pixels: int) -> int:
    """The multiply-adds that a transposed layer's sums are worth. A vector holds one group."""
    is_depthwise = op.groups == op.channels == op.output_channels
    width = op.output_channels // (1 if is_depthwise else op.groups)
    vectors = op.filters // width * math.ceil(width / _REFERENCE_LANES)
    return pixels * (_SUMMING_A_VECTOR * vectors + _SUMMING_A_VALUE * op.filters)


def _whole(count: int) -> int:
    """Rounded up to whole vectors."""
    return math.ceil(count / _REFERENCE_LANES) * _REFERENCE_LANES
