"""Every matrix product of a model: packable, left alone, or packed before."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from annc_opt.formats.tensorflow.analysis import tagged_op
from annc_opt.formats.tensorflow.constants import Constant, Source, sources_of
from annc_opt.formats.tensorflow.contraction import Contraction, Refusal, contraction, is_product
from annc_opt.formats.tensorflow.epilogue import Epilogue, Fuser, is_computed, scaled_weight
from annc_opt.formats.tensorflow.graph import Frame, Node, Role
from annc_opt.products import Finding, Product, Skip, Tagged


@dataclass(frozen=True)
class Match:
    """A packable product in one frame."""

    frame: Frame
    product: Contraction
    epilogue: Epilogue

    @cached_property
    def weight(self) -> Constant:
        return scaled_weight(self.product, self.epilogue.scale)

    @property
    def source(self) -> Source:
        return main_source(self.product.weight)

    @property
    def folded_bias(self) -> Constant | None:
        return None if self.epilogue.bias else self.epilogue.shift


def main_source(constant: Constant) -> Source:
    """The one that a new tensor is named after and stored like: a variable, if there is one."""
    return max(constant.sources, key=lambda source: (source.slot is not None, source.nbytes))


def find(frames: Sequence[Frame]) -> tuple[list[Finding], dict[str, list[Match]]]:
    """The findings, and the places of each packable product by its name."""
    sites = list(_sites(frames, ()))
    if shared := _scaled_in_several_ways([match for *_, match in sites if match]):
        sites = list(_sites(frames, shared))

    # A function that is called twice, or a graph under two sets of tags, gives one finding.
    groups: dict[tuple[str, Finding], list[tuple[Finding, Match | None]]] = defaultdict(list)
    for frame, finding, match in sites:
        alike = finding if isinstance(finding, Skip) else replace(finding, weights=())
        function = frame.function.signature.name if frame.function else ""
        groups[function, alike].append((finding, match))

    findings, matches = [], {}
    taken: Counter[str] = Counter()
    for (_, finding), members in groups.items():
        taken[finding.name] += 1
        name = finding.name + (f"#{taken[finding.name]}" if taken[finding.name] > 1 else "")
        finding = replace(finding, name=name)
        if not isinstance(finding, Skip):
            weights = (w for each, _ in members if not isinstance(each, Skip) for w in each.weights)
            finding = replace(finding, weights=tuple(dict.fromkeys(weights)))
        if isinstance(finding, Product):
            matches[name] = [match for _, match in members if match]
            finding = replace(finding, largest_magnitude=_Largest(matches[name]))
        findings.append(finding)
    return findings, matches


@dataclass
class _Largest:
    matches: Sequence[Match]

    def __call__(self) -> float:
        """Of the finite values."""
        largest = 0.0
        for weight in dict.fromkeys(match.weight for match in self.matches):
            magnitudes = np.abs(weight.evaluate())
            largest = max(largest, float(magnitudes.max(initial=0, where=np.isfinite(magnitudes))))
        return largest


def _sites(
    frames: Sequence[Frame], unscaled: Collection[Source]
) -> Iterator[tuple[Frame, Finding, Match | None]]:
    for frame in frames:
        fuser = Fuser(frame)
        for node in frame.nodes:
            if node.role is not Role.SERVING:
                continue
            if op := tagged_op(node):
                weights = tuple(source.name for source in sources_of(node.inputs[1].operand))
                yield frame, Tagged(node.name, weights, op), None
            elif is_product(node):
                try:
                    product = _contraction(frame, node)
                except Refusal as refusal:
                    yield frame, Skip(node.name, str(refusal)), None
                    continue
                fold_scales = main_source(product.weight) not in unscaled
                match = Match(frame, product, fuser.epilogue(node, product, fold_scales))
                yield frame, _describe(node, match), match


def _contraction(frame: Frame, node: Node) -> Contraction:
    try:
        return contraction(frame, node)
    except ValueError as error:
        raise Refusal("its weight is computed in too many steps") from error


def _scaled_in_several_ways(matches: Sequence[Match]) -> set[Source]:
    """Folding would store these weights once for each scale."""
    scales = defaultdict(set)
    for match in matches:
        scales[match.product.weight].add(match.epilogue.scale)
    return {main_source(weight) for weight, found in scales.items() if len(found) > 1}


def _describe(node: Node, match: Match) -> Product:
    folded, rounds = _folding(match)
    return Product(
        name=node.name,
        weights=(match.source.name,),
        is_left=match.product.is_left,
        shape=match.weight.shape,
        largest_magnitude=_Largest([match]),
        bias=match.epilogue.has_bias,
        residual=match.epilogue.residual is not None,
        activation=match.epilogue.activation,
        folded=folded,
        folding_rounds=rounds,
    )


def _folding(match: Match) -> tuple[tuple[str, ...], bool]:
    """What is folded, and whether that rounds."""
    weight, scale, bias = match.product.weight, match.epilogue.scale, match.folded_bias
    folded = {}
    if any(step.op == "Cast" and not widens(step) for step in weight.steps()):
        folded["cast"] = True
    if is_computed(weight):
        folded["arithmetic on the weight"] = True
    if scale:
        is_norm = bias and any(step.op in ("Rsqrt", "Sqrt") for step in scale.steps())
        is_exact = np.isin(np.abs(np.frexp(scale.evaluate())[0]), (0, 0.5)).all()
        folded["batch normalization" if is_norm else "constant scale"] = not is_exact
    if bias and any(step.op in ("AddV2", "Sub") for step in bias.steps()):
        folded["batch normalization" if "batch normalization" in folded else "constant offset"] = (
            True
        )
    return tuple(folded), any(folded.values())


def widens(cast: Constant) -> bool:
    return cast.dtype.itemsize > cast.inputs[0].dtype.itemsize
