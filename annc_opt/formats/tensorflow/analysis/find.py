"""Every matrix product of a model: packable, left alone, or packed before."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from annc_opt.formats.tensorflow.analysis.constants import Constant, Source, sources_of
from annc_opt.formats.tensorflow.analysis.contraction import (
    Contraction,
    Refusal,
    contraction,
    is_product,
)
from annc_opt.formats.tensorflow.analysis.dataflow import tagged_op
from annc_opt.formats.tensorflow.analysis.fusion import Fuser, Fusion
from annc_opt.formats.tensorflow.analysis.graph import Frame, Node, Role
from annc_opt.products import Finding, Product, Skip, Tagged


@dataclass(frozen=True)
class Match:
    """A packable product in one frame."""

    frame: Frame
    node: Node
    product: Contraction
    fusion: Fusion

    @property
    def source(self) -> Source:
        return main_source(self.product.weight)


class Found(NamedTuple):
    """One finding, though its function be called twice or its graph have two sets of tags."""

    finding: Finding
    site: tuple[str, str]  # the names of the function, if any, and of the node
    matches: list[Match]


def main_source(constant: Constant) -> Source:
    """The one that a new tensor is named after and stored like: a variable, if there is one."""
    return max(constant.sources, key=lambda source: (source.slot is not None, source.nbytes))


def find(frames: Sequence[Frame]) -> list[Found]:
    places = list(_places(frames, ()))
    if shared := _scaled_in_several_ways([match for each in places for match in each.matches]):
        places = list(_places(frames, shared))

    groups = defaultdict(list)
    for place in places:
        alike = (
            place.finding if isinstance(place.finding, Skip) else replace(place.finding, weights=())
        )
        groups[place.site, alike].append(place)
    taken: Counter[str] = Counter()
    found = []
    for group in groups.values():
        name = group[0].finding.name
        taken[name] += 1
        found.append(_merged(group, f"{name}#{taken[name]}" if taken[name] > 1 else name))
    return found


def _merged(group: Sequence[Found], name: str) -> Found:
    finding = replace(group[0].finding, name=name)
    matches = [match for each in group for match in each.matches]
    if not isinstance(finding, Skip):
        weights = (w for each, _, _ in group if not isinstance(each, Skip) for w in each.weights)
        finding = replace(finding, weights=tuple(dict.fromkeys(weights)))
    if isinstance(finding, Product):
        finding = replace(finding, largest_magnitude=partial(_largest_finite, matches))
    return Found(finding, group[0].site, matches)


def _largest_finite(matches: Sequence[Match]) -> float:
    magnitudes = (np.abs(w.evaluate()) for w in {match.fusion.weight for match in matches})
    return max(float(each.max(initial=0, where=np.isfinite(each))) for each in magnitudes)


def _places(frames: Sequence[Frame], unscaled: Collection[Source]) -> Iterator[Found]:
    for frame in frames:
        fuser = Fuser(frame)
        for node in frame.nodes:
            site = frame.name, node.name
            if node.role is not Role.SERVING:
                continue
            if op := tagged_op(node):
                weights = tuple(source.name for source in sources_of(node.inputs[1].operand))
                yield Found(Tagged(node.name, weights, op), site, [])
            elif is_product(node):
                try:
                    product = contraction(frame, node)
                except Refusal as refusal:
                    yield Found(Skip(node.name, str(refusal)), site, [])
                    continue
                fold_scales = main_source(product.weight) not in unscaled
                match = Match(frame, node, product, fuser.fuse(node, product, fold_scales))
                yield Found(_describe(match), site, [match])


def _scaled_in_several_ways(matches: Sequence[Match]) -> set[Source]:
    """Folding would store these weights once for each scale."""
    forms = defaultdict(set)
    for match in matches:
        forms[match.product.weight].add(match.fusion.weight)
    return {main_source(weight) for weight, found in forms.items() if len(found) > 1}


def _describe(match: Match) -> Product:
    fusion, folds = match.fusion, list(_folds(match))
    return Product(
        name=match.node.name,
        weights=(match.source.name,),
        is_left=match.product.is_left,
        shape=fusion.weight.shape,
        largest_magnitude=partial(_largest_finite, [match]),
        bias=fusion.has_bias,
        residual=fusion.residual is not None,
        activation=fusion.activation,
        folded=tuple(dict.fromkeys(what for what, _ in folds)),
        folding_rounds=any(rounds for _, rounds in folds),
    )


def _folds(match: Match) -> Iterator[tuple[str, bool]]:
    """Each thing that is folded, and whether that rounds."""
    weight, fusion = match.product.weight, match.fusion
    if any(step.op == "Cast" and not step.is_exact_cast for step in weight.steps()):
        yield "cast", True
    if weight.is_computed:
        yield "arithmetic on the weight", True
    normalizes = False
    for scale, shift in fusion.before, fusion.after:
        if scale and shift and any(step.op in ("Rsqrt", "Sqrt") for step in scale.steps()):
            normalizes = True
            yield "batch normalization", True
        elif scale:
            fractions, _ = np.frexp(scale.evaluate())
            yield "constant scale", not np.isin(np.abs(fractions), (0, 0.5)).all()
    steps = fusion.folded_bias.steps() if fusion.folded_bias and not normalizes else ()
    if any(step.op in ("AddV2", "Sub", "MatMul") for step in steps):
        yield "constant offset", True
