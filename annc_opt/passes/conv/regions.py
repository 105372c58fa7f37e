"""Runs of convolutions, with what lies between them, are taken channels-last as a whole.

before:  conv(concat(pool(conv(x)), ...))               every image (N, C, H, W)
after:   call(concat(pool(call(x)), ...))               every inner image (N, H, W, C)

ONNX Runtime converts from a blocked layout of its own around any op of ours, so single layers would
not pay. A convolution at the edge reads or writes channels-first itself; other edges transpose.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from annc_opt.ir import Graph, Node, Replacement, Term, Value
from annc_opt.ir.walks import reached
from annc_opt.passes.conv import channels_last, joins
from annc_opt.passes.conv.channels_last import elementwise
from annc_opt.passes.conv.channels_last.edges import entering
from annc_opt.passes.conv.channels_last.step import (
    Images,
    RegionOp,
    RegionRole,
    to_first,
    transposed,
)
from annc_opt.passes.conv.layer import Layer
from annc_opt.passes.conv.merging import Merged
from annc_opt.passes.guesses import Guesses

Member = Layer | RegionOp


@dataclass(frozen=True)
class Region:
    members: Sequence[Member]  # each after those whose results it reads
    rank: int  # of its first layer's images
    images: Images
    sizes: Guesses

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
        found = {}
        for member in self.members:
            rank = _input_rank(member, self.images)
            for value in (each for each in _inputs(member) if each not in self.inner):
                term = entering(value, rank)
                if _needs_last(member, value, self.inner) or isinstance(term, Value):
                    found[value] = term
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
    def turned(self) -> list[Value]:
        """The images whose transposes the layers have taken in."""
        read = [layer.x for layer in self.layers if layer.x_is_last]
        return read + [layer.result for layer in self.layers if layer.result_is_last]

    @cached_property
    def unjoined(self) -> dict[Value, tuple[tuple[Value, int], ...]]:
        """The joined images that are never made, each with its parts."""
        return {
            value: parts
            for value, step in self._private.items()
            if (parts := joins.parts(step, self._readers[value], self.images))
        }

    @cached_property
    def merged(self) -> Merged:
        def is_private(value: Value) -> bool:
            readers = self._readers[value]
            return value in self._private and not any(isinstance(e, Layer) for e in readers)

        steps = [each for each in self.members if isinstance(each, RegionOp)]
        return Merged(steps, is_private, self._size)

    @cached_property
    def _readers(self) -> Mapping[Value, list[Member]]:
        readers = defaultdict(list)
        for member in self.members:
            for value in _inputs(member):
                readers[value].append(member)
        return readers

    @cached_property
    def _private(self) -> dict[Value, RegionOp]:
        """The results of ops that are only needed channels-last."""
        needed = {*self.exits, *(value for each in self.members for value in _as_they_are(each))}
        steps = (each for each in self.members if isinstance(each, RegionOp))
        return {step.outputs[0]: step for step in steps if step.outputs[0] not in needed}

    def _size(self, value: Value) -> int:
        return self.sizes.image(value, self.images.ranks[value]).size

    def placed(self, layer: Layer) -> Layer:
        """The layer with the layouts that it reads and writes in this region."""
        reads_last = layer.x_is_last or layer.x in self.inner or layer.x in self.entries
        return replace(
            layer,
            parts=() if layer.x_is_last else self.unjoined.get(layer.x, ()),
            reads_channels_first=not reads_last,
            writes_channels_first=not layer.result_is_last and layer.result not in self.inner,
        )

    def replacement(self) -> Replacement:
        last, results, products = dict(self.entries), dict[Value, Term](), []
        for member in self.members:
            if isinstance(member, Layer):
                layer = self.placed(member)
                products.append(layer.describe())
                x = layer.x if layer.x_is_last else last.get(layer.x, layer.x)
                parts = [last[part] for part, _ in layer.parts] or [x]
                if layer.result in self.inner:
                    residual = layer.residual and last[layer.residual]
                    last[layer.result] = layer.call(products[-1], parts, residual)
                else:
                    results[layer.result] = layer.call(products[-1], parts, layer.residual)
            else:
                (last if _images(member) else results).update(self.merged.terms(member, last))
        # Not only the exits: another expression may look through a node of ours at its operand.
        for value in (each for each in last if each in self.inner):
            if value.readers or value.is_output:
                results[value] = transposed(last[value], to_first(self.images.ranks[value]))
        return Replacement(self.nodes, results, products)


def find(graph: Graph, layers: Sequence[Layer], images: Images, sizes: Guesses) -> Iterator[Region]:
    """The connected sets of these layers of one graph, and of the ops that can join them."""
    members = _useful(_grown(graph, layers, images)) if layers else []
    makers = _makers(members)
    neighbours = defaultdict(list)
    first_users: dict[Value, int] = {}
    for at, member in enumerate(members):
        near = [makers[value] for value in _inputs(member) if value in makers]
        near += [first_users.setdefault(value, at) for value in _as_they_are(member)]
        for other in near:
            neighbours[at].append(other)
            neighbours[other].append(at)
    seen: set[int] = set()
    for at, member in enumerate(members):
        if at not in seen and isinstance(member, Layer):
            seen.update(connected := reached([at], neighbours.__getitem__))
            yield Region([members[each] for each in sorted(connected)], member.rank, images, sizes)


def _grown(graph: Graph, layers: Sequence[Layer], images: Images) -> list[Member]:
    """The layers, and every op that reads a channels-last image or can make one."""
    endings = {layer.result.producer: layer for layer in layers}
    members: list[Member] = []

    def add(member: Member) -> None:
        members.append(member)
        images.context.claim(member.nodes)
        rank = member.rank or _input_rank(member, images)
        images.ranks.update(dict.fromkeys(_images(member), rank))

    for node in graph.nodes:
        member: Member | None = endings.get(node)
        if member is None and images.are_free(node):
            member = channels_last.match(node, images)
        while member:
            add(member)
            made = _images(member)
            member = elementwise.activation(made[0], images) if made else None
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
    read = {source for at in kept for source in sources(at)}
    last = read | {at for at in kept if isinstance(members[at], RegionOp)}
    kept |= {
        at for at, role in enumerate(roles) if role is RegionRole.QUERY and {*sources(at)} <= last
    }
    return [members[at] for at in sorted(kept)]


def _makers(members: Sequence[Member]) -> Mapping[Value, int]:
    return {value: at for at, member in enumerate(members) for value in _images(member)}


def _inputs(member: Member) -> Sequence[Value]:
    """The channels-first images that it can take channels-last."""
    if isinstance(member, RegionOp):
        return member.inputs
    residual = [member.residual] if member.residual and not member.result_is_last else []
    return residual if member.x_is_last else [member.x, *residual]


def _images(member: Member) -> Sequence[Value]:
    """The channels-first results that it can give channels-last."""
    if isinstance(member, Layer):
        return [] if member.result_is_last else [member.result]
    return () if member.role in (RegionRole.EXIT, RegionRole.QUERY) else member.outputs


def _as_they_are(member: Member) -> Sequence[Value]:
    """What it reads or gives in the graph's own order of axes, beside a transpose."""
    if isinstance(member, Layer):
        ends = [member.result, member.residual] * member.result_is_last
        return list(filter(None, [member.x] * member.x_is_last + ends))
    if member.role is RegionRole.ENTRY:
        return member.nodes[0].operands
    return member.outputs if member.role is RegionRole.EXIT else ()


def _input_rank(member: Member, images: Images) -> int:
    if isinstance(member, Layer):
        return member.rank
    return next((images.ranks[value] for value in member.inputs if value in images), 0)


def _needs_last(member: Member, value: Value, inner: Container[Value]) -> bool:
    """A layer can read x in either layout, and takes its residual in that of its result."""
    return isinstance(member, RegionOp) or (value is member.residual and member.result in inner)
