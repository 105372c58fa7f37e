"""How each layer's filter is stored in a lossy precision, or why the layer stays float32.

Winograd's forms in int8 are the fastest, but they round more, and errors add up over a network. So
a model has a budget for that. Beyond it, layers take a form that rounds less, or int16.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from annc_opt import cost
from annc_opt.ir import Constant, Graph, Shape, Value, ops
from annc_opt.passes.context import Context
from annc_opt.passes.conv import exposure, payoff
from annc_opt.passes.conv.layer import Layer
from kpgemm.shared.format import PRECISIONS, Format
from kpgemm.shared.forms import FORMS
from kpgemm.shared.ops.conv import Conv

# The variance that a form adds to the error in int8, as a multiple of the direct form's.
_EXTRA_VARIANCE = {"winograd2-strided": 0.7, "winograd2": 1.8, "winograd4-1d": 4, "winograd4": 24}
# On photographs, this much at the outputs is an error of about 4e-2.
_BUDGET = 200
# A form that rounds more, or whose filter is larger, must beat the one before it by this factor.
_WORTHWHILE = 1.05
_EVICTING = 2  # further reads of a filter, for pushing others out of the cache
_MOST_RAW_CHANNELS = 4
_MOST_DECIDING = 0.25  # of the convolutions' time
_DECIDING = "the model rounds its results to whole numbers, which any error could change"


class _Option(NamedTuple):
    stored: Format
    seconds: float
    variance: float = 0


@dataclass
class _Filter:
    """Layers that share a filter store it once, and so in one form."""

    layers: list[Layer]
    exposure: float = 0
    is_fragile: bool = False  # so that no form of int8 fits the budget

    def options(self, precision: str) -> Iterator[_Option]:
        """From the most exact to the least. One that the runtime refuses takes forever."""
        plain = replace(self.layers[0].op, precision=precision)
        has_forms = plain.format.is_integer and not plain.is_product
        for form in (None, *FORMS) if has_forms else (None,):
            stored = replace(plain, form=form).format
            seconds = sum(_seconds(e.op.stored_as(stored), e.sides) for e in self.layers)
            variance = _EXTRA_VARIANCE.get(form or "", 0) * self.exposure
            variance += 2 * _BUDGET * self.is_fragile
            yield _Option(stored, seconds, variance if precision == "int8" else 0)

    def fastest(self, precision: str, must_gain: bool) -> _Option:
        """It is float32 if the precision would be slower."""
        (exact,) = self.options("f32")
        best, *others = self.options(precision)
        for option in others:
            best = option if option.seconds * _WORTHWHILE < best.seconds else best
        if self.layers[0].op.is_product and not best.stored.is_integer:
            return best  # as for any product
        if best.stored.element == "float32":
            return exact  # f32-fast is for products alone
        if self.layers[0].is_depthwise:
            return exact
        return exact if payoff.loses(exact.seconds, best.seconds, must_gain) else best


def choose(layers: Sequence[Layer], context: Context) -> list[Layer]:
    """The layers with their `lossy` formats. `auto` measures errors, and so needs no estimates."""
    filters = _filters(layers, context)
    must_gain = context.has_every_pass
    chosen = {mode: [each.fastest(mode, must_gain) for each in filters] for mode in PRECISIONS[1:]}
    exact = set[Value]()
    if not context.measures_errors:
        _keep_to_budget(filters, chosen["int8"])
        exact = _deciding(layers)
    lossy = {
        layer.result: {
            mode: _DECIDING if layer.result in exact else _outcome(layer, mode, each[at].stored)
            for mode, each in chosen.items()
        }
        for at, own in enumerate(filters)
        for layer in own.layers
    }
    return [replace(layer, lossy=lossy[layer.result]) for layer in layers]


def _filters(layers: Sequence[Layer], context: Context) -> list[_Filter]:
    # Reading the weights takes time, so an estimate for another precision does without.
    is_smooth = context.precision != "int8" or exposure.are_smooth(layers)
    reach = {graph: exposure.exposures(graph, is_smooth) for graph in _graphs(layers)}
    is_separable = any(layer.is_depthwise for layer in layers)
    filters: dict[tuple[Constant, Shape, int, int], _Filter] = defaultdict(lambda: _Filter([]))
    for layer in layers:
        own = filters[layer.weight, layer.window.size, layer.groups, layer.op.filters]
        own.layers.append(layer)
        own.exposure += reach[layer.result.graph][layer.result]
        own.is_fragile |= _reads_raw_signal(layer) or (is_separable and _is_bottleneck(layer))
    return list(filters.values())


def _graphs(layers: Sequence[Layer]) -> set[Graph]:
    return {layer.result.graph for layer in layers}


def _deciding(layers: Sequence[Layer]) -> set[Value]:
    """The results that lead to whole numbers, if their layers are a small part of the work.

    The least error there can change a length, and with it every later value.
    """
    rounded = set[Value]().union(*map(exposure.rounded_later, _graphs(layers)))
    seconds = {layer.result: _seconds(layer.op, layer.sides) for layer in layers}
    part = sum(seconds[value] for value in seconds.keys() & rounded)
    return rounded if part <= _MOST_DECIDING * sum(seconds.values()) else set()


def _reads_raw_signal(layer: Layer) -> bool:
    """Whether it turns pixels or samples into features for later layers.

    Such input is mostly its local mean, so int8 rounds away the detail that the filters look for.
    In ViT, this one layer would triple the error of the whole model.
    """
    return layer.channels <= _MOST_RAW_CHANNELS and bool(layer.result.readers)


def _is_bottleneck(layer: Layer) -> bool:
    """Whether it narrows the image with no activation, and no skip connection around it.

    In MobileNet and EfficientNet, these few layers would cause most of int8's error: their inputs
    have a large mean, which the bias cancels but the rounding of the weights does not.
    """
    # A clip on both sides of zero is what is left of a quantized model's rounding.
    is_rounded = layer.activation == "clip" and layer.bounds[0] < 0
    is_added = is_rounded and (add := layer.result.sole_reader) and add.is_a(ops.Add)
    is_linear = is_rounded or not layer.activation
    is_bare = is_linear and not (layer.residual or is_added) and layer.result.readers
    return bool(is_bare and layer.op.is_product and layer.op.filters < layer.channels)


def _keep_to_budget(filters: Sequence[_Filter], chosen: list[_Option]) -> None:
    """Change one filter at a time: that which loses the least time for the error that it saves."""
    others = [
        [option for mode in ("int8", "int16", "f32") for option in each.options(mode)]
        for each in filters
    ]

    def cheapest_change(at: int) -> tuple[float, int, int]:
        now = chosen[at]
        return min(
            ((option.seconds - now.seconds) / (now.variance - option.variance), at, index)
            for index, option in enumerate(others[at])
            if option.variance < now.variance
        )

    changes = {at: cheapest_change(at) for at, option in enumerate(chosen) if option.variance}
    while sum(option.variance for option in chosen) > _BUDGET:
        _, at, index = changes.pop(min(changes.values())[1])
        chosen[at] = others[at][index]
        if chosen[at].variance:
            changes[at] = cheapest_change(at)


def _outcome(layer: Layer, precision: str, stored: Format) -> Format | str:
    if stored.precision != "f32":
        return stored
    if layer.is_depthwise:
        return "a depthwise layer waits for memory, and not for arithmetic"
    return f"it would be no faster in {precision}, by an estimate from the shapes"


@functools.lru_cache(maxsize=4096)
def _seconds(op: Conv, sides: Shape) -> float:
    if (seconds := cost.REFERENCE.convolution(op, sides)) == math.inf:
        return seconds
    return seconds + cost.REFERENCE.seconds(0, _EVICTING * op.format.nbytes)
