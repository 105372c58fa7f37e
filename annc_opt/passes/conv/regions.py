"""Runs of convolutions, with what lies between them, are taken channels-last as a whole.

before:  conv(concat(pool(conv(x)), ...))               every image (N, C, H, W)
after:   call(concat(pool(call(x)), ...))               every inner image (N, H, W, C)

ONNX Runtime converts from a blocked layout of its own around any op of ours, so single layers would
not pay. A convolution at the edge reads or writes channels-first itself; other edges transpose.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from annc_opt.ir import Graph, Node, Replacement, Term, Value
from annc_opt.ir.symbolic.inference import Inference
from annc_opt.ir.walks import reached
from annc_opt.passes.context import Context
from annc_opt.passes.conv import channels_last, joins
from annc_opt.passes.conv.channels_last.edges import entering
from annc_opt.passes.conv.channels_last.step import RegionOp, RegionRole, to_first, transposed
from annc_opt.passes.conv.layer import Layer

Member = Layer | RegionOp


@dataclass(frozen=True)
class Region:
    members: Sequence[Member]  # each after those whose results it reads
    rank: int
    shapes: Inference

    @cached_property
    def layers(self) -> list[Layer]:
        return [member for member in self.members if isinstance(member, Layer)]

    @cached_property
    def nodes(self) -> list[Node]:
        return [node for member in self.members for node in member.nodes]

    @cached_property
    def inner(self) -> set[Value]:
        """The images that are made channels-last."""
        read = {value for member in self.members for value in _inputs(member)}
        made = {value for member in self.members for value in _images(member)}
        last = (each for each in self.layers if each.result not in read)
        # A layer that nothing here reads writes channels-first, unless its residual is not.
        return made - {each.result for each in last if each.residual not in made}

    @cached_property
    def entries(self) -> dict[Value, Term]:
        """The images from outside that are needed channels-last, and that form of each."""
        needed = [v for each in self.members if isinstance(each, RegionOp) for v in each.inputs]
        needed += [e.residual for e in self.layers if e.residual and e.result in self.inner]
        found = {value: entering(value, self.rank) for value in needed if value not in self.inner}
        for layer in self.layers:
            if layer.x not in self.inner and isinstance(
                free := entering(layer.x, self.rank), Value
            ):
                found[layer.x] = free
        return found

    @cached_property
    def exits(self) -> list[Value]:
        """The inner images that something outside reads."""
        nodes = set(self.nodes)
        made = (value for member in self.members for value in _images(member))
        return [
            value
            for value in made
            if value in self.inner and (value.is_output or not nodes.issuperset(value.readers))
        ]

    @cached_property
    def unjoined(self) -> dict[Value, tuple[tuple[Value, int], ...]]:
        """The joined images that are never made, each with its parts."""
        readers, exits = defaultdict(list), set(self.exits)
        for member in self.members:
            for value in _inputs(member):
                readers[value].append(member)
        steps = {e.outputs[0]: e for e in self.members if isinstance(e, RegionOp)}
        return {
            value: parts
            for value, step in steps.items()
            if value not in exits and (parts := joins.parts(step, readers[value], self.shapes))
        }

    def placed(self, layer: Layer) -> Layer:
        """The layer with the layouts that it reads and writes in this region."""
        return replace(
            layer,
            parts=self.unjoined.get(layer.x, ()),
            reads_channels_first=layer.x not in self.inner and layer.x not in self.entries,
            writes_channels_first=layer.result not in self.inner,
        )

    def replacement(self) -> Replacement:
        last, results, products = dict(self.entries), dict[Value, Term](), []
        for member in self.members:
            if isinstance(member, RegionOp):
                terms = member.build(*(last[value] for value in member.inputs))
                given = last if _images(member) else results
                given.update(zip(member.outputs, terms, strict=True))
                continue
            layer = self.placed(member)
            products.append(layer.describe())
            x = [last[part] for part, _ in layer.parts] or [last.get(layer.x, layer.x)]
            if layer.writes_channels_first:
                results[layer.result] = layer.call(products[-1], x, layer.residual)
            else:
                residual = layer.residual and last[layer.residual]
                last[layer.result] = layer.call(products[-1], x, residual)
        # Not only the exits: another expression may look through a node of ours at its operand.
        for value in (each for each in last if each in self.inner):
            if value.readers or value.is_output:
                results[value] = transposed(last[value], to_first(self.rank))
        return Replacement(self.nodes, results, products)


def find(
    graph: Graph, layers: Sequence[Layer], context: Context, shapes: Inference
) -> Iterator[Region]:
    """The connected sets of these layers of one graph, and of the ops that can join them."""
    members = _useful(_grown(graph, layers, context))
    makers = _makers(members)
    neighbours = defaultdict(list)
    for at, member in enumerate(members):
        for maker in (makers[value] for value in _inputs(member) if value in makers):
            neighbours[at].append(maker)
            neighbours[maker].append(at)
    seen: set[int] = set()
    for at, member in enumerate(members):
        if at not in seen and isinstance(member, Layer):
            seen.update(connected := reached([at], neighbours.__getitem__))
            yield Region([members[each] for each in sorted(connected)], member.rank, shapes)


def _grown(graph: Graph, layers: Sequence[Layer], context: Context) -> list[Member]:
    """The layers, and every op that reads one's result, directly or not, and can follow it."""
    endings = {layer.result.producer: layer for layer in layers}
    members: list[Member] = []
    ranks: dict[Value, int] = {}
    for node in graph.nodes:
        if layer := endings.get(node):
            members.append(layer)
            ranks[layer.result] = layer.rank
        elif context.is_free(node) and (step := channels_last.match(node, ranks)):
            members.append(step)
            rank = next(ranks[value] for value in node.inputs if value in ranks)
            ranks.update(dict.fromkeys(_images(step), rank))
    return members


def _useful(members: Sequence[Member]) -> list[Member]:
    """Without the ops that lead to no kernel of ours: the host may as well keep those."""
    makers = _makers(members)
    roles = [RegionRole.WINDOW if isinstance(each, Layer) else each.role for each in members]

    def sources(at: int) -> list[int]:
        return [makers[value] for value in _inputs(members[at]) if value in makers]

    ends = (at for at, role in enumerate(roles) if role in (RegionRole.WINDOW, RegionRole.EXIT))
    kept = set(reached(ends, sources))
    # A shape is asked of whatever is channels-last anyway, and is no reason to keep anything.
    kept |= {
        at for at, role in enumerate(roles) if role is RegionRole.QUERY and {*sources(at)} <= kept
    }
    return [members[at] for at in sorted(kept)]


def _makers(members: Sequence[Member]) -> Mapping[Value, int]:
    return {value: at for at, member in enumerate(members) for value in _images(member)}


def _inputs(member: Member) -> Sequence[Value]:
    if isinstance(member, RegionOp):
        return member.inputs
    return [member.x, member.residual] if member.residual else [member.x]


def _images(member: Member) -> Sequence[Value]:
    """The results that it can give channels-last."""
    if isinstance(member, Layer):
        return [member.result]
    return () if member.role in (RegionRole.EXIT, RegionRole.QUERY) else member.outputs
