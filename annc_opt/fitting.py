"""Rewrites and writes a model within its size limit.

Where even the compact form does not fit, the products with the smallest weights are left alone. The
model remembers how large those were, or a second run would spend a new allowance on them.
"""

from __future__ import annotations

import math
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from annc_opt import plan, sizes
from annc_opt.formats import Source
from annc_opt.products import Finding, Model, Product, Saved, Skip, Stored
from annc_opt.progress import Observer

TOO_SMALL = "its weight is small, and tags on so many would grow the model by over 1% and 100 KB"
# No product's nodes and functions take more, even as text.
_MAX_TAG_BYTES = 16 << 10


class _Group(NamedTuple):
    """Products that share a weight, and so are packed or left alone together."""

    share: int  # bytes of weights for each product
    names: list[str]


@dataclass(frozen=True)
class Rewritten:
    findings: Sequence[Finding]
    plan: plan.Plan
    stored: Sequence[Stored]


@dataclass(frozen=True)
class Job:
    findings: Sequence[Finding]
    panel: int
    precisions: Mapping[str, str]

    def may_not_fit(self, model: Model) -> bool:
        return len(products_in(self.findings)) * _MAX_TAG_BYTES > sizes.allowance(model.files)

    def rewrite(self, model: Model, left: Sequence[_Group] = ()) -> Rewritten:
        findings = _leave(self.findings, left)
        chosen = plan.decide(products_in(findings), self.panel, self.precisions)
        floor = max((group.share + 1 for group in left), default=model.floor)
        return Rewritten(findings, chosen, model.rewrite(chosen.decisions, floor))

    def write(
        self, source: Source, model: Model, entry: Path, observer: Observer
    ) -> tuple[Rewritten, Source, Saved]:
        """`entry` is in a folder that does not exist yet."""
        rewritten = self.rewrite(model)
        copy, saved = source.save_copy(model, entry, observer)
        for left in self._retreats(saved.excess, sizes.allowance(model.files)):
            shutil.rmtree(entry.parent)
            rewritten = self.rewrite(model := source.load(), left)
            copy, saved = source.save_copy(model, entry, observer)
            if not saved.excess:
                break
        return rewritten, copy, saved

    def _retreats(self, excess: int, allowance: int) -> Iterator[Sequence[_Group]]:
        """What to leave alone: the excess's part of the groups and a little more, then twice that.

        If even all that are small are not enough, tags were not the cause, and none is left alone.
        """
        small = (
            [g for g in _groups(self.findings) if g.share < 100 * _MAX_TAG_BYTES] if excess else []
        )
        if not 0 < excess <= sum(len(group.names) for group in small) * _MAX_TAG_BYTES:
            return
        count = math.ceil(1.1 * len(small) * excess / (excess + allowance))
        while count < len(small):
            yield small[:count]
            count *= 2
        yield small
        yield ()


def products_in(findings: Iterable[Finding]) -> list[Product]:
    return [finding for finding in findings if isinstance(finding, Product)]


def keep_floor(findings: Sequence[Finding], floor: int) -> Sequence[Finding]:
    """Leave alone what an earlier run did."""
    return (
        _leave(findings, [g for g in _groups(findings) if g.share < floor]) if floor else findings
    )


def _leave(findings: Sequence[Finding], groups: Iterable[_Group]) -> Sequence[Finding]:
    names = {name for group in groups for name in group.names}
    return [Skip(each.name, TOO_SMALL) if each.name in names else each for each in findings]


def _groups(findings: Sequence[Finding]) -> list[_Group]:
    """From the smallest share up."""
    groups = []
    for members in plan.sharing_groups(products_in(findings)):
        weights = {(weight, math.prod(each.shape)) for each in members for weight in each.weights}
        share = 4 * sum(values for _, values in weights) // len(members)
        groups.append(_Group(share, [product.name for product in members]))
    return sorted(groups, key=lambda group: group.share)
