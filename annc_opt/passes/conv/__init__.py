"""layout_conv: a convolution with a constant filter becomes a tagged call on a packed filter."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

from annc_opt.findings import Skip
from annc_opt.ir import Constant, Graph, Node, Replacement, View, ops
from annc_opt.ir.constant import Source
from annc_opt.ir.symbolic.inference import Inference
from annc_opt.passes.context import Context, Refusal
from annc_opt.passes.conv import (
    dilation,
    formulas,
    neighbours,
    one_dimension,
    padding,
    payoff,
    precisions,
    regions,
    transposed,
    transposes,
)
from annc_opt.passes.conv.channels_last.step import Images
from annc_opt.passes.conv.convolution import recognize
from annc_opt.passes.conv.layer import KIND, Layer
from annc_opt.passes.guesses import Guesses
from annc_opt.passes.matmul import epilogue


def find(view: View, context: Context) -> Iterator[Replacement | Skip]:
    plain, shapes = [], Inference(view)
    for node in view.nodes:
        if node.is_a(ops.Convolution) and not context.is_claimed(node):
            try:
                plain.append(_layer(node, view, context, shapes))
            except Refusal as refusal:
                yield Skip(node.name, str(refusal), KIND, node.site)

    layers = _extended(plain, view, context.fork(), ())
    # Folding would store such a filter once for each scale.
    forms: dict[Constant, set[Constant]] = defaultdict(set)
    for before, after in zip(plain, layers, strict=True):
        forms[before.weight].add(after.weight)
    if shared := {weight.main_source for weight, folded in forms.items() if len(folded) > 1}:
        layers = _extended(plain, view, context.fork(), shared)

    taken = context.fork()
    by_graph: dict[Graph, list[Layer]] = defaultdict(list)
    sizes = Guesses(view, payoff.usual_size)
    sizes.channels_last.update(each.x for each in layers if each.x_is_last)
    sizes.channels_last.update(each.result for each in layers if each.result_is_last)
    layers = [_with_sides(layer, sizes) for layer in layers]
    for layer in precisions.choose(layers, context):
        taken.claim(layer.nodes)
        by_graph[layer.result.graph].append(layer)
    for graph, own in by_graph.items():
        yield from _replace(graph, own, Images(view, taken.fork(), shapes), sizes)


def _layer(node: Node, view: View, context: Context, shapes: Inference) -> Layer:
    """The convolution, with the ops around it that are only its spelling."""
    is_transposed = node.is_a(ops.TransposedConvolution)
    layer = transposed.recognize(node, view, shapes) if is_transposed else recognize(node, view)
    if reason := context.excluded(layer.name, *layer.weights):
        raise Refusal(reason)
    if isinstance(layer, transposed.TransposedLayer):
        return transposed.unwrap(layer, context)
    layer = one_dimension.unwrap(layer, context)
    return padding.fold(dilation.unwrap(layer, context, shapes), context)


def _extended(
    plain: list[Layer], view: View, context: Context, unscaled: Collection[Source]
) -> list[Layer]:
    layers = []
    for layer in plain:
        is_shared = layer.weight.main_source in unscaled
        fold_scales = not is_shared and layer.takes_scales(context.precision)
        fused = epilogue.extend(layer, view, context, fold_scales, is_image=True)
        if turned := transposes.after(fused, context):
            further = epilogue.extend(turned, view, context, fold_scales, is_image=True)
            fused = fused if further.result is turned.result else further
        if fused.activation == "leaky-relu":
            fused = replace(fused, slope=fused.nodes[-1].expect(ops.LeakyRelu).slope)
        fused = fused if fused.activation else _with_clip(fused, context)
        context.claim(fused.nodes)
        layers.append(fused)
    return layers


def _with_clip(layer: Layer, context: Context) -> Layer:
    """A model that was quantized has one after nearly every layer."""
    node = layer.result.sole_reader
    if not (node and node.result and context.is_free(node) and (ends := formulas.bounds_of(node))):
        return layer
    nodes = (*layer.nodes, node)
    return replace(layer, activation="clip", bounds=ends, nodes=nodes, result=node.result)


def _with_sides(layer: Layer, sizes: Guesses) -> Layer:
    image = layer.x if layer.op.spread else layer.result
    return replace(layer, sides=sizes.image(image, layer.rank).sides)


def _replace(
    graph: Graph, layers: list[Layer], images: Images, sizes: Guesses
) -> Iterator[Replacement | Skip]:
    context, taken = images.context, []
    for layer in (each for each in layers if not each.is_channels_first):
        if reason := payoff.against_layer(layer, sizes, context):
            yield _skip(layer, reason)
        else:
            product = layer.describe()
            call = layer.call(product, [layer.x], layer.residual)
            taken.append(layer)
            yield Replacement(layer.nodes, {layer.result: call}, (product,))
    yield from neighbours.find(graph, taken, images, sizes)
    channels_first = [each for each in layers if each.is_channels_first]
    for region in regions.find(graph, channels_first, images, sizes):
        if reason := payoff.against_region(region, sizes, context):
            yield from (_skip(layer, reason) for layer in region.layers)
        else:
            yield region.replacement()


def _skip(layer: Layer, reason: str) -> Skip:
    node = next(node for node in layer.nodes if node.is_a(ops.Convolution))
    return Skip(layer.name, reason, KIND, node.site, layer.op)
